"""What the names in PyTorch's pickles stand for: tensors, their types, and NumPy's data."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType
from tilegrad._runtime.operations import Size
from tilegrad._tensor import devices
from tilegrad._tensor.factories import tensor
from tilegrad._tensor.tensor import Tensor
from tilegrad._tensor.torch_files.pickles import Allowance, Internal, Unbuilt, require

MOST_AXES, MOST_ELEMENTS = 32, 2**48
_CORES = "core", "_core"
_STORAGES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8"},
    **{"Byte": "uint8", "Bool": "bool"},
}


@dataclass(frozen=True)
class ElementType(Internal):
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class StorageRef(Internal):
    """A block of elements that lies outside the pickle."""

    key: str
    dtype: np.dtype[Any]
    count: int

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize


def constants() -> dict[str, Any]:
    dtypes.to_numpy(DType.bfloat16)  # Teaches NumPy the type's name.
    return {
        **{f"torch.{kind}Storage": ElementType(np.dtype(x)) for kind, x in _STORAGES.items()},
        **{f"torch.{each.value}": each for each in DType},
        "numpy.ndarray": Internal(),
    }


def _is_count(number: object) -> bool:
    return type(number) is int and 0 <= number <= MOST_ELEMENTS


def _counts(numbers: Any) -> tuple[int, ...]:
    is_short = isinstance(numbers, tuple) and len(numbers) <= MOST_AXES
    require(is_short and all(map(_is_count, numbers)), "a shape or its strides are malformed")
    return tuple(numbers)


def _shape(sizes: Any) -> tuple[int, ...]:
    shape = _counts(sizes)
    require(math.prod(filter(None, shape)) <= MOST_ELEMENTS, "a shape is absurdly large")
    return shape


def storage_of(identity: Any) -> StorageRef:
    """From a persistent id. The device that it names is ignored."""
    match identity:
        case (str("storage"), ElementType(dtype), str(key), str(), count, *view):
            if _is_count(count) and len(key) < 100 and all(each is None for each in view):
                return StorageRef(key, dtype, count)
    raise ValueError("a storage is malformed")


def _size(sizes: Any) -> Size:
    require(isinstance(sizes, tuple) and all(type(n) is int for n in sizes), "a size is malformed")
    return Size(sizes)


def _device(kind: Any, index: Any = None) -> devices.device:
    is_name = isinstance(kind, str) and kind != "auto"
    require(is_name and (index is None or _is_count(index)), "a device is malformed")
    return devices.device(kind, index)


def _numpy_type(code: Any, align: Any, copy: Any) -> Unbuilt:
    is_number = isinstance(code, str) and re.fullmatch("b1|[iu][1248]|f[248]", code)
    require(is_number, "NumPy data holds something other than real numbers")

    def build(state: Any) -> ElementType:
        match state:
            case (int(), str("<" | ">" | "|") as order, *_):
                return ElementType(np.dtype(order + code))
        raise ValueError("a NumPy type is malformed")

    return Unbuilt(build)


def _numpy_scalar(kind: Any, data: Any) -> Any:
    """As a Python number, which is also what `tg.save` makes of it."""
    require(isinstance(kind, ElementType) and isinstance(data, bytes), "a number is malformed")
    return np.frombuffer(data, kind.dtype).item()


def _parameter(data: Any, requires_grad: Any, hooks: Any) -> Tensor:
    require(isinstance(data, Tensor) and type(requires_grad) is bool, "a parameter is malformed")
    leaf: Tensor = data.detach()
    return leaf.requires_grad_(requires_grad)


class Builder:
    """Makes tensors on `device`. `contents` gives the bytes of a storage."""

    def __init__(
        self, contents: Callable[[StorageRef], Array], device: str, allowance: Allowance
    ) -> None:
        self._contents, self._device, self._allowance = contents, device, allowance
        self._made: dict[tuple[Any, ...], Tensor] = {}

    def functions(self) -> dict[str, Callable[..., Any]]:
        numpy: dict[str, Callable[..., Any]] = {
            "scalar": _numpy_scalar,
            "_reconstruct": lambda kind, shape, code: Unbuilt(self._array),
        }
        return {
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_parameter": _parameter,
            "torch.Size": _size,
            "torch.device": _device,
            "numpy.dtype": _numpy_type,
            **{f"numpy.{core}.multiarray.{x}": numpy[x] for core in _CORES for x in numpy},
        }

    def _array(self, state: Any) -> Array:
        match state:
            case (int(), shape, ElementType(dtype), bool(is_fortran), bytes(data)):
                self._allowance.spend(len(data))
                flat = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
                return flat.reshape(_shape(shape), order="F" if is_fortran else "C")
        raise ValueError("a NumPy array is malformed")

    def _tensor(
        self,
        storage: Any,
        offset: Any,
        sizes: Any,
        strides: Any,
        requires_grad: Any = False,
        hooks: Any = None,
        flags: Any = None,
    ) -> Tensor:
        """Tensors that show the very same elements, such as tied weights, share their memory."""
        is_formed = isinstance(storage, StorageRef) and type(requires_grad) is bool
        require(is_formed and _is_count(offset), "a tensor is malformed")
        require(flags is None, "a tensor is a negated or conjugated view; save its .clone()")
        shape, strides = _shape(sizes), _counts(strides)
        stored = tuple(n if step else min(n, 1) for n, step in zip(shape, strides, strict=True))
        if (place := (storage, offset, stored, strides)) not in self._made:
            self._made[place] = tensor(self._elements(*place), device=self._device)
        made = self._made[place]
        expanded = made if stored == shape else made.expand(shape)
        return expanded.detach().requires_grad_(requires_grad)

    def _elements(
        self, storage: StorageRef, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Array:
        if 0 in shape:
            return np.zeros(shape, storage.dtype)
        last = offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        require(last < storage.count, "a tensor reaches outside its storage")
        size = storage.dtype.itemsize
        self._allowance.spend(math.prod(shape) * size)
        data = self._contents(storage)
        require(len(data) == storage.nbytes, "a storage has the wrong size")
        steps = [step * size for step in strides]
        if storage.dtype == np.bool_:  # Kernels rely on a truth value's byte being 0 or 1.
            return np.ndarray(shape, np.uint8, data, offset * size, steps).astype(np.bool_)
        return np.ndarray(shape, storage.dtype, data, offset * size, steps)
