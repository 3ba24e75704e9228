"""Operations that compute another operation again, or its operands' gradients.

The compiler merges equal nodes, so on the tape that has the original this costs no second run.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilegrad._graph import gradients
from tilegrad._graph.node import Alias, Node, Operand, constant, custom_vjp, detach, toposort
from tilegrad._runtime import effects
from tilegrad._runtime.operations import Operation, requiring_grad


def random_state() -> Node:
    """The device's, as it was when the tape began."""
    return effects.current().random


def repeated(
    operation: Operation, draws: int, random: Node | None, *operands: Operand
) -> list[Node]:
    """The operation's results, with no checks, as after so many `draws` from the state `random`."""
    again = effects.Effects(draws=draws, messages=effects.current().messages)
    again.random = random or again.random
    with effects.collecting(again):
        return operation.build(operands)


class Pullback(NamedTuple):
    """From the gradients of the results `given`, to those of the operands `wanted`, from 0."""

    operation: Operation
    draws: int
    given: tuple[int, ...]
    wanted: tuple[int, ...]
    create_graph: bool


def pulled_back(pullback: Pullback, random: Node | None, *operands: Any) -> list[Node]:
    """The operands are the operation's, the gradients given and, to `create_graph`, its results."""
    operation, draws, given, wanted, create_graph = pullback
    effects.current().weight, count = 0, len(operation.operand_types)
    inputs, seeds = list(operands[:count]), operands[count : count + len(given)]
    for n, x in enumerate(inputs):
        if isinstance(x, Node) and x.tracked:
            inputs[n] = x.over([x], Alias())  # No short cut can then look past it.
        elif n in wanted:
            inputs[n] = requiring_grad(x)
    results = repeated(operation, draws, random, *inputs)
    pairs = [(results[n], g) for n, g in zip(given, seeds, strict=True) if results[n].tracked]
    nodes = [x for x in inputs if isinstance(x, Node)]
    found = gradients.vjp(pairs, set(nodes).__contains__)
    parts = [found.get(x := inputs[n]) or constant(0, x.shape, x.dtype) for n in wanted]
    if not create_graph:
        return list(map(detach, parts))
    originals = dict(zip(results, operands[count + len(given) :], strict=True))
    return [_tracked(part, originals | {x: x for x in nodes}, seeds) for part in parts]


def _tracked(part: Node, originals: Mapping[Node, Node], seeds: Sequence[Node]) -> Node:
    """A gradient in terms of the `originals`, so that its own gradient passes their hooks.

    One that only switches it, as a ReLU's result does, gets zeros from it, as in PyTorch.
    """
    new = {**originals, **{x: x for x in seeds}}
    order = toposort([part], lambda node: () if node in new else node.inputs)
    for node in order:
        if node not in new:
            inputs = tuple(new[x] for x in node.inputs)
            new[node] = node if inputs == node.inputs else node.over(inputs)
    used = [new[x] for x in order if x in originals and new[x].tracked]
    return custom_vjp(new[part], [new[part], *used], lambda g, *_: [g, *[None] * len(used)])
