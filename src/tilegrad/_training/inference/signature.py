"""What an exported run takes and gives: it goes from raw inputs to what `predict` prints."""

import itertools
import json

import numpy as np

import tilegrad.nn.functional as F
from tilegrad._graph.node import Node
from tilegrad._graph.ops import iota
from tilegrad._tensor import functions
from tilegrad._tensor.tensor import Tensor, record
from tilegrad._training.storage.saved_run import Run
from tilegrad.darknet._detection import Frame, decoded
from tilegrad.darknet._network import Network
from tilegrad.data._images.images import ImageShape
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._tables.encoding import Encoding
from tilegrad.data._tables.features import Number
from tilegrad.models._catalogue import logits_of
from tilegrad.models._text import TextCNN
from tilegrad.nn import Module


def _image_format(shape: ImageShape) -> str:
    channels, height, width = shape
    colours = "RGB" if channels == 3 else "grey"
    return f"float32 [batch, {channels}, {height}, {width}]: {colours} from 0 to 1, upright"


class _Pictures:
    name, axis, dtype = "images", "batch", np.float32

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing, self.shape = preprocessing, preprocessing.shape
        _, height, width = self.shape
        self.metadata = {
            "input": f"{_image_format(self.shape)}, scaled bilinearly to cover {width}x{height} "
            "pixels and cropped at the centre"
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
    """The tokens of one text of any length, since ONNX has no ragged batches."""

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


def _detector_metadata(network: Network) -> dict[str, str]:
    resizing = "centred on 0.5 and scaled to fit" if Frame.of(network).letterbox else "stretched to"
    _, height, width = network.shape
    return {
        "input": f"{_image_format(network.shape)}, {resizing} {width}x{height} pixels",
        "output": "float32 [batch, candidates, 4 + classes]: centre x, centre y, width and height "
        "as shares of the input, then each class's score, before non-maximum suppression",
    }


class Signature:
    """A run's model with its preprocessing before it, and its softmax or decoding after it.

    `inputs` has the input's name, type and shape, and `output` is the output's name. `metadata`
    explains them to whoever uses the export.
    """

    def __init__(self, run: Run) -> None:
        self._model, self._detector, self._scale = run.model, run.detector, run.preprocessing.scale
        self.inputs: _Pictures | _Rows | _Text
        if isinstance(given := run.preprocessing, Encoding):
            self.inputs = _Text(given) if given.texts else _Rows(given)
        else:
            self.inputs = _Pictures(given)
        if self._detector:
            self.output, self.metadata = "candidates", _detector_metadata(self._detector)
        else:
            self.output = "values" if self._scale else "probabilities"
            self.metadata = self.inputs.metadata

    @property
    def notes(self) -> dict[str, str]:
        """The metadata that the command prints."""
        return {key: self.metadata[key] for key in ("input", "output") if key in self.metadata}

    def predict(self, inputs: Tensor) -> Tensor:
        if self._detector:
            return decoded(self._detector, inputs)
        y = self.inputs.logits(self._model, inputs)
        return y * self._scale.std + self._scale.mean if self._scale else y.softmax(1)
