"""Overrules the cost model's choice of plans, and compiles many programs at once."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping

from tilegrad._backends.interface import Device, Step, Target
from tilegrad._compiler.frozen import FrozenGraph
from tilegrad._compiler.program import fuse
from tilegrad._kernels.matmul.epilogue import MatmulPlan
from tilegrad._kernels.matmul.problem import Product


def products_of(graph: FrozenGraph, target: Target) -> list[Product]:
    groups, lowering, _ = fuse(graph, target)
    return [product for group in groups for product in lowering.products(group)]


def main_loop(plan: MatmulPlan) -> str:
    """The name of a plan's main loop: cpu, simt, direct, groups, mma, halo or wgmma."""
    return str(re.findall("[A-Z][a-z]+", type(plan).__name__)[-2]).lower()


@contextlib.contextmanager
def choosing(target: Target, labels: Mapping[str, str]) -> Iterator[None]:
    """Within the block, `labels` replace the target's tuned plans."""
    before, target.tuned = target.tuned, dict(labels)
    try:
        yield
    finally:
        target.tuned = before


@contextlib.contextmanager
def compiled_together(device: Device, steps: Iterable[Step]) -> Iterator[None]:
    """Compile the steps' kernels in parallel, and keep them loaded within the block.

    If one fails, it fails again when its own program is recorded, and can be blamed then.
    """
    loaded = None
    with contextlib.suppress(Exception):
        loaded = device.record(list({step.source: step for step in steps}.values()))
    yield
    del loaded
