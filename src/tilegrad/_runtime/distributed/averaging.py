"""Weighted averages over all ranks, as graph, so that their messages overlap the work around."""

from collections.abc import Sequence

from tilegrad._compiler.frozen import state_order
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, detach, reshape, widen
from tilegrad._kernels.machine import round_up
from tilegrad._runtime import effects

OWN_MESSAGE, BUCKET, SPACING = 1 << 14, 16, 16
"""A tensor of OWN_MESSAGE elements is sent from where it is written. Smaller ones go BUCKET to a
message, each starting at a multiple of SPACING, so that copying them in takes whole vectors."""


def averaged(values: Sequence[Node], weight: Node) -> list[Node]:
    """Messages leave in the order of `values`, each as soon as it is ready, and small ones last."""
    sent = effects.current().messages

    def summed(x: Node) -> Node:
        outgoing = Node(
            ops.AllReduceBuffer(state_order(x.rank), len(sent)), [x], x.shape, DType.float32
        )
        sent.append(Node(ops.AllReduceStart(), [outgoing, *sent[-1:]], x.shape, DType.float32))
        return sent[-1]

    def received(x: Node) -> Node:
        return Node(ops.AllReduceWait(), [x], x.shape, x.dtype)

    terms = [*(widen(detach(x)) * weight for x in values), weight]
    large = {n: summed(x) for n, x in enumerate(terms) if x.size >= OWN_MESSAGE}
    small = [n for n in range(len(terms)) if n not in large]
    buckets = [small[start : start + BUCKET] for start in range(0, len(small), BUCKET)]
    joined = [summed(ops.concat([_spaced(terms[n]) for n in each], 0)) for each in buckets]

    sums = {n: received(x) for n, x in large.items()}
    for bucket, message in zip(buckets, map(received, joined), strict=True):
        start = 0
        for n in bucket:
            sums[n] = reshape(ops.narrow(message, 0, start, terms[n].size), terms[n].shape)
            start += round_up(terms[n].size, SPACING)
    return [sums[n] / sums[len(values)] for n in range(len(values))]


def _spaced(x: Node) -> Node:
    return ops.pad(reshape(x, [x.size]), [0], [round_up(x.size, SPACING)])
