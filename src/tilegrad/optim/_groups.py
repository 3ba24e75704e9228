"""A parameter group as the user sees it, and its numbers as the kernels see them."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph import ops
from tilegrad._graph.node import Node, reshape
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.trace import active_trace, refuse_while_tracing
from tilegrad._tensor.base import TensorBase


class Group(dict[str, Any]):
    """A trace may not change a setting, and one that reads a setting lasts only as long as it."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if name != "params" and (trace := active_trace.get()):
            trace.hooks[id(self), name] = lambda: bool(self.get(name) == value)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        refuse_while_tracing(
            f"an optimizer's {name!r} is set", "Set it between calls; that compiles nothing again."
        )
        if isinstance(value, TensorBase) and name != "params":
            raise TypeError(f"an optimizer's {name!r} must be a Python number; use .item()")
        super().__setitem__(name, tuple(value) if name == "betas" else value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self


class Coefficients:
    """Named numbers in one cell on each device, so that changing them leaves traces valid."""

    def __init__(self) -> None:
        self._values: Mapping[str, float] = {}
        self._cells: dict[Device, Cell] = {}

    def set(self, values: Mapping[str, float]) -> None:
        """The names must be those of the last call, in the same order."""
        if values != self._values:
            self._values = values
            for cell in self._cells.values():
                cell.load(self._array())

    def read(self, device: Device) -> dict[str, Node]:
        if device not in self._cells:
            self._cells[device] = Cell.of(self._array(), device)
        vector = effects.read(self._cells[device])
        return {
            name: reshape(ops.narrow(vector, 0, position, 1), ())
            for position, name in enumerate(self._values)
        }

    def _array(self) -> np.ndarray[Any, Any]:
        return np.array(list(self._values.values()), np.float32)


def require_range(below: float | None = None, /, **settings: float) -> None:
    """No setting may be negative, nor reach `below`."""
    for name, value in settings.items():
        if isinstance(value, TensorBase):
            raise TypeError(f"{name} must be a Python number; use .item()")
        if not (value >= 0 and (below is None or value < below)):
            limit = "" if below is None else f" and less than {below}"
            raise ValueError(f"{name} must be at least 0{limit}, not {value}")
