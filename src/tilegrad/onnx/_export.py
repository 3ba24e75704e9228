"""Writes a module's forward pass, in eval mode, as an ONNX file with a free batch size."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilegrad import nn
from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.storage import Array, Storage, leaf
from tilegrad._runtime.trace import Argument, Trace, active_trace, refuse_while_tracing
from tilegrad._tensor.files import write_whole
from tilegrad._tensor.grad_mode import no_grad
from tilegrad._tensor.tensor import Tensor
from tilegrad.onnx._file import MOST_WEIGHTS
from tilegrad.onnx._types import code_of
from tilegrad.onnx._writing import batches
from tilegrad.onnx._writing.graph import Graph, call, nodes_in
from tilegrad.onnx._writing.layers import recognised
from tilegrad.onnx._writing.operations import Form, spelled

OPSET, IR_VERSION = 18, 8
Example = Tensor | Array


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        with no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes:
            module.training = training


def _traced(forward: Callable[..., Any], inputs: Sequence[Node]) -> list[Node]:
    trace = Trace(DType.float32, winograd=False)
    token = active_trace.set(trace)
    try:
        given = forward(*(Tensor._holding(each, trace) for each in inputs))
        outputs = given if isinstance(given, list | tuple) else [given]
        if not outputs or not all(isinstance(each, Tensor) for each in outputs):
            raise TypeError("to be exported, a model must return a tensor, or a list of tensors")
        if trace.values:
            raise ValueError("the model changes its state in eval mode, which cannot be exported")
        return [each._read() for each in outputs]
    except (ValueError, IndexError) as error:
        error.add_note(f"To leave the batch size free, export tries batches of {batches.SIZES}.")
        raise
    finally:
        active_trace.reset(token)


def _host(storage: Storage) -> Array:
    array = storage.download()
    return array.astype(np.float32) if storage.dtype.is_floating_point else array


class _Translation:
    """`weights` are the cells that the file stores by name: parameters and running statistics."""

    def __init__(self, state: Mapping[Cell, tuple[str, bool]], inputs: Mapping[str, Node]) -> None:
        self.state, self.graph = state, Graph()
        self.weights: dict[str, Cell] = {}
        self.graph.names.update({node: name for name, node in inputs.items()})
        self._statistics: set[Node] = set()

    def _form(self, node: Node) -> Form:
        if isinstance(cell := node.data, Cell):
            name, learned = self.state.get(cell, ("", False))
            if not (name and (learned or node in self._statistics)):
                return _host(cell.storage)
            self.weights[name] = cell
            return name
        if isinstance(node.data, Storage):
            return _host(node.data)
        if (layer := recognised(node)) and layer.operator == "BatchNormalization":
            self._statistics.update(nodes_in(layer)[3:])
        return layer or spelled(node)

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


def _declared(name: str, nodes: Sequence[Node], axis: str) -> onnx.ValueInfoProto:
    """From the node's shape at each batch size."""
    sizes = zip(*(node.shape for node in nodes), strict=True)
    shape = [n[0] if len(set(n)) == 1 else axis if n == batches.SIZES else None for n in sizes]
    return helper.make_tensor_value_info(name, code_of(nodes[0].dtype), shape)


def _numbered(name: str, nodes: Sequence[Node], taken: set[str]) -> dict[str, Node]:
    names = [name] if len(nodes) == 1 else [f"{name}_{number}" for number in range(len(nodes))]
    return {x + "_" * (x in taken): node for x, node in zip(names, nodes, strict=True)}


def _stand_in(example: Example, batch: int) -> Node:
    if not isinstance(example, Tensor | np.ndarray) or not example.shape:
        raise TypeError("an example is a tensor or array with the batch first, or a tuple of them")
    dtype = example.dtype if isinstance(example, Tensor) else dtypes.from_numpy(example.dtype)
    return leaf(Argument((batch, *example.shape[1:]), dtype, tuple(range(example.ndim))))


def model_of(
    model: nn.Module,
    forward: Callable[..., Any],
    examples: Sequence[Example],
    names: tuple[str, str] = ("input", "output"),
    axis: str = "batch",
) -> onnx.ModelProto:
    """`forward` uses `model`, whose weights keep their names. `axis` names the free size."""
    refuse_while_tracing("a model is exported", "Export it outside.")
    state = {x._cell(): (name, False) for name, x in model.named_buffers()}
    state |= {x._cell(): (name, True) for name, x in model.named_parameters()}
    if (count := sum(leaf(cell).size for cell in state)) > MOST_WEIGHTS:
        raise ValueError(f"the model has {count:,} weights, and a file holds {MOST_WEIGHTS:,}")
    taken = {name for name, _ in state.values()}
    translations, ends = [], []
    for size in batches.SIZES:
        inputs = _numbered(names[0], [_stand_in(each, size) for each in examples], taken)
        with _evaluating(model):
            outputs = _numbered(names[1], _traced(forward, list(inputs.values())), taken)
        translations.append(translation := _Translation(state, inputs))
        for name, output in outputs.items():
            translation.add(output, name)
        ends.append(inputs | outputs)
    graph = helper.make_graph(
        batches.freed([each.graph for each in translations], next(iter(inputs))),
        type(model).__name__,
        [_declared(name, [each[name] for each in ends], axis) for name in inputs],
        [_declared(name, [each[name] for each in ends], axis) for name in outputs],
        [
            numpy_helper.from_array(_host(x.storage), name)
            for name, x in translation.weights.items()
        ],
    )
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="tilegrad"
    )


def export(
    model: nn.Module, example: Example | Sequence[Example], path: str | os.PathLike[str]
) -> None:
    """`example` gives the input's type and shape, or is a tuple for several inputs.

    The first axis of every input is the batch, which may have any size in the file.
    """
    examples = example if isinstance(example, Sequence) else [example]
    write_whole(path, model_of(model, model, examples).SerializeToString())
