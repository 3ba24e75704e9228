"""Operations that compute another operation again, or its operands' gradients.

The compiler merges equal nodes, so on the tape that has the original this costs no second run.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilegrad._graph import gradients
from tilegrad._graph.node import Alias, Node, Operand, constant, custom_vjp, detach, toposort
from tilegrad._runtime import effects
from tilegrad._runtime.operations import Operation, TensorType, requiring_grad


def random_state() -> Node:
    """The device's random state, as it was when the tape began."""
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
    """From the gradients of the results `given`, to those of the operands `wanted`, from 0.

    The results that were `overwritten` are taken as they are now.
    """

    operation: Operation
    draws: int
    given: tuple[int, ...]
    wanted: tuple[int, ...]
    create_graph: bool
    overwritten: tuple[int, ...] = ()


def pulled_back(pullback: Pullback, random: Node | None, *operands: Any) -> list[Node]:
    """The operands are the operation's, the gradients given and, if needed, its results."""
    operation, draws, given, wanted, create_graph, overwritten = pullback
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
        new = {results[n]: operands[count + len(given) + n] for n in overwritten}
        if new:
            new |= {x: x for x in (*nodes, *seeds)}
            parts = [_rebuilt(part, new)[1][part] for part in parts]
        return list(map(detach, parts))
    # An operation without a second derivative raises here, at the user's line, and not in a flush.
    gradients.vjp([(x, x) for x in parts if x.tracked], {*nodes, *seeds}.__contains__)
    originals = dict(zip(results, operands[count + len(given) :], strict=True))
    return [_tracked(part, originals | {x: x for x in nodes}, seeds) for part in parts]


@functools.lru_cache(maxsize=1024)
def values_needed(
    operation: Operation, given: tuple[int, ...], wanted: tuple[int, ...]
) -> tuple[set[int], set[int]]:
    """The operands and the results on whose values such a pullback depends."""
    types = operation.operand_types
    inputs = [x.placeholder() if isinstance(x, TensorType) else x.example for x in types]
    with effects.collecting(effects.Effects()):
        results = operation.build(inputs)
        seeds = [(results[n], operation.results[n].placeholder()) for n in given]
        found = gradients.vjp(seeds, {x for x in inputs if isinstance(x, Node)}.__contains__)
    parts = [found[x] for n in wanted if isinstance(x := inputs[n], Node) and x in found]
    read = set(toposort(parts))
    operands = {n for n, x in enumerate(inputs) if isinstance(x, Node) and x in read}
    return operands, {n for n, x in enumerate(results) if x in read}


def _rebuilt(part: Node, replaced: Mapping[Node, Node]) -> tuple[list[Node], dict[Node, Node]]:
    """The nodes from those `replaced` up to `part`, and what each becomes."""
    new = dict(replaced)
    order = toposort([part], lambda node: () if node in new else node.inputs)
    for node in order:
        if node not in new:
            inputs = tuple(new[x] for x in node.inputs)
            new[node] = node if inputs == node.inputs else node.over(inputs)
    return order, new


def _tracked(part: Node, originals: Mapping[Node, Node], seeds: Sequence[Node]) -> Node:
    """A gradient in terms of the `originals`, so that its own gradient passes their hooks.

    One that only switches it, as a ReLU's result does, gets zeros from it, as in PyTorch.
    """
    order, new = _rebuilt(part, {**originals, **{x: x for x in seeds}})
    used = [new[x] for x in order if x in originals and new[x].tracked]
    return custom_vjp(new[part], [new[part], *used], lambda g, *_: [g, *[None] * len(used)])
