"""The record of what a function did while it was traced, and what that record relies on."""

import traceback
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilegrad._backends import registry
from tilegrad._backends.interface import Device
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._graph.ops import Shape
from tilegrad._graph.precision import Precision
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.storage import leaf


@dataclass(frozen=True, eq=False)
class Argument:
    """Stands for a value that each call supplies."""

    shape: Shape
    dtype: DType
    order: Shape


class Trace:
    """Nothing runs during a trace: writes to cells are only noted in `values`.

    `guards` hold as long as the trace is valid, and are asked after anything counted by `Changes`.
    `hooks` are asked before every run, and may refresh cells on the way. `watched` objects, such
    as the modules that were called, must keep their attributes.
    """

    def __init__(self, precision: Precision, *, winograd: bool) -> None:
        self.precision, self.winograd = precision, winograd
        self.memory_limit: int | None = None
        self.pinned: Device | None = None
        self.leaves: dict[Cell, Node] = {}
        self.values: dict[Cell, Node] = {}
        self.presence: dict[Cell, bool] = {}
        self.cleared: set[Cell] = set()
        self.checks: list[Node] = []
        self.guards: dict[Any, Callable[[], bool]] = {}
        self.hooks: dict[Any, Callable[[], bool]] = {}
        self.watched: dict[int, Any] = {}
        self.random = leaf(Argument((2,), DType.int32, (0,)))
        self.draws = 0
        self.messages: list[Node] = []

    @property
    def device(self) -> Device:
        return self.pinned or registry.device("cpu")

    def pin(self, device: Device) -> None:
        if self.pinned not in (None, device):
            raise RuntimeError(
                f"a compiled function runs on one device, and this one uses both "
                f"{self.device.name} and {device.name}; move everything to one with .to()"
            )
        self.pinned = device

    def limit_memory(self, limit: int | None) -> None:
        self.memory_limit = min(filter(None, [self.memory_limit, limit]), default=None)

    def leaf(self, cell: Cell) -> Node:
        """The cell's value when the function is called."""
        if cell not in self.leaves:
            self.pin(device := cell.device)
            self.guards[cell, "device"] = lambda: cell.device is device
            self.leaves[cell] = leaf(cell)
        return self.leaves[cell]

    def read(self, cell: Cell) -> Node:
        return self.values.get(cell) or self.leaf(cell)

    def is_present(self, cell: Cell) -> bool:
        if cell in self.presence:
            return self.presence[cell]
        present = cell.present
        self.guards[cell, "present"] = lambda: cell.present == present
        return present


active_trace: ContextVar[Trace | None] = ContextVar("active_trace", default=None)


def refuse_while_tracing(what: str, advice: str) -> None:
    """Raise, naming the user's line, if a function is being traced."""
    if active_trace.get() is not None:
        package = Path(__file__).parents[1]
        frames = [f for f in traceback.extract_stack() if package not in Path(f.filename).parents]
        raise RuntimeError(
            f"{frames[-1].filename}, line {frames[-1].lineno}: {what} inside a compiled function, "
            f"whose Python code runs only once, before any value exists. {advice}"
        )
