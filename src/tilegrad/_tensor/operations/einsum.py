"""Einstein summation, as one batched matrix product for each operand after the first."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from tilegrad._graph import ops
from tilegrad._graph.node import Node, cast, expand, reshape
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import operand

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_HIDDEN = "9876543210"
"""Labels for the axes of an ellipsis, which line up from the right."""


def _labels(term: str, x: Node) -> str:
    hidden = x.rank - len(term.replace("...", ""))
    labels = term.replace("...", _HIDDEN[len(_HIDDEN) - max(hidden, 0) :])
    if len(labels) != x.rank:
        raise ValueError(f"the subscripts {term!r} do not fit shape {list(x.shape)}")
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


def einsum(equation: str, *operands: Node) -> Node:
    """Operands are multiplied from left to right."""
    nodes = [operand(each) for each in operands]
    match = re.fullmatch(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?", equation.replace(" ", ""))
    if not match or match[1].count(",") + 1 != len(nodes):
        raise ValueError(
            f"{equation!r} is not an equation like 'ij,jk->ik' for {len(nodes)} tensors"
        )
    terms = [_labels(*pair) for pair in zip(match[1].split(","), nodes, strict=True)]
    counts, sizes = Counter("".join(terms)), dict.fromkeys("".join(terms), 1)
    for labels, x in zip(terms, nodes, strict=True):
        sizes |= {label: size for label, size in zip(labels, x.shape, strict=True) if size != 1}
    lone = "..." + "".join(sorted(x for x in counts if x.isalpha() and counts[x] == 1))
    hidden = "".join(x for x in _HIDDEN if x in counts)
    output = (lone if match[2] is None else match[2]).replace("...", hidden)
    if len(set(output) & counts.keys()) < len(output):
        raise ValueError(
            f"in {equation!r}, the result's subscripts must be distinct ones of the inputs"
        )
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
