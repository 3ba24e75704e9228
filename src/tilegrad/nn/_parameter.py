"""Parameters, the tensors that a module learns, and buffers, those that it only keeps."""

from typing import Self, TypeVar, cast

import numpy as np

from tilegrad._graph.dtypes import DType
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.tape import needs_python
from tilegrad._tensor import factories, host
from tilegrad._tensor.arguments import checked_dtype
from tilegrad._tensor.devices import home
from tilegrad._tensor.tensor import Tensor, checked_tensor

Input = TypeVar("Input")


class Parameter(Tensor):
    """A tensor in the memory of `data`, which a Module registers when it is given it."""

    __slots__ = ()

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        self._start_over(factories.zeros(0) if data is None else checked_tensor(data))
        host.keep_as_state(self)
        self.requires_grad = requires_grad

    @classmethod
    def _filled(
        cls, value: float, shape: tuple[int, ...], device: str | None, dtype: DType | None
    ) -> Self:
        """A new layer's parameter."""
        needs_python("a layer is made")
        if min(shape, default=0) < 0:
            raise ValueError(f"a layer's sizes cannot be negative: {list(shape)}")
        cell = Cell.of_state(home(device), shape, state_dtype(dtype))
        if value:
            cell.load(np.broadcast_to(value, shape))
        return cls._over(cell).requires_grad_()

    def _after_unpickling(self) -> None:
        host.keep_as_state(self)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """A tensor in the memory of `data`. Assigning it to a Module is as `register_buffer`."""

    __slots__ = ("persistent",)

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self._start_over(factories.zeros(0) if data is None else checked_tensor(data))
        self.persistent = persistent


def state_dtype(dtype: object) -> DType:
    """The type for a layer's weights: `dtype`, which must be a float, or float32 for None."""
    if not (dtype := checked_dtype(dtype or DType.float32)).is_floating_point:
        raise TypeError(f"a model's weights are floats, and cannot be {dtype}")
    return dtype


def for_weight(input: Input, weight: object) -> Input:
    """`input`, converted to the weight's type if it is float64, which is NumPy's default."""
    if (
        isinstance(input, Tensor)
        and input._type.dtype is DType.float64
        and isinstance(weight, Tensor)
    ):
        return cast(Input, input.to(weight.dtype))
    return input
