"""Exports a run as an ONNX model."""

import json
from pathlib import Path

import numpy as np

from tilegrad._errors import InputError, extra
from tilegrad._tensor.files import write_whole
from tilegrad._training.inference.signature import Signature
from tilegrad._training.storage.saved_run import Run


def export_onnx(run: Run, file: Path) -> dict[str, str]:
    """Write the model, with its metadata and classes. Returns the signature's notes."""
    helper = extra("onnx.helper", "onnx", "exporting to ONNX")
    from tilegrad.onnx._export import model_of

    signature = Signature(run)
    inputs = signature.inputs
    example, names = np.zeros((1, *inputs.shape), inputs.dtype), (inputs.name, signature.output)
    try:
        model = model_of(run.model, signature.predict, [example], names, inputs.axis)
    except ValueError as error:
        raise InputError(f"cannot export {run.name}: {error}") from error
    helper.set_model_props(model, {**signature.metadata, "classes": json.dumps(run.classes)})
    write_whole(file, model.SerializeToString())
    return signature.notes
