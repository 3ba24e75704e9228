"""The strides and the integer width that a tensor would have in PyTorch.

Here the compiler chooses the order in memory, and int8 and int16 are held as int32. But strides
decide whether `contiguous` and `reshape` copy, and the width decides where arithmetic wraps around.
So a cell notes both, as its `emulated`, wherever they are not the usual ones.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, Shape
from tilegrad._runtime.cell import Emulated
from tilegrad._runtime.operations import Operation, TensorType
from tilegrad._tensor.arguments import with_keywords
from tilegrad._tensor.axis_orders import (
    RULES,
    Order,
    OrderRule,
    Strided,
    elementwise,
    like_input,
    row_major,
)
from tilegrad._tensor.base import TensorBase
from tilegrad._tensor.operations import rearranging, reductions
from tilegrad._tensor.views import TensorView

T = TypeVar("T", bound=TensorBase)
_BITS = {np.dtype(np.int8): 8, np.dtype(np.int16): 16}
_cached = functools.lru_cache(maxsize=8192)
_view_of = operator.attrgetter("view")

_Operand = tuple[TensorType, Emulated | None, tuple[TensorView, ...]]
"""A tensor's type, its cell's `emulated`, and its views without their starts."""


def _described(tensor: TensorBase) -> _Operand:
    return tensor._type, tensor._cell.emulated, tuple(map(_view_of, tensor._views))


def _row_major(shape: Shape) -> Shape:
    return ops.dense_strides(shape, range(len(shape)))


def _emulated(shape: Shape, strides: Shape | None, bits: int | None) -> Emulated | None:
    if strides is not None and (x := Strided(shape, strides)).lies_in() and not x.is_channels_last:
        strides = None
    return None if strides is None and bits is None else Emulated(strides, bits)


def _packed(shape: Shape, order: Order, bits: int | None) -> Emulated | None:
    return _emulated(shape, None if order is None else ops.dense_strides(shape, order), bits)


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


@_cached
def _strided(operand: _Operand) -> Strided:
    shape = tuple(operand[0].shape)
    return Strided(shape, _strides(*operand) or _row_major(shape))


def is_channels_last(tensor: TensorBase) -> bool:
    return _strided(_described(tensor)).is_channels_last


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
    return strides is not None and Strided(shape, strides).lies_in(order)


def order_rule(operation: Operation) -> OrderRule | None:
    """The rule for its results' axes, or None if they are always row-major."""
    function = operation.function
    if function is with_keywords and (own := RULES.get(operation.arguments[0])):
        return lambda shape, _, *rest: with_keywords(functools.partial(own, shape), *rest)
    if function in RULES:
        return RULES[function]
    if function.__module__ in (rearranging.__name__, reductions.__name__):
        return None  # Even where they have nothing to do, as in a sum over one element.
    return elementwise if operation.is_elementwise else None


def lay_out(result: T, rule: OrderRule, *arguments: Any) -> T:
    """Give a new result, which is no view, the strides that the rule finds from the arguments."""
    given = [_strided(_described(x)) if isinstance(x, TensorBase) else x for x in arguments]
    result._cell.emulated = _by_rule(rule, result._type.shape, bits_of(result), *given)
    return result


@_cached
def _by_rule(rule: OrderRule, shape: Shape, bits: int | None, *arguments: Any) -> Emulated | None:
    return _packed(shape, rule(shape, *arguments), bits)


# What new cells emulate


def of_array(array: Array) -> Emulated | None:
    """For a cell that stands for the array itself."""
    bits = _BITS.get(array.dtype)
    if array.flags.c_contiguous and (array.ndim < 4 or array.strides[1] != array.itemsize):
        return None if bits is None else Emulated(None, bits)
    return _emulated(array.shape, tuple(abs(n) // array.itemsize for n in array.strides), bits)


def of_tensor(tensor: TensorBase) -> Emulated | None:
    """For a cell that stands for the tensor itself, on another device."""
    return _emulated(tensor._type.shape, _strides(*_described(tensor)), bits_of(tensor))


def of_copy(tensor: TensorBase, order: Sequence[int] | None = None) -> Emulated | None:
    """For a packed copy. Its axes keep their order, unless another is given."""
    if order is None and not tensor._views and tensor._cell.emulated is None:
        return None
    if order is None:
        x = _strided(_described(tensor))
        return _by_rule(like_input, x.shape, bits_of(tensor), x)
    return _packed(tensor._type.shape, order, bits_of(tensor))


def of_results(operation: Operation, arguments: Sequence[Any]) -> list[Emulated | None]:
    operands = [_described(each) for each in arguments if isinstance(each, TensorBase)]
    return _of_results(operation, *operands)


@_cached
def _of_results(operation: Operation, *operands: _Operand) -> list[Emulated | None]:
    bits = _promoted_bits(operands) if _keeps_width(operation) else None
    rule, remaining = operation.order_rule or row_major, map(_strided, operands)
    arguments = [
        next(remaining)._replace(is_tracked=x.is_tracked) if isinstance(x, TensorType) else x
        for x in operation.arguments
    ]
    return [
        _packed(x.shape, rule(x.shape, *arguments), bits if x.dtype is DType.int32 else None)
        for x in operation.results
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
