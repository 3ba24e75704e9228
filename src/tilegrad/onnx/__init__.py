"""ONNX models: load one as a trainable module, or export a module for another runtime."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError("ONNX needs the onnx extra; run: pip install onnx", name="onnx")

from tilegrad.onnx import backend
from tilegrad.onnx._export import export
from tilegrad.onnx._network import load

__all__ = ["backend", "export", "load"]
