"""A tensor's description, and the steps that every operation shares."""

import math
import operator
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, Operand, cast, constant
from tilegrad._graph.ops import Shape, apply
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.storage import Storage, leaf
from tilegrad._tensor import devices
from tilegrad._tensor.autograd import Autograd
from tilegrad._tensor.base import TensorBase

if TYPE_CHECKING:
    from tilegrad._tensor.tensor import Tensor

Other: TypeAlias = "Tensor | Array | float"
Sizes: TypeAlias = int | Sequence[int]
Dims: TypeAlias = Sizes | None


class Core(Autograd):
    """The root of the classes that each give Tensor one family of methods."""

    _bases: tuple[weakref.ref[Any], ...] = ()

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def device(self) -> devices.device:
        return devices.device(self._device.name)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self.shape)

    nelement = numel

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)

    @overload
    def size(self, dim: None = None) -> Shape: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Shape | int:
        return self.shape if dim is None else self.shape[axis_of(dim, self.shape, scalar=False)]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar tensor has no length; read its value with .item()")
        return self.shape[0]

    def _view(self, node: Node) -> "Tensor":
        """The result of an operation that in PyTorch shares this tensor's memory."""
        view = result(node, self)
        owner = self._value if isinstance(self._value, Cell) else self
        view._bases = (*(each for each in self._bases if each() is not None), weakref.ref(owner))
        return view

    @property
    def _is_view(self) -> bool:  # type: ignore[override]
        """A view whose bases are all gone may be written to: none of them could miss the write."""
        return any(each() is not None for each in self._bases)

    def _operand(self, other: object) -> Operand:
        """The other side of an operator. NumPy data goes to this tensor's device."""
        if isinstance(other, np.generic):
            other = other.item()
        if isinstance(other, np.ndarray):
            return leaf(Storage.of(other, self._device))
        if isinstance(other, int | float):
            return other
        return read(other)

    def _as_own_type(self, other: object) -> Node:
        """Values that are to be stored in this tensor."""
        given = self._operand(other)
        return (
            cast(given, self.dtype) if isinstance(given, Node) else constant(given, (), self.dtype)
        )

    def _unary(self, name: str) -> "Tensor":
        return result(apply(name, self._read()), self)

    def _binary(self, name: str, other: Other) -> "Tensor":
        return result(apply(name, self._read(), self._operand(other)), self, other)

    def _reflected(self, name: str, other: Other) -> "Tensor":
        return result(apply(name, self._operand(other), self._read()), self, other)


def checked_tensor(tensor: object) -> TensorBase:
    if not isinstance(tensor, TensorBase):
        kind = type(tensor).__name__
        advice = "pool it over time first" if kind == "Ragged" else "make one with tg.tensor(data)"
        raise TypeError(f"expected a tensor, not {kind}; {advice}")
    return tensor


def read(tensor: object) -> Node:
    return checked_tensor(tensor)._read()


def floats(x: Node, what: str) -> Node:
    if not x.dtype.is_floating_point:
        raise TypeError(f"{what} needs floats, not {x.dtype}; convert with .float()")
    return x


def device_of(first: TensorBase, *others: object) -> Device:
    """Where an operation runs: scalars on the CPU may join tensors that are elsewhere."""
    device = first._device
    for other in others:
        if device.name == "cpu" and isinstance(other, TensorBase):
            device = other._device
    return device


def result(node: Node, first: TensorBase, *others: object) -> "Tensor":
    """The tensor for `node`, which was built from `first` and the tensors among `others`."""
    tensor: Tensor = first._plain_class()._result(node, device_of(first, *others))
    return tensor


def axis_of(dim: int, shape: Shape, *, scalar: bool = True) -> int:
    """`dim` counted from the front. With `scalar`, shape () counts as having one axis."""
    rank = max(len(shape), scalar)
    if not -rank <= (dim := operator.index(dim)) < rank:
        advice = f"use {-rank} to {rank - 1}" if rank else "it has no dimensions"
        raise IndexError(f"dimension {dim} is out of range for shape {list(shape)}; {advice}")
    return dim % rank


def axes_of(dims: Dims, shape: Shape) -> list[int]:
    """The axes that a reduction names. None, like an empty list, names them all."""
    listed = dims if isinstance(dims, Sequence) else [] if dims is None else [dims]
    axes = [axis_of(dim, shape) for dim in listed]
    if len(set(axes)) < len(axes):
        raise ValueError(f"dimensions {list(listed)} of shape {list(shape)} name one axis twice")
    return axes if axes and shape else list(range(len(shape)))


def integers(given: Sequence[Any], by_keyword: Sizes | None = None) -> Shape:
    """Sizes or axes, given one by one or as a single sequence."""
    if by_keyword is not None:
        if given:
            raise TypeError("give sizes or dimensions either by position or by keyword")
        given = [by_keyword]
    if len(given) == 1 and isinstance(given[0], Sequence):
        given = given[0]
    return tuple(map(operator.index, given))


def checked_dtype(dtype: object) -> DType:
    if not isinstance(dtype, DType):
        known = ", ".join(f"tg.{each.value}" for each in DType)
        raise TypeError(f"tensors cannot hold {dtype}; use one of {known}")
    return dtype
