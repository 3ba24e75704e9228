"""Einstein summation, as one batched matrix product for each operand after the first."""

import functools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from tilegrad._graph import ops
from tilegrad._graph.node import Node, Shape, cast, expand, reshape
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import operand
from tilegrad._tensor.axis_orders import Order, Strided, common_order

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_HIDDEN = "9876543210"
"""Labels for the axes of an ellipsis, which line up from the right."""


def _labels(term: str, shape: Shape) -> str:
    hidden = len(shape) - len(term.replace("...", ""))
    labels = term.replace("...", _HIDDEN[len(_HIDDEN) - max(hidden, 0) :])
    if len(labels) != len(shape):
        raise ValueError(f"the subscripts {term!r} do not fit shape {list(shape)}")
    if len(set(labels)) < len(labels):
        raise NotImplementedError(f"einsum takes no diagonal, as {term!r} asks; multiply by tg.eye")
    return labels


def _grouped(x: Node, labels: str, groups: Sequence[str], sizes: Mapping[str, int]) -> Node:
    """One axis for each group of labels. The labels in no group are summed."""
    kept = "".join(groups)
    summed = [axis for axis, label in enumerate(labels) if label not in kept]
    x = expand(x, [sizes[label] for label in labels])
    x = ops.reduce("sum", x, summed) if summed else x
    x = ops.permute(x, [*map(labels.index, kept), *summed])
    return reshape(x, [math.prod(sizes[label] for label in group) for group in groups])


@functools.lru_cache(maxsize=1024)
def parsed(equation: str, *shapes: Shape) -> tuple[list[str], str, dict[str, int]]:
    """The labels of each operand and of the result, and each label's size."""
    match = re.fullmatch(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?", equation.replace(" ", ""))
    if not match or match[1].count(",") + 1 != len(shapes):
        raise ValueError(
            f"{equation!r} is not an equation like 'ij,jk->ik' for {len(shapes)} tensors"
        )
    terms = [_labels(*pair) for pair in zip(match[1].split(","), shapes, strict=True)]
    counts, sizes = Counter("".join(terms)), dict.fromkeys("".join(terms), 1)
    for labels, shape in zip(terms, shapes, strict=True):
        sizes |= {label: size for label, size in zip(labels, shape, strict=True) if size != 1}
    lone = "..." + "".join(sorted(x for x in counts if x.isalpha() and counts[x] == 1))
    hidden = "".join(x for x in _HIDDEN if x in counts)
    output = (lone if match[2] is None else match[2]).replace("...", hidden)
    if len(set(output) & counts.keys()) < len(output):
        raise ValueError(
            f"in {equation!r}, the result's subscripts must be distinct ones of the inputs"
        )
    return terms, output, sizes


def result_order(shape: Shape, equation: str, *operands: Strided) -> Order:
    """A matrix product leaves the axes that both sides have, then the left's, then the right's.

    The sides change places if that gives the result's order. With no shared label to sum over,
    the product is elementwise.
    """
    terms, output, sizes = parsed(equation, *(x.shape for x in operands))
    labels = [*output, *sorted(sizes.keys() - set(output))]
    whole = tuple(sizes[label] for label in labels)
    factors = [
        {
            labels.index(label): n
            for label, size, n in zip(term, x.shape, x.strides, strict=True)
            if size != 1
        }
        for term, x in zip(terms, operands, strict=True)
    ]

    def packed(order: Sequence[int], kept: Collection[int]) -> dict[int, int]:
        strides = ops.dense_strides(whole, axes := [axis for axis in order if axis in kept])
        return {axis: strides[axis] for axis in axes}

    left, every = factors[0], range(len(labels))
    for number, right in enumerate(factors[1:], 2):
        needed, shared = set(range(len(output))).union(*factors[number:]), left.keys() & right
        kept = needed | shared
        sides = [x if x.keys() <= kept else packed(every, x.keys() & kept) for x in (left, right)]
        if shared <= needed:
            order = common_order(whole, [tuple(x.get(n, 0) for n in every) for x in sides])
        else:
            rows = sorted(sides[0].keys() - shared)
            columns = [axis for axis in every if axis not in sides[0]]
            is_swapped = rows and columns and columns[-1] < rows[0]
            order = sorted(shared) + (columns + rows if is_swapped else rows + columns)
        left = packed(order, (left.keys() | right) & needed)
    if len(factors) == 1:
        return None
    return sorted(range(len(output)), key=lambda axis: -left.get(axis, 0))


def einsum(equation: str, *operands: Node) -> Node:
    """Operands are multiplied from left to right."""
    nodes = [operand(each) for each in operands]
    terms, output, sizes = parsed(equation, *(x.shape for x in nodes))
    y, own = nodes[0], terms[0]
    for number, (x, labels) in enumerate(zip(nodes[1:], terms[1:], strict=True), 2):
        needed = output + "".join(terms[number:])
        batch = "".join(each for each in own if each in labels and each in needed)
        inner = "".join(each for each in own if each in labels and each not in needed)
        rows = "".join(each for each in own if each not in labels and each in needed)
        columns = "".join(each for each in labels if each not in own and each in needed)
        a, b = (
            _grouped(y, own, (batch, rows, inner), sizes),
            _grouped(x, labels, (batch, inner, columns), sizes),
        )
        own = batch + rows + columns
        y = ops.matmul(a, b, effects.precision()) if inner else a * b
        y = reshape(y, [sizes[label] for label in own])
    return cast(_grouped(y, own, output, sizes), y.dtype)
