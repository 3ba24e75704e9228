"""A parameter group as the user sees it, and its numbers as the kernels see them."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import DType
from tilegrad._runtime.tape import lock
from tilegrad._tensor.tensor import Tensor, new_state


class ParameterGroup(dict[str, Any]):
    """A group that refuses tensors and arrays as settings, whose changes it could not see."""

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor | np.ndarray) and name not in ("params", "betas"):
            raise TypeError(f"an optimizer's {name!r} must be a Python number; use .item()")
        super().__setitem__(name, tuple(value) if name == "betas" else value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self


class Coefficients:
    """Named numbers in one tensor for each device and type, which is an input of the programs."""

    def __init__(self) -> None:
        self._values: Mapping[str, float] = {}
        self.tensors: dict[tuple[Device, DType], Tensor] = {}

    def set(self, values: Mapping[str, float]) -> None:
        """The names must be those of the last call, in the same order."""
        if values != self._values:
            self._values = values
            for tensor in self.tensors.values():
                self._load(tensor)

    def tensor_for(self, parameter: Tensor) -> Tensor:
        """The numbers on the parameter's device, in the type that its step is computed in."""
        key = parameter._cell.device, dtypes.accumulator(parameter._type.dtype)
        if key not in self.tensors:
            self.tensors[key] = new_state(key[0], (len(self._values),), key[1])
            self._load(self.tensors[key])
        return self.tensors[key]

    def _load(self, tensor: Tensor) -> None:
        with lock:
            tensor._cell.load(np.array(list(self._values.values()), np.float64))


def require_range(below: float | None = None, /, **settings: float) -> None:
    """No setting may be negative, nor reach `below`."""
    for name, value in settings.items():
        if isinstance(value, Tensor):
            raise TypeError(f"{name} must be a Python number; use .item()")
        if not (value >= 0 and (below is None or value < below)):
            limit = "" if below is None else f" and less than {below}"
            raise ValueError(f"{name} must be at least 0{limit}, not {value}")
