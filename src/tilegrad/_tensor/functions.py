"""Functions of several tensors, and methods in the form of functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._tensor import emulation, host
from tilegrad._tensor.devices import named
from tilegrad._tensor.operations import arithmetic, rearranging
from tilegrad._tensor.operations import einsum as summation
from tilegrad._tensor.ragged import Ragged
from tilegrad._tensor.tensor import Other, Tensor, checked_tensor, record

P = ParamSpec("P")
Result = TypeVar("Result")


def as_function(
    method: Callable[Concatenate[Any, P], Result], *, numbers: bool = False
) -> Callable[Concatenate[Any, P], Result]:
    """A method, with its tensor as the argument `input`. With `numbers`, that may be a number.

    The result is also written to `out`, if that is given.
    """

    @functools.wraps(method)
    def function(input: Any, *args: P.args, **kwargs: P.kwargs) -> Any:
        if "out" in kwargs:
            out = kwargs.pop("out")
            return _written_to(out, function(input, *args, **kwargs))
        if numbers and isinstance(input, int | float):
            input = host.full(Tensor, (), input, dtypes.of_scalar(input), named("cpu"))
        if isinstance(input, Ragged) and hasattr(input, method.__name__):
            return getattr(input, method.__name__)(*args, **kwargs)
        return method(checked_tensor(input), *args, **kwargs)

    return function  # type: ignore[return-value]


def _written_to(out: Any, result: Any) -> Any:
    if out is None:
        return result
    if isinstance(result, tuple):
        for target, part in zip(out, result, strict=True):
            _written_to(target, part)
        return out
    if result.requires_grad:
        raise RuntimeError("out= does not take part in gradients; assign the result instead")
    if not checked_tensor(out).numel():
        out.data = out.new_zeros(result.shape)
    if out.shape != result.shape:
        raise ValueError(f"out has shape {list(out.shape)}, and the result {list(result.shape)}")
    return out._take(result.clone())


def for_each(name: str) -> Callable[..., Any]:
    """PyTorch's `_foreach_` form of a method. An argument that is a list has an item for each."""
    method = getattr(Tensor, name)

    def function(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        lists = [x if isinstance(x, list | tuple) else [x] * len(tensors) for x in args]
        rows, results = zip(tensors, *lists, strict=True), []
        for row in rows:
            if name.startswith("addc") and len(row) == 4:
                results.append(method(*row[:3], value=row[3]))
            else:
                results.append(method(*row, **kwargs))
        return tensors if name.endswith("_") else tuple(results)

    return function


def _parts(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if isinstance(tensors, Tensor) or not tensors:
        raise ValueError("joining takes a list of at least one tensor, as in tg.cat([a, b])")
    return [checked_tensor(each) for each in tensors]


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return record(rearranging.concatenated, dim, *_parts(tensors))


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return record(rearranging.stacked, dim, *_parts(tensors))


def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Each vector, repeated along the others' axes. "xy" exchanges the first two axes."""
    if indexing not in (None, "ij", "xy"):
        raise ValueError(f"indexing is 'ij' or 'xy', not {indexing!r}")
    vectors = _parts(
        tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors
    )
    if any(x.ndim > 1 or x.dtype is not vectors[0].dtype for x in vectors):
        raise ValueError("meshgrid takes vectors or scalars, all of one type")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [vectors[axis].numel() for axis in axes]
    return tuple(
        x.reshape(x.numel(), *[1] * (len(axes) - 1 - axis)).expand(shape)
        for x, axis in zip(vectors, axes, strict=True)
    )


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0) -> Tensor:
    """The distances between the rows of [..., m, features] and those of [..., n, features]."""
    first, second = checked_tensor(x1).shape, checked_tensor(x2).shape
    if min(len(first), len(second)) < 2 or first[-1] != second[-1] or p < 0:
        raise ValueError(
            f"cdist takes [..., m, features], [..., n, features] and a p from 0 up, not "
            f"{list(first)}, {list(second)} and {p}"
        )
    return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Operands are multiplied from left to right. If it only reorders axes, it gives a view."""
    if len(operands) == 1 and isinstance(operands[0], Sequence):
        operands = tuple(operands[0])
    if len(operands) == 1:
        (labels,), output, _ = summation.parsed(equation, checked_tensor(operands[0]).shape)
        if len(labels) == len(output):
            return operands[0].permute([labels.index(label) for label in output])
    result = record(summation.einsum, equation, *map(checked_tensor, operands))
    return emulation.lay_out(result, summation.result_order, equation, *operands)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Other, other: Other) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where `condition` holds, and `other` elsewhere. Without them, the places."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    sides = [
        checked_tensor(condition)._operand(x) if isinstance(x, np.ndarray) else x
        for x in (input, other)
    ]
    beside = next((x for x in sides if isinstance(x, Tensor)), condition)
    return record(arithmetic.chosen, condition, *map(beside._operand, sides))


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
