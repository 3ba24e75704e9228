"""Walks a traced graph, and writes each node as a whole layer, an operation or a stored value."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from tilegrad._graph import ops
from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import Node
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.storage import Storage
from tilegrad.onnx._writing.graph import Form, Graph, call, nodes_in
from tilegrad.onnx._writing.layers import as_layer
from tilegrad.onnx._writing.operations import spelled


def _on_host(storage: Storage) -> Array:
    array = storage.download()
    return array.astype(np.float32) if storage.dtype.is_floating_point else array


class Translation:
    """`state` gives each of the model's cells its name, and says whether it is learned."""

    def __init__(self, state: Mapping[Cell, tuple[str, bool]], inputs: Mapping[str, Node]) -> None:
        self._state, self.graph = state, Graph()
        self._weights: dict[str, Cell] = {}
        self.graph.names.update({node: name for name, node in inputs.items()})
        self._decompositions: dict[Node, Sequence[Node]] = {}
        self._statistics: set[Node] = set()

    def _form(self, node: Node) -> Form:
        if isinstance(cell := node.data, Cell):
            name, learned = self._state.get(cell, ("", False))
            if not (name and (learned or node in self._statistics)):
                return _on_host(cell.current())
            self._weights[name] = cell
            return name
        if isinstance(node.data, Storage):
            return _on_host(node.data)
        if (layer := as_layer(node)) and layer.operator == "BatchNormalization":
            self._statistics.update(nodes_in(layer)[3:])
        if layer:
            return layer
        if isinstance(node.op, ops.Output):
            return self._decomposed(node.inputs[0])[node.op.index]
        return self._decomposed(node)[0] if isinstance(node.op, ops.Composite) else spelled(node)

    def _decomposed(self, node: Node) -> Sequence[Node]:
        assert isinstance(node.op, ops.Composite)
        if node not in self._decompositions:
            results = node.op.decompose(node)
            self._decompositions[node] = [results] if isinstance(results, Node) else results
        return self._decompositions[node]

    def add(self, output: Node, name: str) -> None:
        """Depth first, without recursion: a network may be thousands of operations deep."""
        graph, waiting = self.graph, [output]
        forms: dict[Node, Form] = {}
        while waiting:
            if (node := waiting[-1]) in graph.names:
                waiting.pop()
            elif node in forms:
                graph.names[node] = graph.add(forms.pop(node))
            else:
                forms[node] = self._form(node)
                waiting += reversed(nodes_in(forms[node]))
        graph.add(call("Identity", output))
        graph.nodes[-1].output[0] = name

    def initializers(self) -> list[onnx.TensorProto]:
        """Parameters and running statistics. Other buffers have become constants."""
        weights = self._weights.items()
        return [numpy_helper.from_array(_on_host(cell.current()), name) for name, cell in weights]
