"""The stages of an all-reduce: a sum over all ranks, in place."""

from dataclasses import dataclass

from tilegrad._graph.node import Op
from tilegrad._graph.ops.movement import Relayout


@dataclass(frozen=True)
class AllReduceBuffer(Relayout):
    """The copy that all-reduce `number` works on. Nothing else may read it."""

    number: int


@dataclass(frozen=True)
class AllReduce(Op):
    pass


@dataclass(frozen=True)
class AllReduceStart(AllReduce):
    """Starts the sum of (buffer, the previous start if any), so all ranks keep one order."""


@dataclass(frozen=True)
class AllReduceWait(AllReduce):
    """Waits for its input, an `AllReduceStart`, and gives the sum."""
