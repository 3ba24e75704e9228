"""The protocols by which other libraries take a tensor."""

from typing import Any

import numpy as np

from tilegrad._graph.dtypes import Array, to_numpy
from tilegrad._runtime.storage import Storage
from tilegrad._tensor import dlpack
from tilegrad._tensor.core import Core
from tilegrad._tensor.devices import named


class Sharing(Core):
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A copy or, with `copy=False`, a read-only view of the present values."""
        if copy is not False:
            return np.asarray(self._download(), dtype)
        if self.device != "cpu":
            raise ValueError(f"NumPy can only copy from {self.device}; leave out copy=False")
        view = dlpack.described((value := self._snapshot()).data, value)
        return np.asarray(view.view(to_numpy(self.dtype)), dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self._device)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The present values, for good. The device finishes its work, so any `stream` may read."""
        storage = (value := self._snapshot()).data
        if dl_device in (None, self.__dlpack_device__()):
            storage = storage.copy() if copy else storage
        elif dl_device == dlpack.HOST and copy is not False:
            storage = Storage.of(storage.download(), named("cpu"))
        else:
            raise BufferError(f"the tensor is on {self.device}; move it with .to() first")
        is_copy = storage is not value.data
        return dlpack.lend(storage, storage if is_copy else value, max_version, is_copy=is_copy)
