"""The ranges of the element types."""

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import DType
from tilegrad._tensor.arguments import checked_dtype

_FLOAT_BITS = {
    DType.float16: (5, 10),
    DType.bfloat16: (8, 7),
    DType.float32: (8, 23),
    DType.float64: (11, 52),
}
"""Of the exponent, and of the fraction."""


class finfo:
    def __init__(self, type: DType = DType.float32) -> None:
        if not checked_dtype(type).is_floating_point:
            raise TypeError(f"finfo describes floats; for {type}, use iinfo")
        exponent, fraction = _FLOAT_BITS[type]
        largest = 2 ** (exponent - 1) - 1
        self.dtype, self.bits, self.eps = type.value, 8 * type.itemsize, 2.0**-fraction
        self.max = (2 - self.eps) * 2.0**largest
        self.min = -self.max
        self.tiny = self.smallest_normal = 2.0 ** (1 - largest)


class iinfo:
    def __init__(self, type: DType) -> None:
        if dtypes.category(checked_dtype(type)) != 1:
            raise TypeError(f"iinfo describes integers, not {type}; for floats, use finfo")
        limits = np.iinfo(type.value)
        self.dtype, self.bits, self.min, self.max = type.value, limits.bits, limits.min, limits.max
