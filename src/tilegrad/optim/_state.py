"""What an optimizer remembers about one parameter, and one step's changes to it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, widen
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell
from tilegrad._tensor.base import TensorBase

State = dict[str, Cell]


def _new_cell(name: str, parameter: Cell) -> Cell:
    """It is not `present` until a step has run: tracing alone leaves no state to save."""
    if name == "step":
        return Cell(parameter.device, (), DType.float32, present=False)
    return Cell(parameter.device, parameter.shape, parameter.dtype, present=False)


def loaded(saved: Mapping[str, Any], parameter: Cell, number: int) -> State:
    state = {}
    for name, value in saved.items():
        if value is not None:
            array = value._download() if isinstance(value, TensorBase) else np.asarray(value)
            state[name] = cell = _new_cell(name, parameter)
            if array.shape != cell.shape:
                raise ValueError(
                    f"the saved {name!r} of parameter {number} has shape {list(array.shape)}, "
                    f"not {list(cell.shape)}; build the optimizer for the model that was saved"
                )
            cell.load(array)
            cell.set_present(True)
    return state


class Update:
    """Reads a parameter's state as float32 nodes, and collects its new values in `writes`."""

    def __init__(self, parameter: Cell, state: State, writes: dict[Cell, Node]) -> None:
        self._parameter, self._state, self._writes = parameter, state, writes
        for cell in state.values():
            cell.move(parameter.device)

    def has(self, name: str) -> bool:
        """Whether an earlier step stored `name`. A trace that asks is valid for one answer."""
        return effects.is_present(self._cell(name))

    def read(self, name: str, initial: float = 0) -> Node:
        cell = self._cell(name)
        if initial and not cell.present:
            cell.load(np.full(cell.shape, initial, np.float32))
        return widen(effects.read(cell))

    def store(self, name: str, value: Node) -> Node:
        self._writes[self._cell(name)] = value
        return value

    def count_step(self) -> Node:
        """This step's number, from one."""
        return self.store("step", self.read("step") + 1)

    def average(self, name: str, value: Node, share: Node) -> Node:
        """Move a running average by `share` of its way to `value`."""
        before = self.read(name)
        return self.store(name, before + (value - before) * share)

    def square_average(self, name: str, value: Node, keep: Node, share: Node) -> Node:
        """`keep` and `share` add up to one. Unlike `average`, an overflow leaves no NaN."""
        return self.store(name, self.read(name) * keep + value * share * value)

    def _cell(self, name: str) -> Cell:
        if name not in self._state:
            self._state[name] = _new_cell(name, self._parameter)
        return self._state[name]
