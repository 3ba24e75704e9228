"""A run as an ONNX model that goes from plain inputs to what `predict` prints."""

import itertools
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tilegrad.nn.functional as F
from tilegrad._errors import InputError, extra
from tilegrad._graph.node import Node
from tilegrad._graph.ops import iota
from tilegrad._tensor import functions
from tilegrad._tensor.tensor import Tensor, record
from tilegrad._training.storage.saved_run import Run
from tilegrad.darknet._detection import Frame, decoded
from tilegrad.darknet._network import Network
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._tables.encoding import Encoding
from tilegrad.data._tables.features import Number
from tilegrad.models._catalogue import logits_of
from tilegrad.models._text import TextCNN
from tilegrad.nn import Module


class _Pictures:
    name, axis, dtype = "images", "batch", np.float32

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing, self.shape = preprocessing, preprocessing.shape
        channels, height, width = self.shape
        self.metadata = {
            "input": f"float32 [batch, {channels}, {height}, {width}]: "
            f"{'RGB' if channels == 3 else 'grey'} from 0 to 1, upright, scaled bilinearly to "
            f"cover {width}x{height} pixels and cropped at the centre"
        }

    def logits(self, model: Module, images: Tensor) -> Tensor:
        statistics = self.preprocessing.mean, self.preprocessing.std
        mean, std = (np.reshape(each, (-1, 1, 1)) for each in statistics)
        return logits_of(model, (images - mean) / std)


class _Rows:
    name, axis, dtype = "features", "batch", np.float32

    def __init__(self, encoding: Encoding) -> None:
        self.features = encoding.plain_features
        self.columns = [
            [x.name] if isinstance(x, Number) else [f"{x.name}={value}" for value in x.values]
            for x in self.features
        ]
        names = list(itertools.chain(*self.columns))
        self.shape = (len(names),)
        self.metadata = {
            "input": f"float32 [batch, {len(names)}], in the order of the metadata's `features`: "
            "a number as it is, or NaN if it is missing; for COLUMN=VALUE, 1 if the row has that "
            "value or word, in any case, and otherwise 0. A date gives COLUMN:days since 1970, "
            "and its COLUMN:hour, weekday (1 is Monday) or month",
            "features": json.dumps(names),
        }

    def logits(self, model: Module, rows: Tensor) -> Tensor:
        parts = []
        for feature, x in zip(self.features, rows.split([*map(len, self.columns)], 1), strict=True):
            if isinstance(feature, Number):
                missing = x.isnan()
                parts.append(functions.where(missing, 0, (x - feature.mean) / feature.std))
                if feature.gaps:
                    parts.append(missing.float())
            else:
                parts.append(x)
        return logits_of(model, functions.cat(parts, 1))


def _positions(tokens: Node) -> Node:
    return iota(tokens.shape, 0)


class _Text:
    """ONNX has no ragged batches, so this takes one text, of any length."""

    name, axis, dtype, shape = "tokens", "length", np.int64, ()

    def __init__(self, encoding: Encoding) -> None:
        self.metadata = {
            "input": "int64 [length], one text: for each word in lower case, and each punctuation "
            "mark, its place in the metadata's `vocabulary`, or 0 if it has none",
            "vocabulary": json.dumps(["", *encoding.vocabulary]),
        }

    def logits(self, model: Module, tokens: Tensor) -> Tensor:
        if not isinstance(model, TextCNN) or model.columns is not None:
            raise ValueError("of the models for text, only a textcnn without other columns can be")
        x, parts = model.embed(tokens).T[None], []
        places = record(_positions, tokens)
        for conv in model.convs:
            (width,) = conv.kernel_size
            counts = (places + width <= len(tokens)) | (places == 0)  # A short text has one window.
            windows = conv(F.pad(x, (0, width - 1)))
            parts.append(functions.where(counts, windows, -np.inf).amax(2))
        logits: Tensor = model.head(functions.cat(parts, 1).relu())
        return logits


def plain_inputs(given: Preprocessing | Encoding) -> _Pictures | _Rows | _Text:
    if not isinstance(given, Encoding):
        return _Pictures(given)
    return _Text(given) if given.texts else _Rows(given)


def _model(
    run: Run,
    forward: Callable[[Tensor], Tensor],
    inputs: _Pictures | _Rows | _Text,
    output: str,
    metadata: dict[str, str],
) -> tuple[Any, dict[str, str]]:
    helper = extra("onnx.helper", "onnx", "exporting to ONNX")
    from tilegrad.onnx._export import model_of

    example = np.zeros((1, *inputs.shape), inputs.dtype)
    try:
        model = model_of(run.model, forward, [example], (inputs.name, output), inputs.axis)
    except ValueError as error:
        raise InputError(f"cannot export {run.name}: {error}") from error
    metadata = {**metadata, "classes": json.dumps(run.classes)}
    helper.set_model_props(model, metadata)
    return model, metadata


def detector_metadata(network: Network) -> dict[str, str]:
    channels, height, width = network.shape
    fitting = "centred on 0.5 and scaled to fit" if Frame.of(network).letterbox else "stretched to"
    return {
        "input": f"float32 [batch, {channels}, {height}, {width}]: "
        f"{'RGB' if channels == 3 else 'grey'} from 0 to 1, upright, {fitting} "
        f"{width}x{height} pixels",
        "output": "float32 [batch, candidates, 4 + classes]: centre x, centre y, width and height "
        "as shares of the input, then each class's score, before non-maximum suppression",
    }


def onnx_model(run: Run) -> tuple[Any, dict[str, str]]:
    """The model, and the metadata that it holds."""
    inputs, scale = plain_inputs(run.preprocessing), run.preprocessing.scale
    if isinstance(network := run.model, Network) and network.heads:
        metadata = detector_metadata(network)
        return _model(run, partial(decoded, network), inputs, "candidates", metadata)

    def forward(x: Tensor) -> Tensor:
        y = inputs.logits(run.model, x)
        return y * scale.std + scale.mean if scale else y.softmax(1)

    return _model(run, forward, inputs, "values" if scale else "probabilities", inputs.metadata)
