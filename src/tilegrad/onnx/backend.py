"""ONNX's backend interface, through which its own tests run on tilegrad.

A device is ONNX's `CPU` or `CUDA[:N]`, or any of tilegrad's own. Models run as their files say,
training mode included.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from tilegrad._backends.interface import Device, DeviceError
from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad._tensor.devices import named
from tilegrad._tensor.recording import narrowed
from tilegrad._tensor.tensor import from_host
from tilegrad.onnx._network import program_of
from tilegrad.onnx._program import Program

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

Inputs = Array | Sequence[Any] | Mapping[str, Any]


class _Prepared(BackendRep):
    def __init__(self, program: Program, device: Device) -> None:
        self._program, self._device = program, device

    def run(self, inputs: Inputs) -> tuple[Any, ...]:  # type: ignore[override]
        program = self._program
        if isinstance(inputs, Mapping):
            if inputs.keys() != program.types.keys():
                raise TypeError(f"the model takes {list(program.types)}, not {list(inputs)}")
            inputs = [inputs[name] for name in program.types]
        arrays = [inputs] if isinstance(inputs, np.ndarray) else map(np.asarray, inputs)
        tensors = [from_host(narrowed(each), self._device) for each in arrays]
        outputs = program.run(tensors, {}, program.outputs, training=None)
        return namedtupledict("Outputs", program.outputs)(*map(np.array, outputs))


def supports_device(device: str) -> bool:
    try:
        named(device.lower())
    except DeviceError:
        return False
    return True


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    try:
        program_of(model)
    except InputError:
        return False
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
    """ONNX's test runner hands its own settings, such as tolerances, to `options`."""
    return _Prepared(program_of(model), named(device.lower()))


def run_model(model: onnx.ModelProto, inputs: Inputs, device: str = "CPU") -> tuple[Any, ...]:
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: object = None,
    opset_version: int | None = None,
) -> tuple[Any, ...]:
    """The outputs' types and shapes follow from the inputs, so `outputs_info` is not needed."""
    arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid("", opset_version or onnx.defs.onnx_opset_version())
    graph = helper.make_graph([node], node.op_type, declared, outputs)
    return run_model(helper.make_model(graph, opset_imports=[opset]), arrays, device)
