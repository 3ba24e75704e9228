"""Functions of several tensors, and methods in the form of functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from tilegrad._graph import dtypes, ops
from tilegrad._graph import node as graph
from tilegrad._tensor.core import Other, axis_of, checked_tensor, read, result
from tilegrad._tensor.devices import named
from tilegrad._tensor.ragged import Ragged
from tilegrad._tensor.tensor import Tensor

P = ParamSpec("P")
Result = TypeVar("Result")


def as_function(
    method: Callable[Concatenate[Any, P], Result], *, numbers: bool = False
) -> Callable[Concatenate[Any, P], Result]:
    """A method, with its tensor as the argument `input`. With `numbers`, that may be a number."""

    @functools.wraps(method)
    def function(input: Any, *args: P.args, **kwargs: P.kwargs) -> Any:
        if numbers and isinstance(input, int | float):
            input = Tensor._result(graph.constant(input, (), dtypes.of_scalar(input)), named("cpu"))
        if isinstance(input, Ragged) and hasattr(input, method.__name__):
            return getattr(input, method.__name__)(*args, **kwargs)
        return method(checked_tensor(input), *args, **kwargs)

    return function  # type: ignore[return-value]


def _parts(tensors: Sequence[Tensor]) -> list[graph.Node]:
    if isinstance(tensors, Tensor) or not tensors:
        raise ValueError("joining takes a list of at least one tensor, as in tg.cat([a, b])")
    return [read(each) for each in tensors]


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = _parts(tensors)
    dtype = dtypes.promote(*(part.dtype for part in parts))
    parts = [part for part in parts if part.shape != (0,)] or parts  # It joins any shape.
    parts = [graph.cast(part, dtype) for part in parts]
    return result(ops.concat(parts, axis_of(dim, parts[0].shape, scalar=False)), *tensors)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = _parts(tensors)
    shape = parts[0].shape
    if other := next((part for part in parts if part.shape != shape), None):
        raise ValueError(f"stack needs equal shapes, not {list(shape)} and {list(other.shape)}")
    axis = axis_of(dim, (*shape, 1))
    parts = [graph.reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts]
    return result(ops.concat(parts, axis), *tensors)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Other, other: Other) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where `condition` holds, and `other` elsewhere. Without them, the places."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    chosen = graph.where(read(condition), condition._operand(input), condition._operand(other))
    return result(chosen, condition, input, other)


def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    gap = (input - other).abs()
    close = (input == other) | (gap.isfinite() & (gap <= atol + rtol * other.abs()))
    return bool((close | (input.isnan() & other.isnan()) if equal_nan else close).all())


def is_tensor(thing: object, /) -> bool:
    return isinstance(thing, Tensor)
