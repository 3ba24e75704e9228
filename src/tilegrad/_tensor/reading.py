"""A tensor's values as NumPy arrays, Python numbers and text."""

from typing import Any

import numpy as np

from tilegrad._graph.dtypes import Array, DType
from tilegrad._runtime.trace import active_trace
from tilegrad._tensor.core import Core


class Reading(Core):
    def numpy(self) -> Array:
        """A copy on the host, from any device."""
        return self._download()

    def tolist(self) -> Any:
        array = self._download()
        return (array.astype(np.float32) if self.dtype is DType.bfloat16 else array).tolist()

    def item(self) -> Any:
        if self.numel() != 1:
            raise ValueError(
                f"a tensor of shape {list(self.shape)} is not one value; "
                "reduce it first (.sum(), .any(), .all()), or use .tolist()"
            )
        value = self._download().item()
        return float(value) if self.is_floating_point() else value

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.is_floating_point() or self.numel() != 1:
            raise TypeError(f"an index is one integer, not {list(self.shape)} {self.dtype}")
        return int(self.item())

    def __format__(self, specification: str) -> str:
        if self.shape or (active_trace.get() and not specification):
            return format(repr(self), specification)
        return format(self.item(), specification)

    def __repr__(self) -> str:
        if self._trace is not None or active_trace.get():
            return f"tensor(<traced>, shape={list(self.shape)}, dtype={self.dtype})"
        array = self._download()
        array = array.astype(np.float32) if self.dtype is DType.bfloat16 else array
        parts = [np.array2string(array, precision=4, separator=", ", prefix="tensor(")]
        if self.device != "cpu":
            parts.append(f"device={self.device!r}")
        if self.dtype not in (DType.float32, DType.int64, DType.bool):
            parts.append(f"dtype={self.dtype}")
        if self.requires_grad:
            parts.append("requires_grad=True")
        return f"tensor({', '.join(parts)})"
