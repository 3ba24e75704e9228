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
    """(the buffer, the start before if there is one): all ranks must keep to one order."""


@dataclass(frozen=True)
class AllReduceWait(AllReduce):
    """A start to its sum."""
