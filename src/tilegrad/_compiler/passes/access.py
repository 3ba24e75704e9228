"""Which elements of other materialized nodes it takes to compute one element of a node."""

from collections.abc import Sequence

from tilegrad._compiler.passes.materialize import has_own_kernel, is_long_reduction, operand_bases
from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad._graph.ops import Shape, squeezed

Labels = tuple[int | None, ...]
"""For each axis of a node, the axis of the kernel's domain that it follows. None is a unit axis."""
_ELSEWHERE, _IN_ORDER = -1, -2
"""An axis that follows none, and the axes of a node that has the domain's elements in its order."""


def _own_labels(shape: Shape) -> Labels:
    numbers = iter(range(len(shape)))
    return tuple(None if size == 1 else next(numbers) for size in shape)


def _is_in_hand(labels: Labels, whole: Labels) -> bool:
    found = tuple(each for each in labels if each is not None)
    return found == whole or set(found) == {_IN_ORDER}


def _labels_behind(node: Node, labels: Labels, x: Node, whole: Labels) -> Labels:
    behind: Sequence[int | None] = [_ELSEWHERE] * x.rank
    match node.op:
        case ops.Expand() | ops.Permute() | ops.Reduce() if _IN_ORDER in labels:
            pass
        case ops.Elementwise() | ops.Relayout() | ops.Expand():
            behind = labels
        case ops.After() if x.shape == node.shape:
            behind = labels
        case ops.Reduce(axes):
            behind = [_ELSEWHERE if axis in axes else each for axis, each in enumerate(labels)]
        case ops.Permute(axes):
            behind = [labels[axes.index(axis)] for axis in range(x.rank)]
        case ops.Reshape() if squeezed(node.shape) == squeezed(x.shape):
            remaining = (each for each in labels if each is not None)
            behind = [None if size == 1 else next(remaining) for size in x.shape]
        case ops.Reshape() if _is_in_hand(labels, whole):
            behind = [_IN_ORDER] * x.rank
    return tuple(None if size == 1 else each for each, size in zip(behind, x.shape, strict=True))


def reads_of(reader: Node, materialized: set[Node]) -> dict[Node, bool]:
    """The materialized nodes that `reader` reads, and whether only at the element in hand."""
    domain = reader.inputs[0].shape if is_long_reduction(reader) else reader.shape
    whole = _own_labels(squeezed(domain))
    if is_long_reduction(reader):
        waiting = [(reader.inputs[0], _own_labels(domain))]
    else:
        waiting = [
            (x, _labels_behind(reader, _own_labels(domain), x, whole)) for x in reader.inputs
        ]
    reads: dict[Node, bool] = {}
    seen = set()
    while waiting:
        node, labels = visit = waiting.pop()
        if node in materialized:
            in_hand = _is_in_hand(labels, whole)
            reads[node] = reads.get(node, True) and in_hand and not has_own_kernel(reader)
        elif visit not in seen:
            seen.add(visit)
            waiting += [(x, _labels_behind(node, labels, x, whole)) for x in node.inputs]
    # An operand is read from its base, even through a view that is stored for its own sake.
    bases = sorted(operand_bases([reader]), key=lambda each: each.serial)
    return reads | dict.fromkeys(bases, False)
