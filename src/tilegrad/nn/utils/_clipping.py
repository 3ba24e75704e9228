"""Gradient clipping."""

import math
from collections import defaultdict
from collections.abc import Iterable

from tilegrad._graph import ops
from tilegrad._graph.node import Node, Operand, reshape, widen
from tilegrad._tensor import factories
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.operations.reductions import vector_norm
from tilegrad._tensor.tensor import Tensor, assign, record, record_many


def _with_gradients(parameters: Tensor | Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """(parameter, gradient) for each of the parameters that has one."""
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    return [(each, gradient) for each in listed if (gradient := each.grad) is not None]


def _joint_norm(p: float, *gradients: Node) -> Node:
    norms = [reshape(vector_norm(g, p, range(g.rank)), [1]) for g in gradients]
    return reshape(vector_norm(ops.concat(norms, 0), p, [0]), ())


def _scaled(max_norm: Operand, total: Node, *gradients: Node) -> list[Node]:
    scale = ops.apply("minimum", max_norm / (total + 1e-6), 1)
    return [widen(gradient) * scale for gradient in gradients]


def _rounds(pairs: list[tuple[Tensor, Tensor]]) -> list[list[Tensor]]:
    """The gradients in lists without repeats. A parameter given n times is in the first n."""
    rounds: defaultdict[int, list[Tensor]] = defaultdict(list)
    seen: dict[int, int] = {}
    for parameter, gradient in pairs:
        seen[id(parameter)] = count = seen.get(id(parameter), 0) + 1
        rounds[count].append(gradient)
    return list(rounds.values())


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scale all gradients to a joint norm of at most `max_norm`, and return the norm before.

    As in PyTorch, a parameter that is given twice counts twice, and is scaled twice.
    """
    pairs = _with_gradients(parameters)
    if not pairs:
        return factories.tensor(0.0)
    with no_grad():
        total = record(_joint_norm, float(norm_type), *(gradient for _, gradient in pairs))
        if error_if_nonfinite and not math.isfinite(total.item()):
            raise RuntimeError(f"the gradients' norm is {total.item()}; lower the learning rate")
        for gradients in _rounds(pairs):
            scaled = record_many(_scaled, total._operand(float(max_norm)), total, *gradients)
            assign(*zip(gradients, scaled, strict=True))
    return total


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limit every element of the gradients to [-clip_value, clip_value]."""
    with no_grad():
        for _, gradient in _with_gradients(parameters):
            gradient.clamp_(-clip_value, clip_value)
