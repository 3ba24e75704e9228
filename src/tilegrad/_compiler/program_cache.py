"""Whole programs in the disk cache. Generating a ResNet's kernels takes seconds."""

import hashlib
import pickle
import sys
import zlib
from pathlib import Path

from tilegrad._backends.cache import cached
from tilegrad._backends.interface import Target
from tilegrad._compiler.frozen import FrozenGraph
from tilegrad._compiler.program import Program, compile_graph

FEWEST_NODES = 64
"""Smaller graphs, such as eager mode's, are many, and quick to compile."""


def _digest(package: Path) -> str:
    digest = hashlib.sha256(sys.version.encode())
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


_CODE = _digest(Path(__file__).parents[1])
"""Any edit or upgrade makes new keys, so a pickle is only read by the code that wrote it."""


def program_for(graph: FrozenGraph, target: Target) -> Program:
    """The key is text, so an operation's `repr` and a target's attributes must say all of them."""
    if len(graph.nodes) < FEWEST_NODES:
        return compile_graph(graph, target)

    def packed() -> bytes:
        return zlib.compress(pickle.dumps(compile_graph(graph, target)), level=1)

    key = _CODE, type(target).__name__, repr(vars(target)), repr(graph)
    program: Program = pickle.loads(zlib.decompress(cached(packed, *key)))
    return program
