"""A graph as a hashable value, so that equal work is compiled once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import MOST_ELEMENTS, Node, ancestry


class Entry(NamedTuple):
    op: ops.Op
    inputs: tuple[int, ...]
    shape: ops.Shape
    dtype: DType


@dataclass(frozen=True)
class Write:
    """Overwrite the input `target` with `value`, unless the scalar `veto` is other than zero."""

    target: Node
    value: Node
    veto: Node | None


class Request(NamedTuple):
    """Nodes refer to each other by their position in `entries`.

    The inputs in the `steady` slots seldom change from one run to the next.
    """

    entries: tuple[Entry, ...]
    outputs: tuple[int, ...]
    writes: tuple[tuple[int, int, int | None], ...]
    winograd: bool = False
    steady: frozenset[int] = frozenset()
    memory_limit: int | None = None


def _needs(node: Node) -> Sequence[Node]:
    if node.data is not None:
        return ()
    return node.inputs[:1] if isinstance(node.op, ops.Alias) else node.inputs


def make_request(
    outputs: Sequence[Node], writes: Sequence[Write], order: Callable[[Any], ops.Shape]
) -> tuple[Request, list[Any]]:
    """The request, and the `data` of each of its inputs. `order(data)` gives an input's layout."""
    wanted = [each for w in writes for each in (w.target, w.value, w.veto) if each is not None]
    entries: dict[Entry, int] = {}
    slots: dict[Any, int] = {}
    numbers: dict[Node, int] = {}
    for node in ancestry([*outputs, *wanted], _needs):
        if node.data is not None:
            op = ops.Input(slots.setdefault(node.data, len(slots)), order(node.data))
            entry = Entry(op, (), node.shape, node.dtype)
        elif isinstance(node.op, ops.Alias):
            numbers[node] = numbers[node.inputs[0]]
            continue
        else:
            inputs = tuple(numbers[each] for each in node.inputs)
            entry = Entry(node.op, inputs, node.shape, node.dtype)
        numbers[node] = entries.setdefault(entry, len(entries))
    request = Request(
        tuple(entries),
        tuple(numbers[each] for each in outputs),
        tuple(
            (numbers[w.target], numbers[w.value], numbers[w.veto] if w.veto else None)
            for w in writes
        ),
    )
    return request, list(slots)


def unpack(request: Request, made: Mapping[int, Node]) -> tuple[list[Node], list[Write]]:
    """The request's outputs and writes, given a node for each entry."""
    writes = [
        Write(made[target], made[value], None if veto is None else made[veto])
        for target, value, veto in request.writes
    ]
    return [made[each] for each in request.outputs], writes


def cell_order(rank: int) -> ops.Shape:
    """How state is held. Convolution weights lie as [r, s, inputs, outputs], on every device."""
    return (*range(2, rank), 1, 0) if rank > 2 else tuple(range(rank))


def check_size(shape: ops.Shape, size: int) -> None:
    if size > MOST_ELEMENTS:
        raise ValueError(
            f"a tensor of shape {list(shape)} has {size:,} elements, and kernels can index "
            f"{MOST_ELEMENTS:,}; use a smaller batch"
        )
