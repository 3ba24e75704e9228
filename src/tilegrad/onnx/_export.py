"""Writes a module's forward pass, in eval mode, as an ONNX file with a free batch size."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tilegrad import nn
from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node
from tilegrad._tensor.devices import named
from tilegrad._tensor.factories import zeros
from tilegrad._tensor.files import write_whole
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.capturing import captured
from tilegrad.onnx._file import MOST_WEIGHTS
from tilegrad.onnx._types import code_of
from tilegrad.onnx._writing import batches
from tilegrad.onnx._writing.translation import Translation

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


def _traced(
    forward: Callable[..., Any], examples: Sequence[Example], batch: int, device: str
) -> tuple[list[Node], list[Node]]:
    """The nodes of the inputs and the outputs, at one batch size."""
    inputs = [_stand_in(each, batch, device) for each in examples]
    try:
        return captured(forward, inputs, named(device))
    except (ValueError, IndexError) as error:
        error.add_note(f"To leave the batch size free, export tries batches of {batches.SIZES}.")
        raise


def _declared(name: str, nodes: Sequence[Node], axis: str) -> onnx.ValueInfoProto:
    """From the node's shape at each batch size."""
    sizes = zip(*(node.shape for node in nodes), strict=True)
    shape = [n[0] if len(set(n)) == 1 else axis if n == batches.SIZES else None for n in sizes]
    return helper.make_tensor_value_info(name, code_of(nodes[0].dtype), shape)


def _numbered(name: str, nodes: Sequence[Node], taken: set[str]) -> dict[str, Node]:
    names = [name] if len(nodes) == 1 else [f"{name}_{number}" for number in range(len(nodes))]
    return {x + "_" * (x in taken): node for x, node in zip(names, nodes, strict=True)}


def _stand_in(example: Example, batch: int, device: str) -> Tensor:
    if not isinstance(example, Tensor | np.ndarray) or not example.shape:
        raise TypeError("an example is a tensor or array with the batch first, or a tuple of them")
    dtype = example.dtype if isinstance(example, Tensor) else dtypes.from_numpy(example.dtype)
    return zeros(
        batch,
        *example.shape[1:],
        dtype=DType.float32 if dtype is DType.float64 else dtype,
        device=device,
    )


def model_of(
    model: nn.Module,
    forward: Callable[..., Any],
    examples: Sequence[Example],
    names: tuple[str, str] = ("input", "output"),
    axis: str = "batch",
) -> onnx.ModelProto:
    """`forward` uses `model`, whose weights keep their names. `axis` names the free size."""
    members = [(name, x, False) for name, x in model.named_buffers()]
    members += [(name, x, True) for name, x in model.named_parameters()]
    state = {x._cell: (name, is_learned) for name, x, is_learned in members if not x._views}
    device = members[-1][1].device if members else "cpu"
    if (count := sum(x.numel() for _, x, _ in members)) > MOST_WEIGHTS:
        raise ValueError(f"the model has {count:,} weights, and a file holds {MOST_WEIGHTS:,}")
    taken = {name for name, _ in state.values()}
    translations, ends = [], []
    for size in batches.SIZES:
        with _evaluating(model):
            given, results = _traced(forward, examples, size, device)
        inputs, outputs = _numbered(names[0], given, taken), _numbered(names[1], results, taken)
        translations.append(translation := Translation(state, inputs))
        for name, output in outputs.items():
            translation.add(output, name)
        ends.append(inputs | outputs)
    graph = helper.make_graph(
        batches.freed([each.graph for each in translations], next(iter(inputs))),
        type(model).__name__,
        [_declared(name, [each[name] for each in ends], axis) for name in inputs],
        [_declared(name, [each[name] for each in ends], axis) for name in outputs],
        translation.initializers(),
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
    if not hasattr(model, "named_parameters"):
        raise TypeError(f"only a Module can be exported, not a {type(model).__name__}")
    examples = example if isinstance(example, Sequence) else [example]
    write_whole(path, model_of(model, model, examples).SerializeToString())
