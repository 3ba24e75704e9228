"""Whole programs in the disk cache. Generating a ResNet's kernels takes seconds."""

import hashlib
import pickle
import sys
import zlib
from pathlib import Path

from tilegrad._backends.cache import cached
from tilegrad._backends.interface import Target
from tilegrad._compiler.program import Program, compile_request
from tilegrad._compiler.request import Request

FEWEST_ENTRIES = 64
"""Smaller requests, such as eager mode's, are many, and quick to compile."""


def _digest(package: Path) -> str:
    digest = hashlib.sha256(sys.version.encode())
    for path in sorted(package.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


_CODE = _digest(Path(__file__).parents[1])
"""Any edit or upgrade makes new keys, so a pickle is only read by the code that wrote it."""


def program_for(request: Request, target: Target) -> Program:
    """The key is text, so an operation's `repr` and a target's attributes must say all of them."""
    if len(request.entries) < FEWEST_ENTRIES:
        return compile_request(request, target)

    def packed() -> bytes:
        return zlib.compress(pickle.dumps(compile_request(request, target)), level=1)

    key = _CODE, type(target).__name__, repr(vars(target)), repr(request)
    program: Program = pickle.loads(zlib.decompress(cached(packed, *key)))
    return program
