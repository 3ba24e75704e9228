"""Picking and assigning elements by subscripts and by tensors of indices."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, constant, reshape, where
from tilegrad._runtime.storage import Storage, leaf
from tilegrad._tensor.core import Core, Other, axis_of, read, result
from tilegrad._tensor.subscripts import Subscript, checked_indices, is_mask
from tilegrad._tensor.updates import Updates

if TYPE_CHECKING:
    from tilegrad._tensor.tensor import Tensor


def selected(x: Node, axis: int, indices: Node) -> Node:
    """`x` with `axis` replaced by the axes of `indices`."""
    taken = ops.take(ops.permute(x, [axis, *range(axis), *range(axis + 1, x.rank)]), indices)
    new, end = indices.rank, indices.rank + axis
    return ops.permute(taken, [*range(new, end), *range(new), *range(end, taken.rank)])


def _places(x: Node, axis: int, indices: Node) -> Node:
    """Where each of `indices` points in flattened `x`: to its own place, but for `axis`."""
    sizes = enumerate(zip(indices.shape, x.shape, strict=False))
    if indices.rank != x.rank or any(n > size for each, (n, size) in sizes if each != axis):
        raise ValueError(
            f"indices of shape {list(indices.shape)} cannot address {list(x.shape)}: "
            f"they need as many dimensions, and no larger sizes but in dimension {axis}"
        )
    place = constant(0, (), DType.int32)
    for each, size in enumerate(x.shape):
        place = place * size + (indices if each == axis else ops.iota(indices.shape, each))
    return place


def gathered(x: Node, axis: int, indices: Node) -> Node:
    return ops.take(reshape(x, [x.size]), _places(x, axis, indices))


class Indexing(Updates):
    def __getitem__(self, key: object) -> "Tensor":
        subscript = Subscript(key, self.shape, self._device)
        node = subscript.copied(x := self._read()) or subscript.get(x)
        copies = any(indices.rank for indices in subscript.indices.values())
        part = result(node, self) if copies else self._view(node)
        part._is_subscript = True
        return part

    def __setitem__(self, key: object, value: Other) -> None:
        values = self._as_own_type(value)
        fills = is_mask(key) and values.size == 1  # Then no shape depends on the mask's values.
        if fills and isinstance(key, Core) and key.shape == self.shape[: key.ndim]:
            mask = reshape(key._read(), key.shape + (1,) * (self.ndim - key.ndim))
            self._update(lambda x: where(mask, reshape(values, ()), x))
        else:
            subscript = Subscript(key, self.shape, self._device)
            self._update(lambda x: subscript.set(x, values))

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(len(self)))

    def index_select(self, dim: int, index: "Tensor") -> "Tensor":
        axis = axis_of(dim, self.shape, scalar=False)
        if index.ndim > 1:
            raise ValueError(f"index_select takes a vector of indices, not {list(index.shape)}")
        rows = checked_indices(
            reshape(read(index), [index.numel()]), self.shape[axis], self._device
        )
        return result(selected(self._read(), axis, rows), self)

    def gather(self, dim: int, index: "Tensor") -> "Tensor":
        axis = axis_of(dim, self.shape, scalar=False)
        picks = checked_indices(read(index), self.shape[axis], self._device)
        return result(gathered(self._read(), axis, picks), self)

    def scatter(self, dim: int, index: "Tensor", src: Other) -> "Tensor":
        """The inverse of `gather`. `src` is a tensor or one number."""
        x, axis = self._read(), axis_of(dim, self.shape, scalar=False)
        places = _places(x, axis, checked_indices(read(index), x.shape[axis], self._device))
        values = self._as_own_type(src)
        if values.rank:
            for each, size in enumerate(index.shape):
                values = result(values, self, src).narrow(each, 0, size)._read()
        subscript = Subscript(result(places, self, index), (x.size,), self._device)
        changed = subscript.set(reshape(x, [x.size]), values)
        return result(reshape(changed, x.shape), self, index)

    def scatter_(self, dim: int, index: "Tensor", src: Other) -> Self:
        return self._update(lambda _: self.scatter(dim, index, src)._read())

    def masked_fill(self, mask: "Tensor", value: Other) -> "Tensor":
        return result(where(read(mask), self._as_own_type(value), self._read()), self, mask)

    def masked_fill_(self, mask: "Tensor", value: Other) -> Self:
        return self._update(lambda _: self.masked_fill(mask, value)._read())

    def nonzero(self, *, as_tuple: bool = False) -> Any:
        """The result's shape depends on the values, so they are read on the host."""
        found = np.argwhere(self._download())
        if as_tuple:
            return tuple(result(leaf(Storage.of(each, self._device)), self) for each in found.T)
        return result(leaf(Storage.of(found, self._device)), self)
