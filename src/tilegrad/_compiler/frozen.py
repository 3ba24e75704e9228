"""A graph as a hashable value, so that equal work is compiled once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import MOST_ELEMENTS, Node, toposort


class FrozenNode(NamedTuple):
    op: ops.Op
    inputs: tuple[int, ...]
    shape: ops.Shape
    dtype: DType


@dataclass(frozen=True)
class Write:
    """Overwrite the input `target` with `value`, unless the scalar `error_flag` is set."""

    target: Node
    value: Node
    error_flag: Node | None = None

    @property
    def nodes(self) -> list[Node]:
        return [self.target, self.value, *filter(None, [self.error_flag])]


class FrozenGraph(NamedTuple):
    """Nodes refer to each other by their position in `nodes`.

    The inputs in the slots of `frozen_weights` seldom change from one run to the next.
    """

    nodes: tuple[FrozenNode, ...]
    outputs: tuple[int, ...]
    writes: tuple[tuple[int, int, int | None], ...]
    winograd: bool = False
    frozen_weights: frozenset[int] = frozenset()
    memory_limit: int | None = None


def _needs(node: Node) -> Sequence[Node]:
    if node.data is not None:
        return ()
    return node.inputs[:1] if isinstance(node.op, ops.Alias) else node.inputs


def freeze(
    outputs: Sequence[Node], writes: Sequence[Write], order: Callable[[Any], ops.Shape]
) -> tuple[FrozenGraph, list[Any]]:
    """The frozen graph, and the `data` of its inputs. `order(data)` gives an input's layout."""
    wanted = [each for write in writes for each in write.nodes]
    entries: dict[FrozenNode, int] = {}
    slots: dict[Any, int] = {}
    numbers: dict[Node, int] = {}
    for node in toposort([*outputs, *wanted], _needs):
        if node.data is not None:
            op = ops.Input(slots.setdefault(node.data, len(slots)), order(node.data))
            entry = FrozenNode(op, (), node.shape, node.dtype)
        elif isinstance(node.op, ops.Alias):
            numbers[node] = numbers[node.inputs[0]]
            continue
        else:
            inputs = tuple(numbers[each] for each in node.inputs)
            entry = FrozenNode(node.op, inputs, node.shape, node.dtype)
        numbers[node] = entries.setdefault(entry, len(entries))
    frozen = FrozenGraph(
        tuple(entries),
        tuple(numbers[each] for each in outputs),
        tuple(
            (numbers[w.target], numbers[w.value], numbers[w.error_flag] if w.error_flag else None)
            for w in writes
        ),
    )
    return frozen, list(slots)


def state_order(rank: int) -> ops.Shape:
    """How state is held. Convolution weights lie as [r, s, inputs, outputs], on every device."""
    return (*range(2, rank), 1, 0) if rank > 2 else tuple(range(rank))


def check_size(shape: ops.Shape, size: int) -> None:
    if size > MOST_ELEMENTS:
        raise ValueError(
            f"a tensor of shape {list(shape)} has {size:,} elements, and kernels can index "
            f"{MOST_ELEMENTS:,}; use a smaller batch"
        )
