"""ONNX's element types and tensors, as ours."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType


def numpy_type(code: int) -> np.dtype[Any]:
    if code not in helper.get_all_tensor_dtypes():
        raise TypeError(f"{code} is not an element type; export it again")
    dtype: np.dtype[Any] = helper.tensor_dtype_to_np_dtype(code)
    dtypes.from_numpy(dtype)
    return dtype


def type_of(code: int) -> DType:
    """Floats of every width become float32."""
    dtype = dtypes.from_numpy(numpy_type(code))
    return DType.float32 if dtype.is_floating_point else dtype


def code_of(dtype: DType) -> int:
    held = DType.float32 if dtype.is_floating_point else dtype
    return helper.np_dtype_to_tensor_dtype(dtypes.to_numpy(held))


def held_as(array: Array, dtype: DType) -> Array:
    """What is too large for a float32 becomes infinite, without a warning."""
    with np.errstate(over="ignore"):
        return np.asarray(array, dtypes.to_numpy(dtype))


def array_of(tensor: onnx.TensorProto) -> Array:
    dtype = type_of(tensor.data_type)
    return held_as(numpy_helper.to_array(tensor), dtype)
