"""Functions of several tensors."""

from collections.abc import Sequence

from tilegrad._graph import node as graph
from tilegrad._graph import shapes
from tilegrad._tensor.core import Other, axis_of, read, result
from tilegrad._tensor.tensor import Tensor


def _parts(tensors: Sequence[Tensor]) -> list[graph.Node]:
    if isinstance(tensors, Tensor) or not tensors:
        raise ValueError("joining takes a list of at least one tensor, as in tg.cat([a, b])")
    return [read(each) for each in tensors]


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = _parts(tensors)
    parts = [part for part in parts if part.shape != (0,)] or parts  # It joins any shape.
    return result(shapes.concat(parts, axis_of(dim, parts[0].shape, scalar=False)), *tensors)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = _parts(tensors)
    shape = parts[0].shape
    if other := next((part for part in parts if part.shape != shape), None):
        raise ValueError(f"stack needs equal shapes, not {list(shape)} and {list(other.shape)}")
    axis = axis_of(dim, (*shape, 1))
    parts = [graph.reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts]
    return result(shapes.concat(parts, axis), *tensors)


def where(condition: Tensor, input: Other, other: Other) -> Tensor:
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


def is_tensor(thing: object) -> bool:
    return isinstance(thing, Tensor)
