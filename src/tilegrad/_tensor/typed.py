"""PyTorch's older way to make a tensor on the CPU, with a class for each type."""

from typing import Any

import numpy as np

from tilegrad._graph.dtypes import DType
from tilegrad._runtime.operations import Size
from tilegrad._tensor import factories
from tilegrad._tensor.tensor import Tensor


class _Typed(type):
    dtype: DType

    def __call__(cls, *data: Any) -> Tensor:
        """Zeros of the sizes given, or a copy of data."""
        if len(data) == 1 and isinstance(data[0], Size):
            return factories.zeros(data[0], dtype=cls.dtype, device="cpu")
        if all(isinstance(each, int | np.integer) for each in data):
            return factories.zeros(data or 0, dtype=cls.dtype, device="cpu")
        if len(data) > 1 or isinstance(data[0], float):
            raise TypeError(f"{cls.__name__} takes whole sizes, or one sequence of values")
        if isinstance(data[0], Tensor):
            return data[0].to("cpu", cls.dtype)
        return factories.tensor(data[0], dtype=cls.dtype, device="cpu")

    def __instancecheck__(cls, thing: object) -> bool:
        return isinstance(thing, Tensor) and (thing.dtype, thing.device) == (cls.dtype, "cpu")


BoolTensor = _Typed("BoolTensor", (), {"dtype": DType.bool})
ByteTensor = _Typed("ByteTensor", (), {"dtype": DType.uint8})
IntTensor = _Typed("IntTensor", (), {"dtype": DType.int32})
LongTensor = _Typed("LongTensor", (), {"dtype": DType.int64})
HalfTensor = _Typed("HalfTensor", (), {"dtype": DType.float16})
FloatTensor = _Typed("FloatTensor", (), {"dtype": DType.float32})
DoubleTensor = _Typed("DoubleTensor", (), {"dtype": DType.float64})
