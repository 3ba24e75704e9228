"""Frees the batch size, given the same model written out for three sizes in a row.

The graphs may differ only in constants, such as shapes, that grow in step with the batch. Those
are then computed from the input's shape.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilegrad._graph.dtypes import Array
from tilegrad.onnx._writing.graph import Call, Graph, call

SIZES = 97, 98, 99
"""Unlike small or round ones, these seldom equal another size and so let a reshape vanish."""

_TIED = (
    "the model's operations depend on its batch size, so that cannot be left free; "
    "treat all samples alike"
)


def _growing(values: Sequence[Array], batch: str, *, for_reshape: bool) -> Array | Call:
    first, second, third = values
    if not first.shape == second.shape == third.shape or first.dtype == bool:
        raise ValueError(_TIED)
    slope = second - first
    if not np.array_equal(third, second + slope):
        raise ValueError(_TIED)
    if for_reshape and np.count_nonzero(slope) == 1 and first.all():
        return np.where(slope, -1, first)
    size = call("Cast", batch, to=helper.np_dtype_to_tensor_dtype(first.dtype))
    start = np.asarray(first - slope * SIZES[0])
    return call("Add", call("Mul", size, np.asarray(slope)), start)


def freed(graphs: Sequence[Graph], input: str) -> list[onnx.NodeProto]:
    graph = graphs[0]
    if len({len(each.nodes) for each in graphs}) > 1:
        raise ValueError(_TIED)
    rows = list(zip(*(each.nodes for each in graphs), strict=True))
    shapes = {node.input[1] for node in graph.nodes if node.op_type == "Reshape"}
    renamed: dict[str, str] = {}
    graph.nodes = []
    batch = graph.add(call("Gather", call("Shape", input), np.array(0)))
    for node, *others in rows:
        if all(other == node for other in others):
            node.input[:] = [renamed.get(name, name) for name in node.input]
            graph.nodes.append(node)
        elif all(each.op_type == "Constant" for each in (node, *others)):
            values = [numpy_helper.to_array(each.attribute[0].t) for each in (node, *others)]
            (name,) = node.output
            renamed[name] = graph.add(_growing(values, batch, for_reshape=name in shapes))
        else:
            raise ValueError(_TIED)
    return _without_unused_size(graph.nodes)


def _without_unused_size(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The first three find the batch size, which most models never ask for."""
    asked = any(nodes[2].output[0] in node.input for node in nodes)
    return nodes if asked else nodes[3:]
