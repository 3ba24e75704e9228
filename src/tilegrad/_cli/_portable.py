"""A run as an ONNX model that goes from plain inputs to what `predict` prints."""

import itertools
import json
from typing import Any

import numpy as np

import tilegrad as tg
from tilegrad._tensor.tensor import Tensor
from tilegrad.data._encoding import Encoding
from tilegrad.data._errors import InputError, extra
from tilegrad.data._features import Number
from tilegrad.data._preprocessing import Preprocessing
from tilegrad.models._catalogue import logits_of
from tilegrad.training._runs import Run


class _Pictures:
    name = "images"

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing, self.shape = preprocessing, preprocessing.shape
        channels, height, width = self.shape
        self.metadata = {
            "input": f"float32 [batch, {channels}, {height}, {width}]: "
            f"{'RGB' if channels == 3 else 'grey'} from 0 to 1, upright, scaled bilinearly to "
            f"cover {width}x{height} pixels and cropped at the centre"
        }

    def normalised(self, images: Tensor) -> Tensor:
        statistics = self.preprocessing.mean, self.preprocessing.std
        mean, std = (np.reshape(each, (-1, 1, 1)) for each in statistics)
        return (images - mean) / std


class _Rows:
    name = "features"

    def __init__(self, encoding: Encoding) -> None:
        if encoding.texts:
            raise InputError(
                "this run reads texts of any length, which its ONNX form cannot; use "
                "`tilegrad predict`, or train an mlp on a table, which reads text as a bag of words"
            )
        self.features = encoding.features
        self.columns = [
            [x.name] if isinstance(x, Number) else [f"{x.name}={value}" for value in x.values]
            for x in self.features
        ]
        names = list(itertools.chain(*self.columns))
        self.shape = (len(names),)
        self.metadata = {
            "input": f"float32 [batch, {len(names)}], in the order of the metadata's `features`: "
            "a number as it is, or NaN if it is missing; for COLUMN=VALUE, 1 if the row has that "
            "value or word, in any case, and otherwise 0",
            "features": json.dumps(names),
        }

    def normalised(self, rows: Tensor) -> Tensor:
        parts = []
        for feature, x in zip(self.features, rows.split([*map(len, self.columns)], 1), strict=True):
            if isinstance(feature, Number):
                missing = x.isnan()
                parts.append(tg.where(missing, 0, (x - feature.mean) / feature.std))
                parts += [missing.float()] * feature.gaps
            else:
                parts.append(x)
        return tg.cat(parts, 1)


def portable(run: Run) -> tuple[Any, dict[str, str]]:
    """The model, and the metadata that it holds."""
    given = run.preprocessing
    inputs = _Rows(given) if isinstance(given, Encoding) else _Pictures(given)
    scale = given.scale if isinstance(given, Encoding) else None

    def forward(x: Tensor) -> Tensor:
        y = logits_of(run.model, inputs.normalised(x))
        return y * scale.std + scale.mean if scale else y.softmax(1)

    helper = extra("onnx.helper", "onnx", "exporting to ONNX")
    from tilegrad.onnx._export import model_of

    names = inputs.name, "values" if scale else "probabilities"
    try:
        model = model_of(run.model, forward, [np.zeros((1, *inputs.shape), np.float32)], names)
    except ValueError as error:
        raise InputError(f"cannot export {run.name}: {error}") from error
    metadata = {**inputs.metadata, "classes": json.dumps(run.classes)}
    helper.set_model_props(model, metadata)
    return model, metadata
