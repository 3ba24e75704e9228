"""An ONNX file as a model to train: fitted to the data's layout, and to its number of outputs."""

import copy
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from tilegrad import nn
from tilegrad._errors import InputError, format_shape
from tilegrad._graph.ops import Shape
from tilegrad._tensor.factories import empty
from tilegrad._tensor.tensor import Tensor
from tilegrad.data._images.images import ImageShape
from tilegrad.data._images.preprocessing import IMAGENET, Preprocessing
from tilegrad.data._tables.encoding import TextShape
from tilegrad.onnx import _file
from tilegrad.onnx._network import Network
from tilegrad.onnx._program import Program

_PRODUCTS = "Gemm", "MatMul", "Conv"


def _head(graph: onnx.GraphProto) -> list[tuple[onnx.TensorProto, int]]:
    """The last product's weight and bias, each with the axis that runs over its outputs."""
    stored = {each.name: each for each in graph.initializer}
    nodes = (x for x in reversed(graph.node) if x.op_type in _PRODUCTS and x.input[1] in stored)
    if (node := next(nodes, None)) is None:
        return []
    outputs_first = node.op_type == "Conv" or any(
        x.name == "transB" and x.i for x in node.attribute
    )
    sums = [x for x in graph.node if x.op_type == "Add" and node.output[0] in x.input]
    biases = [stored[x] for x in (*node.input[2:], *(sums[0].input if sums else ())) if x in stored]
    found = [(stored[node.input[1]], 0 if outputs_first else -1)]
    return found + [(x, list(x.dims).index(max(x.dims))) for x in biases if x.dims]


class Imported(Network):
    """Takes [batch, channels, height, width] or [batch, features], and gives logits.

    Values that come before the first product, such as a mean and a deviation, stay fixed.
    """

    def __init__(self, model: onnx.ModelProto, origin: str, *, channels_last: bool) -> None:
        super().__init__(Program(model, origin, None))
        self._channels_last, places = channels_last, self._places
        self._takes_rows = all(len(shape) == 2 for shape in self._program.shapes.values())
        self.head_names = [places[x.name] for x, _ in _head(model.graph) if x.name in places]
        leading = itertools.takewhile(lambda x: x.op_type not in _PRODUCTS, model.graph.node)
        scalings = [x for x in leading if x.op_type in ("Add", "Sub", "Mul", "Div")]
        fixed = {places.get(name) for node in scalings for name in node.input}
        for name, parameter in self.named_parameters():
            parameter.requires_grad = name not in fixed

    def _laid_out(self, x: Tensor) -> Tensor:
        if self._takes_rows:
            return x.flatten(1)
        return x.permute(0, 2, 3, 1) if self._channels_last else x

    def forward(self, *inputs: Tensor) -> Any:
        return self._logits(*map(self._laid_out, inputs)).flatten(1)

    def operations(self, x: Tensor) -> Iterator[tuple[str, str, Shape, int]]:
        """The name, operator, shape and parameter count of each result that depends on `x`."""
        varying = self._program.varying
        steps = [step for step in self._program.steps if varying.intersection(step.sources)]
        names = [step.outputs[0] for step in steps]
        results = self._run((self._laid_out(x),), [*names, names[-1]])  # Always a tuple.
        sizes = {name: each.numel() for name, each in self.named_parameters()}
        for step, name, result in zip(steps, names, results, strict=False):
            count = sum(sizes.get(self._places.get(each, ""), 0) for each in step.inputs)
            yield name, step.operator, result.shape[1:], count


class OnnxFile:
    """A parsed ONNX model. `contents` are its bytes, with any external data brought in."""

    def __init__(self, path: Path, contents: bytes | None) -> None:
        self._model = onnx.load_model_from_string(contents) if contents else _file.parsed(path)
        self._origin = str(path)
        shapes = list(Program(copy.deepcopy(self._model), str(path), path.parent).shapes.values())
        if len(shapes) != 1 or len(shapes[0]) not in (2, 4):
            raise InputError(
                f"{path} has inputs of {[list(each) for each in shapes]}; the command line trains "
                "a model with one input, of images or rows. For others, use tg.onnx.load"
            )
        _file.complete(self._model.graph, path.parent)
        self.contents: bytes = self._model.SerializeToString()
        self._metadata = {each.key for each in self._model.metadata_props}
        if {"input", "classes", "features"} <= self._metadata:
            raise InputError(
                f"{path} was exported from a run on a table; give that run as --weights instead"
            )
        _, first, *rest = shapes[0]
        self._channels_last = bool(rest) and first not in (1, 3) and rest[1] in (1, 3)
        self._shape = (rest[1], first, rest[0]) if self._channels_last else (first, *rest)
        self._outputs = next((x.dims[axis] for x, axis in _head(self._model.graph)), None)

    @property
    def images(self) -> ImageShape | None:
        match self._shape:
            case (1 | 3 as channels, int(height), int(width)):
                return channels, height, width
        return None

    @property
    def preprocessing(self) -> Preprocessing | None:
        """None unless it is known: plain for our exports, and ImageNet's for 1,000 classes."""
        if self.images and {"input", "classes"} <= self._metadata:
            return Preprocessing.plain(self.images)
        if self._outputs == 1000 and len(self._shape) == self._shape[0] == 3:
            return Preprocessing(self.images or IMAGENET.shape, IMAGENET.mean, IMAGENET.std)
        return None

    @property
    def usual(self) -> tuple[Shape, int]:
        """The file's input shape and number of outputs, with ImageNet's for any open size."""
        sizes = zip(self._shape, IMAGENET.shape, strict=False)
        return tuple(own or other for own, other in sizes), self._outputs or 1000

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        """The model to train. It gets a new head if the file's has another number of outputs."""
        given = (math.prod(shape),) if len(self._shape) == 1 else shape
        fits = len(given) == len(self._shape) and not isinstance(shape, TextShape)
        if not fits or any(x not in (None, y) for x, y in zip(self._shape, given, strict=True)):
            wanted = format_shape(x or "any" for x in self._shape)
            raise InputError(
                f"{self._origin} takes inputs of {wanted}, and the data gives "
                f"{format_shape(shape)}; use data of that size, or another model"
            )
        model = copy.deepcopy(self._model)
        if self._outputs not in (None, outputs):
            (weight, axis), *_ = head = _head(model.graph)
            bound = math.sqrt(weight.dims[axis] / math.prod(weight.dims))
            for stored, axis in head:
                sizes = list(stored.dims)
                sizes[axis] = outputs
                values = nn.init.uniform_(empty(*sizes), -bound, bound).numpy()
                stored.CopyFrom(numpy_helper.from_array(values, stored.name))
        return Imported(model, self._origin, channels_last=self._channels_last).train()
