"""Gradient clipping."""

import math
from collections.abc import Iterable

from tilegrad._graph import ops
from tilegrad._graph.node import Node, constant, reshape, widen
from tilegrad._graph.ops import apply, clamped
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell
from tilegrad._tensor import factories
from tilegrad._tensor.reductions import vector_norm
from tilegrad._tensor.tensor import Tensor

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> dict[Cell, Node]:
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    pairs = ((each._gradient_cell(), each._read_gradient()) for each in listed)
    return {cell: gradient for cell, gradient in pairs if gradient is not None}


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale all gradients so that their joint norm is at most `max_norm`. Returns it unscaled."""
    gradients, p = _gradients(parameters), float(norm_type)
    if not gradients:
        return factories.tensor(0.0)
    device = next(iter(gradients)).device
    norms = [reshape(vector_norm(g, p, range(g.rank)), [1]) for g in gradients.values()]
    total = Tensor._result(reshape(vector_norm(ops.concat(norms, 0), p, [0]), ()), device)
    if error_if_nonfinite and not math.isfinite(total.item()):
        raise RuntimeError(f"the gradients' norm is {total.item()}; lower the learning rate")
    scale = apply("minimum", constant(max_norm) / (total._read() + 1e-6), 1)
    effects.write({cell: widen(gradient) * scale for cell, gradient in gradients.items()})
    return total


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limit every element of the gradients to [-clip_value, clip_value]."""
    gradients = _gradients(parameters)
    effects.write({cell: clamped(g, -clip_value, clip_value) for cell, g in gradients.items()})
