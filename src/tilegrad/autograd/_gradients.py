"""Backward passes from several outputs, and those that return their gradients."""

from collections.abc import Iterable
from typing import Any

from tilegrad._tensor import autograd
from tilegrad._tensor.tensor import Tensor, checked_tensor, checked_tensors

Tensors = Tensor | Iterable[Tensor]
Gradients = Tensor | Iterable[Tensor | None] | None


def _seeds(outputs: Tensors, gradients: Gradients) -> list[tuple[Tensor, Tensor | None]]:
    listed = checked_tensors(outputs)
    if gradients is None:
        return [(each, None) for each in listed]
    given = [gradients] if isinstance(gradients, Tensor) else list(gradients)
    if len(given) != len(listed):
        raise RuntimeError(f"there are {len(listed)} outputs, and {len(given)} gradients for them")
    pairs = zip(listed, given, strict=True)
    return [(output, None if x is None else checked_tensor(x)) for output, x in pairs]


def backward(
    tensors: Tensors,
    grad_tensors: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """`Tensor.backward`, for several tensors in one pass."""
    wanted = None if inputs is None else checked_tensors(inputs)
    autograd.backward(Tensor, _seeds(tensors, grad_tensors), retain_graph, create_graph, wanted)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of each input. No leaf's `grad` changes.

    With `create_graph` they can be differentiated in their turn. An input that the outputs do not
    come from is an error, or gets None with `allow_unused`, or zeros with `materialize_grads`.
    """
    if materialize_grads and allow_unused is False:
        raise ValueError("materialize_grads gives unused inputs zeros; leave out allow_unused")
    wanted, seeds = checked_tensors(inputs), _seeds(outputs, grad_outputs)
    found = autograd.gradients(Tensor, seeds, retain_graph, create_graph, wanted)
    for number, each in enumerate(wanted):
        if found[number] is None and materialize_grads:
            found[number] = each.new_zeros(each.shape).requires_grad_(create_graph)
        elif found[number] is None and not allow_unused:
            raise RuntimeError(
                f"the outputs do not come from input {number}; to get None for it, "
                "give allow_unused=True"
            )
    return tuple(found)


class _VariableType(type):
    def __instancecheck__(cls, thing: object) -> bool:
        return isinstance(thing, Tensor)

    def __call__(cls, data: Tensor, requires_grad: bool = False) -> Tensor:
        return checked_tensor(data).detach().requires_grad_(requires_grad)


class Variable(metaclass=_VariableType):
    """The old name for a tensor. `Variable(x)` is a new leaf in the memory of `x`."""
