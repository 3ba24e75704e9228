"""What a kernel is made of: typed values, buffers, and nested lists of statements."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, Protocol

from tilegrad._graph.dtypes import DType

_serials = itertools.count()


class Type(Enum):
    """The type of a register. INDEX is as wide as the target likes its addresses."""

    BOOL = "bool"
    I32 = "i32"
    U32 = "u32"
    I64 = "i64"
    F32 = "f32"
    F64 = "f64"
    INDEX = "index"

    __hash__ = object.__hash__  # An enum's own runs in Python, and these are hashed all the time.

    @property
    def is_float(self) -> bool:
        return self is Type.F32 or self is Type.F64


REGISTER = {
    DType.bool: Type.BOOL,
    DType.uint8: Type.I32,
    DType.int32: Type.I32,
    DType.int64: Type.I64,
    DType.float16: Type.F32,
    DType.bfloat16: Type.F32,
    DType.float32: Type.F32,
    DType.float64: Type.F64,
}
"""Narrow elements widen as they are loaded, and narrow again as they are stored."""


class Register:
    """A scalar or a vector of `lanes`; a literal if it has a `constant`."""

    __slots__ = ("constant", "lanes", "name", "serial", "type")

    def __init__(self, kind: Type, lanes: int = 1, name: str = "", constant: Any = None) -> None:
        self.type = kind
        self.lanes = lanes
        self.name = name
        self.constant = constant
        self.serial = next(_serials)


@dataclass(frozen=True, eq=False)
class Buffer:
    """`size` elements of memory. A kernel takes the global buffers that it uses as arguments.

    A local buffer lies `local_at` bytes into the memory that a group of threads shares: on a GPU
    its fast local memory, on a CPU the running thread's scratch. One that is `streamed` starts at
    a cache line and would leave the caches before it is read, so its stores may pass them by.
    """

    dtype: DType
    size: int
    name: str
    local_at: int | None = None
    streamed: bool = False

    @cached_property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Descriptor(Protocol):
    """An argument that a back end derives from a buffer's address."""

    @property
    def buffer(self) -> Buffer: ...

    def over(self, buffer: Buffer) -> "Descriptor":
        """The same description of another buffer."""


@dataclass(slots=True)
class Compute:
    result: Register
    op: str
    operands: tuple[Register, ...]
    detail: Any = None


@dataclass(slots=True)
class Load:
    """Consecutive elements from `offset`, a multiple of `alignment`. Zeros unless `guard` holds."""

    result: Register
    buffer: Buffer
    offset: Register
    alignment: int
    guard: Register | None = None


@dataclass(slots=True)
class Store:
    value: Register
    buffer: Buffer
    offset: Register
    alignment: int


@dataclass(slots=True)
class Assign:
    variable: Register
    value: Register
    declares: bool


@dataclass(slots=True)
class Loop:
    """`unroll` is how many turns to lay end to end; 0 leaves that to the compiler."""

    counter: Register
    start: Register
    stop: Register
    step: int
    unroll: int
    body: list["Statement"]


@dataclass(slots=True)
class Branch:
    condition: Register
    body: list["Statement"]
    otherwise: list["Statement"] = field(default_factory=list)


@dataclass(slots=True)
class Barrier:
    pass


@dataclass(slots=True)
class Prefetch:
    buffer: Buffer
    offset: Register


@dataclass(slots=True)
class Comment:
    text: str


@dataclass(slots=True)
class Assembly:
    """A target instruction. Its operands are numbered through `results`, `updates` and `inputs`.

    An input is a register, a descriptor, or a buffer and an offset, which stand for an address.
    """

    text: str
    results: tuple[Register, ...]
    updates: tuple[Register, ...]
    inputs: tuple[Any, ...]
    orders_memory: bool


Statement = (
    Compute | Load | Store | Assign | Loop | Branch | Barrier | Prefetch | Comment | Assembly
)


@dataclass(eq=False)
class Kernel:
    """Code for `groups` independent groups of `threads` threads. A CPU's groups have one thread.

    `residents` asks the compiler to leave registers for so many groups on a multiprocessor.
    The groups of a `cooperative` kernel do wait for each other, so they must all run at once.
    A kernel with an `origin` runs that one's code on its own buffers.
    """

    name: str
    groups: int
    threads: int
    group: Register
    thread: Register
    residents: int = 0
    body: list[Statement] = field(default_factory=list)
    arguments: dict[Buffer | Descriptor, None] = field(default_factory=dict)
    written: set[Buffer] = field(default_factory=set)
    locals: list[Buffer] = field(default_factory=list)
    operations: int = 0
    has_barriers: bool = False
    cooperative: bool = False
    origin: "Kernel | None" = None

    @property
    def buffers(self) -> list[Buffer]:
        used = (each if isinstance(each, Buffer) else each.buffer for each in self.arguments)
        return list(dict.fromkeys(used))

    @property
    def local_bytes(self) -> int:
        return max(((each.local_at or 0) + each.nbytes for each in self.locals), default=0)


def walk(body: list[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop | Branch):
            yield from walk(statement.body)
        if isinstance(statement, Branch):
            yield from walk(statement.otherwise)
