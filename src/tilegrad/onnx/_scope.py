"""What operators may ask of the forward pass that they are part of.

Models compute shapes with the same operators as data. So small values that follow from constants
and shapes alone are worked out while the graph is built, and everything else runs on the device.
"""

from typing import Any, NewType

import numpy as np

from tilegrad._compiler.frozen import check_size
from tilegrad._graph import dtypes, reference
from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import Node, constant, toposort
from tilegrad._runtime import effects
from tilegrad.onnx._types import held_as

MOST_FOLDED = 1024


Statistic = NewType("Statistic", Node)
"""The type of an operator's input that it keeps up to date in training, as a buffer."""


class Unknown(Exception):
    """A shape or a setting depends on the values of `node`, which have to be computed first."""

    def __init__(self, node: Node) -> None:
        self.node, self.name = node, ""


class Scope:
    """`training` is the present node's mode, or None to do as the file says.

    `output_count` is how many results the present node takes. If its first input comes from
    the model's, `rebatching` is the batch size that the file declares and the actual one.
    `updates` are the next values of statistics.
    """

    def __init__(self, opset: int, training: bool | None) -> None:
        self.opset, self.training = opset, training
        self.output_count = 1
        self.rebatching: tuple[int | None, ...] | None = None
        self.known: dict[Node, Array] = {}
        self.updates: dict[Node, Node] = {}

    def constant(self, values: Any) -> Node:
        array = np.asarray(values)
        dtype = dtypes.from_numpy(array.dtype)
        array = held_as(array, dtype)
        if array.size == 1:
            node = constant(array.item(), array.shape, dtype)
        else:
            node = effects.table(array)
        if array.size <= MOST_FOLDED:
            self.known[node] = array
        return node

    def value(self, x: Node) -> Any:
        """As Python numbers."""
        if x not in self.known:
            raise Unknown(x)
        return self.known[x].tolist()

    def settled(self, x: Node, *, from_known: bool) -> Node:
        """An operator's result: folded, or left in the graph."""
        if x in self.known:
            return x
        if not all(isinstance(size, int) and size >= 0 for size in x.shape):
            raise ValueError(f"{list(x.shape)} is not a shape: sizes are integers from 0 up")
        nodes = toposort([x]) if from_known else []
        if nodes and all(
            n.size <= MOST_FOLDED and (n.data is None or n in self.known) for n in nodes
        ):
            given = {node: self.known[node] for node in nodes if node in self.known}
            array = reference.evaluate([x], given)[0]
            return self.constant(held_as(array, x.dtype))
        check_size(x.shape, x.size)
        return x

    def rebatched(self, x: Node, shape: list[int]) -> list[int]:
        """A new shape for `x` that kept the batch axis in the file keeps it at any size."""
        if self.rebatching and (*shape[:1], *x.shape[:1]) == self.rebatching:
            return [x.shape[0], *shape[1:]]
        return shape
