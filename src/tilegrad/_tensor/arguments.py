"""Checks of the arguments that many operations share: dimensions, sizes, types and tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Shape

Sizes: TypeAlias = int | Sequence[int]
Dims: TypeAlias = Sizes | None


class HashableList(tuple[Any, ...]):
    """What a list becomes as an operation's setting."""

    __slots__ = ()


def not_a_tensor(thing: object) -> TypeError:
    kind = "list" if isinstance(thing, HashableList) else type(thing).__name__
    advice = "pool it over time first" if kind == "Ragged" else "make one with tg.tensor(data)"
    return TypeError(f"expected a tensor, not {kind}; {advice}")


def operand(x: object) -> Node:
    """Inside an operation: an argument for which the user had to give a tensor."""
    if not isinstance(x, Node):
        raise not_a_tensor(x)
    return x


def floats(x: object, what: str) -> Node:
    if not (x := operand(x)).dtype.is_floating_point:
        raise TypeError(f"{what} needs floats, not {x.dtype}; convert with .float()")
    return x


def axis_of(dim: int, shape: Shape, *, scalar: bool = True) -> int:
    """`dim` counted from the front. With `scalar`, shape () counts as having one axis."""
    rank = max(len(shape), 1) if scalar else len(shape)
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
    if len(given) == 1 and not isinstance(given[0], int) and isinstance(given[0], Sequence):
        given = given[0]
    return tuple(map(operator.index, given))


def checked_dtype(dtype: object) -> DType:
    if not isinstance(dtype, DType):
        known = ", ".join(f"tg.{each.value}" for each in DType)
        raise TypeError(f"tensors cannot hold {dtype}; use one of {known}")
    return dtype


def checked_shape(sizes: Sequence[Sizes]) -> Shape:
    shape = integers(sizes)
    if min(shape, default=0) < 0:
        raise ValueError(f"a tensor's sizes cannot be negative: {list(shape)}")
    return shape


def with_keywords(function: Callable[..., Any], names: tuple[str, ...], *arguments: Any) -> Any:
    """Call the function, with its last arguments given by those names."""
    count = len(arguments) - len(names)
    return function(*arguments[:count], **dict(zip(names, arguments[count:], strict=True)))
