"""The strides and the integer width that a tensor would have in PyTorch.

Here the compiler chooses the order in memory, and int8 and int16 are held as int32. But strides
decide whether `contiguous` and `reshape` copy, and the width decides where arithmetic wraps around.
So a cell notes both, as its `emulated`, wherever they are not the usual ones.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, Shape
from tilegrad._runtime.cell import Emulated
from tilegrad._runtime.operations import Operation, TensorType
from tilegrad._tensor.base import TensorBase
from tilegrad._tensor.operations import arithmetic, ordering, rearranging, reductions
from tilegrad._tensor.views import TensorView

_BITS = {np.dtype(np.int8): 8, np.dtype(np.int16): 16}
_cached = functools.lru_cache(maxsize=8192)
_view_of = operator.attrgetter("view")

_Operand = tuple[TensorType, Emulated | None, tuple[TensorView, ...]]
"""A tensor's type, its cell's `emulated`, and its views without their starts."""


def _described(tensor: TensorBase) -> _Operand:
    return tensor._type, tensor._cell.emulated, tuple(map(_view_of, tensor._views))


def _row_major(shape: Shape) -> Shape:
    return ops.dense_strides(shape, range(len(shape)))


def _are_alike(shape: Shape, strides: Shape, others: Shape) -> bool:
    triples = zip(shape, strides, others, strict=True)
    return 0 in shape or all(size == 1 or a == b for size, a, b in triples)


def _emulated(shape: Shape, strides: Shape | None, bits: int | None) -> Emulated | None:
    if strides is not None and _are_alike(shape, strides, _row_major(shape)):
        strides = None
    return None if strides is None and bits is None else Emulated(strides, bits)


def bits_of(tensor: TensorBase) -> int | None:
    emulated = tensor._cell.emulated
    return None if emulated is None else emulated.bits


def numpy_type(tensor: TensorBase) -> np.dtype[Any]:
    bits = bits_of(tensor)
    return np.dtype(f"int{bits}") if bits else dtypes.to_numpy(tensor._type.dtype)


# Strides


@_cached
def _strides(
    type: TensorType, emulated: Emulated | None, chain: tuple[TensorView, ...]
) -> Shape | None:
    """None if PyTorch would have refused one of the views."""
    whole = chain[0].source if chain else type
    strides: Shape | None = (emulated and emulated.strides) or _row_major(whole.shape)
    for view in chain:
        strides = None if strides is None else view.strides(strides)
    return strides


def can_view(tensor: TensorBase, view: TensorView) -> bool:
    """Whether PyTorch could take the view without a copy."""
    _, emulated, chain = _described(tensor)
    return _strides(view.type, emulated, (*chain, view)) is not None


def lies_in(tensor: TensorBase, order: Sequence[int]) -> bool:
    """Whether its elements would be packed with their axes in `order`, outermost first."""
    return _lies_in(_described(tensor), order)


@_cached
def _lies_in(operand: _Operand, order: Sequence[int]) -> bool:
    shape, strides = operand[0].shape, _strides(*operand)
    return strides is not None and _are_alike(shape, strides, ops.dense_strides(shape, order))


def keeps_order(operation: Operation) -> bool:
    """Whether its results' axes lie in its operands' order. If not, they count as row-major."""
    function = operation.function
    is_sort = function is ordering.topk and operation.arguments[1] is None
    if is_sort or function is rearranging.flipped:
        return True
    if function.__module__ in (rearranging.__name__, reductions.__name__):
        return False  # Even where they have nothing to do, as in a sum over one element.
    return operation.is_elementwise and function is not arithmetic.masked_fill


def _common_order(shape: Shape, operands: Sequence[Shape]) -> list[int]:
    """The order of an elementwise result's axes, from its operands' strides after broadcasting.

    For each pair of axes, the first operand that has a stride along both decides.
    """

    def compared(inner: int, outer: int) -> int:
        for strides in operands:
            if strides[inner] and strides[outer]:
                if gap := strides[inner] - strides[outer]:
                    return gap
                if shape[inner] > shape[outer]:
                    return 1
        return 0

    axes = list(reversed(range(len(shape))))
    for first in range(1, len(axes)):
        moving = first
        for place in reversed(range(first)):
            if (verdict := compared(axes[place], axes[moving])) < 0:
                break
            if verdict > 0:
                axes[place], axes[moving], moving = axes[moving], axes[place], place
    return axes[::-1]


def _elementwise_strides(shape: Shape, operands: Sequence[_Operand]) -> Shape:
    broadcast = []
    for each in operands:
        own = each[0].shape
        pairs = zip(own, _strides(*each) or _row_major(own), strict=True)
        strides = [0 if size == 1 else stride for size, stride in pairs]
        broadcast.append((*[0] * (len(shape) - len(own)), *strides))
    return ops.dense_strides(shape, _common_order(shape, broadcast))


# What new cells emulate


def of_array(array: Array) -> Emulated | None:
    """For a cell that stands for the array itself."""
    bits = _BITS.get(array.dtype)
    if array.flags.c_contiguous:
        return None if bits is None else Emulated(None, bits)
    return _emulated(array.shape, tuple(abs(n) // array.itemsize for n in array.strides), bits)


def of_tensor(tensor: TensorBase) -> Emulated | None:
    """For a cell that stands for the tensor itself, on another device."""
    return _emulated(tensor._type.shape, _strides(*_described(tensor)), bits_of(tensor))


def of_copy(tensor: TensorBase, order: Sequence[int] | None = None) -> Emulated | None:
    """For a packed copy. Its axes keep their order, unless another is given."""
    if order is None and not tensor._views and tensor._cell.emulated is None:
        return None
    shape = tensor._type.shape
    if order is None:
        return _emulated(shape, _elementwise_strides(shape, [_described(tensor)]), bits_of(tensor))
    return _emulated(shape, ops.dense_strides(shape, order), bits_of(tensor))


def of_results(operation: Operation, arguments: Sequence[Any]) -> list[Emulated | None]:
    operands = [_described(each) for each in arguments if isinstance(each, TensorBase)]
    return _of_results(operation, *operands)


@_cached
def _of_results(operation: Operation, *operands: _Operand) -> list[Emulated | None]:
    bits = _promoted_bits(operands) if _keeps_width(operation) else None
    return [
        _emulated(
            each.shape,
            _elementwise_strides(each.shape, operands) if operation.keeps_order else None,
            bits if each.dtype is DType.int32 else None,
        )
        for each in operation.results
    ]


# Narrow integers


def _keeps_width(operation: Operation) -> bool:
    """A conversion does not. Nor does an imported network, which may have conversions inside."""
    is_method = operation.function.__module__.startswith(("tilegrad._tensor.", "tilegrad._graph."))
    return is_method and not any(isinstance(each, DType) for each in operation.arguments)


def _promoted_bits(operands: Sequence[_Operand]) -> int | None:
    """For an int32 result. Scalars count only if no other operand holds integers."""
    integers = [x for x in operands if x[0].dtype in (DType.int32, DType.uint8)]
    deciding = [x for x in integers if x[0].shape] or integers
    bits = [x and x.bits for type, x, _ in deciding if type.dtype is DType.int32]
    if not bits or None in bits:
        return None
    return 16 if 16 in bits or len(bits) < len(deciding) else 8


def wrapped(x: Node, bits: int) -> Node:
    """The signed integers in the lowest `bits` of `x`."""
    sign = 1 << bits - 1
    return ops.apply("xor", x & 2 * sign - 1, sign) - sign
