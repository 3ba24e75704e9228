"""Parameters: the tensors that a module learns."""

from typing import Self

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import DType
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.trace import refuse_while_tracing
from tilegrad._tensor.core import checked_tensor
from tilegrad._tensor.devices import home
from tilegrad._tensor.tensor import Tensor


class Parameter(Tensor):
    """A copy of `data` that takes in-place updates, and that a Module registers when given it."""

    def __init__(self, data: Tensor, requires_grad: bool = True) -> None:
        refuse_while_tracing("a Parameter is made", "Build the model before the first call.")
        checked_tensor(data)
        self._value = Cell.of(data._download(), data._device)
        self.requires_grad = requires_grad

    @classmethod
    def _filled(
        cls, value: float, shape: tuple[int, ...], device: str | None, dtype: DType | None
    ) -> Self:
        """A new layer's parameter."""
        refuse_while_tracing("a layer is made", "Build the model before the first call.")
        check_state_dtype(dtype)
        if min(shape, default=0) < 0:
            raise ValueError(f"a layer's sizes cannot be negative: {list(shape)}")
        cell = Cell(home(device), shape, DType.float32)
        if value:
            cell.load(np.full(shape, value, dtypes.to_numpy(DType.float32)))
        return cls._holding(cell).requires_grad_()

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


def check_state_dtype(dtype: object) -> None:
    if dtype not in (None, DType.float32):
        raise TypeError(
            f"a model's weights stay float32 and cannot be {dtype}; for mixed precision, "
            "use tg.compile(precision='bfloat16')"
        )
