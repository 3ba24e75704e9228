"""A call of a compiled function, as the operations inside it see it."""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, ClassVar, NamedTuple

from tilegrad._backends.interface import Device
from tilegrad._runtime.cell import Cell


def users_line(frame: FrameType | None) -> str:
    """The file and line of the innermost frame that is not tilegrad's."""
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith("tilegrad."):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else "an unknown line"


class Options(NamedTuple):
    """What a compiled function asks of the compiler. Unless `dynamic`, no size is padded."""

    winograd: bool = True
    memory_limit: int | None = None
    dynamic: bool = True

    def __and__(self, other: "Options") -> "Options":
        limit = min(filter(None, [self.memory_limit, other.memory_limit]), default=None)
        return Options(self.winograd and other.winograd, limit, self.dynamic and other.dynamic)


DEFAULTS = Options()


@dataclass
class GradientUse:
    """What a call did with a tensor's `grad`. `found` is its cell, if it `was_read` first."""

    tensor: Any
    was_read: bool
    found: Cell | None
    was_set: bool = False


@dataclass
class Observations:
    """What tensors and optimizers report while a function is watched.

    `inputs` says where each of the tape's inputs came from: a cell, or the first view of an
    argument. `made` are the cells that were filled from the host. `used` are objects that must
    stay as the call left them, and `hooks` must return true before each replay. If one of the
    `conditions` is false when the call ends, its text says why the Python is needed.
    `overwritten` are the cells that were written through `.data`, and `blanks` those that took
    a parameter's first gradient.
    """

    inputs: dict[int, Any] = field(default_factory=dict)
    made: set[Cell] = field(default_factory=set)
    overwritten: set[Cell] = field(default_factory=set)
    blanks: weakref.WeakSet[Cell] = field(default_factory=weakref.WeakSet)
    gradients: dict[int, GradientUse] = field(default_factory=dict)
    used: list[object] = field(default_factory=list)
    hooks: dict[int, Callable[[], bool]] = field(default_factory=dict)
    conditions: list[tuple[str, Callable[[], bool]]] = field(default_factory=list)


@dataclass
class Call:
    """`device` is where new tensors go, once it is known. `slices` are the arguments' first views.

    It `may_be_cut` into several programs where tapes keep differing.
    While it is `watched`, its Python may yet be skipped. Otherwise `obstacle` may say why not.
    A call that is only planned has the jobs that it `ran`, and steps that `undo` its writes.
    `restored` are the ids of the tensors whose gradients those steps put back.
    """

    moves: ClassVar[int] = 0
    """How often a model has been moved to another device."""

    options: Options = DEFAULTS
    device: Device | None = None
    batch: int = 0
    may_be_cut: bool = False
    slices: dict[int, object] = field(default_factory=dict)
    watched: Observations | None = None
    obstacle: str | None = None
    refusal: str | None = None
    ran: list[Any] = field(default_factory=list)
    undo: list[Callable[[], None]] | None = None
    restored: set[int] = field(default_factory=set)

    def needs_python(self, reason: str, line: str | None = None) -> None:
        """Note that a replay would miss something. With a `refusal`, that is an error."""
        if self.watched is not None:
            self.watched, self.obstacle = None, f"{line or users_line(sys._getframe())}: {reason}"
        if self.refusal:
            raise RuntimeError(f"{users_line(sys._getframe())}: {reason}, {self.refusal}")
