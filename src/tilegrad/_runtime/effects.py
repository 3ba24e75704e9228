"""What an operation may do beside making nodes: check values, draw random numbers, use a table.

Operations are pure functions on nodes. These effects are collected while such a function runs, and
become part of the program that is built from it.
"""

import contextlib
import enum
import zlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, Shape, cast, where
from tilegrad._graph.precision import FLOAT32, Precision
from tilegrad._runtime.storage import leaf

MESSAGES: dict[int, str] = {}
"""What each code of a failed check means."""


@dataclass(frozen=True, eq=False)
class Placeholder:
    """The data of an input node whose values are bound when its program runs."""

    shape: Shape
    dtype: DType
    order: Shape


@dataclass(frozen=True, eq=False)
class Table(Placeholder):
    """The data of an input node whose values belong to its program."""

    array: Array


def random_state() -> Node:
    """A placeholder for [key, draws so far]."""
    return leaf(Placeholder((2,), DType.int32, (0,)))


class Saved(enum.Enum):
    """What PyTorch keeps of an operand, which decides what a write through `.data` does."""

    ITSELF = "its gradient sees writes, and other data that the tensor is given"
    VIEW = "its gradient sees writes to the memory"
    NOT = "it keeps a copy, or nothing"


@dataclass
class Effects:
    """`checks` are int32 scalars, zero unless they failed. `messages` are sums over ranks.

    `saves` says that the operation's gradient needs its operands, so that `backward` frees it.
    `saved` and `saves_result` say what PyTorch keeps for it, as far as that is known.
    `weight` is how many operations it stands for.
    """

    precision: Precision = FLOAT32
    random: Node = field(default_factory=random_state)
    draws: int = 0
    checks: list[Node] = field(default_factory=list)
    messages: list[Node] = field(default_factory=list)
    saves: bool = True
    saved: dict[Node, Saved] = field(default_factory=dict)
    saves_result: bool = False
    weight: int = 1


_active: ContextVar[Effects | None] = ContextVar("effects", default=None)


@contextlib.contextmanager
def collecting(effects: Effects) -> Iterator[Effects]:
    token = _active.set(effects)
    try:
        yield effects
    finally:
        _active.reset(token)


def are_collected() -> bool:
    """Whether an operation's function is running."""
    return _active.get() is not None


def current() -> Effects:
    effects = _active.get()
    assert effects is not None, "only a recorded operation has effects"
    return effects


def precision() -> Precision:
    """That of matrix products and convolutions, where the operation was called."""
    return current().precision


def saves_nothing() -> None:
    """Say that the gradient needs no values, so that any number of backward passes may cross."""
    current().saves = False


def saves_operands(*operands: object, how: Saved = Saved.ITSELF) -> None:
    """Say that PyTorch computes the gradient from these, and from nothing made of them."""
    current().saved |= {x: how for x in operands if isinstance(x, Node)}


def saves_factors(*factors: Node, how: Saved = Saved.ITSELF) -> None:
    """The same for those of a matrix product, of which mixed precision keeps rounded copies."""
    asked = precision()
    for x in factors:
        saves_operands(x, how=Saved.NOT if asked.is_mixed and x.dtype != asked.operands else how)


def saves_result(instead_of: Node | None = None) -> None:
    """Say that PyTorch's gradient reads the result, and perhaps that alone."""
    saves_operands(instead_of, how=Saved.NOT)
    current().saves_result = True


def check(failed: Node, message: str) -> None:
    """If any of `failed` is true, stop all updates, and raise `message` at the next read."""
    code = zlib.crc32(message.encode()) >> 1 | 1
    MESSAGES[code] = message
    current().checks.append(cast(where(ops.any_of(failed), code, 0), DType.int32))


def draw(shape: Sequence[int], kind: ops.RandomKind = "uniform") -> Node:
    """Fresh float32 random numbers: uniform in [0, 1), unless they are standard normal."""
    effects = current()
    effects.draws += 1
    return Node(ops.Random(effects.draws - 1, kind), (effects.random,), shape, DType.float32)


def table(array: Array) -> Node:
    """Values that follow from the operation's shapes and settings alone."""
    return leaf(
        Table(array.shape, dtypes.held_exactly(array.dtype), tuple(range(array.ndim)), array)
    )
