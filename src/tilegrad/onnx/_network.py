"""An ONNX model as a module: its initializers become parameters, under their own names."""

import copy
import dataclasses
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx

from tilegrad import nn
from tilegrad._tensor.factories import tensor
from tilegrad._tensor.tensor import Tensor
from tilegrad.onnx import _file
from tilegrad.onnx._program import Program
from tilegrad.onnx._scope import Statistic


def _untie_statistics(program: Program) -> None:
    """Exporters store equal tensors once, but a new layer's zeros must not be learned as one."""
    arrays, steps = program.arrays, []
    uses = Counter(name for x in program.steps if x.operator != "Identity" for name in x.inputs)
    for step in program.steps:
        if step.operator == "Identity" and step.inputs[0] in arrays:
            arrays[step.outputs[0]] = arrays[step.inputs[0]]
            continue
        inputs = list(step.inputs)
        for place, (name, kind) in enumerate(zip(step.inputs, step.kinds, strict=True)):
            if kind is Statistic and name in arrays and uses[name] > 1:
                uses[name] -= 1
                inputs[place] = f"{name}:{uses[name]}"
                arrays[inputs[place]] = arrays[name]
        steps.append(dataclasses.replace(step, inputs=tuple(inputs)))
    program.steps = steps


class Network(nn.Module):
    """It has no public attributes of its own, which would take names away from the weights.

    Its batch norms are not modules. `_frozen_norms` stands in for those whose parameters are all
    frozen: while it is in eval mode, they keep their statistics.
    """

    _frozen_norms: nn.Module

    def __init__(self, program: Program) -> None:
        super().__init__()
        _untie_statistics(program)
        self._program = program
        self._places: dict[str, str] = {}
        settings = program.settings()
        statistics = {name for step in program.steps for name in step.taken_as(Statistic)}
        used = {name for step in program.steps for name in step.inputs}
        for name, array in list(program.arrays.items()):
            if array.dtype != np.float32 or not array.ndim or name in settings or name not in used:
                continue
            (owner, key), value = self._place(name), tensor(program.arrays.pop(name))
            if name in statistics:
                owner.register_buffer(key, value)
            else:
                owner.register_parameter(key, nn.Parameter(value))
        learned = self._places.keys() - statistics
        self._norms = [
            (
                tuple(name for name in step.inputs if name in learned),
                tuple(sorted(step.taken_as(Statistic))),
            )
            for step in program.steps
            if step.taken_as(Statistic)
        ]
        vars(self)["_frozen_norms"] = nn.Module()  # It is not one of the children.
        self.eval()

    def train(self, mode: bool = True) -> Self:
        self._frozen_norms.train(mode)
        return super().train(mode)

    def _fixed_statistics(self, state: Mapping[str, Tensor]) -> list[str]:
        fixed: list[str] = []
        for parameters, statistics in () if self._frozen_norms.training else self._norms:
            if parameters and not any(state[name].requires_grad for name in parameters):
                fixed += statistics
        return fixed

    def _place(self, name: str) -> tuple[nn.Module, str]:
        """A dotted name makes a tree of modules. A part that is taken gets an underscore."""
        owner: nn.Module = self
        *parents, key = (part or "_" for part in name.split("."))
        path = []
        for part in parents:
            while part not in owner._modules and hasattr(owner, part):
                part += "_"
            if part not in owner._modules:
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
            path.append(part)
        while hasattr(owner, key):
            key += "_"
        self._places[name] = ".".join([*path, key])
        return owner, key

    def _run(self, inputs: tuple[Tensor, ...], wanted: list[str]) -> Any:
        members = dict(self.named_parameters(remove_duplicate=False))
        members.update(self.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
        state = {name: members[path] for name, path in self._places.items()}
        fixed = self._fixed_statistics(state)
        outputs = tuple(
            self._program.run(inputs, state, wanted, training=self.training, fixed=fixed)
        )
        return outputs[0] if len(outputs) == 1 else outputs

    def forward(self, *inputs: Tensor) -> Any:
        """The file's output, or a tuple of them."""
        return self._run(inputs, self._program.outputs)

    def _logits(self, *inputs: Tensor) -> Tensor:
        """The first output, from before the softmax if it ends in one."""
        name = self._program.outputs[0]
        for step in reversed(self._program.steps):
            if name in step.outputs and step.operator in ("Softmax", "Identity"):
                name = step.inputs[0]
        logits: Tensor = self._run(inputs, [name])
        return logits


def program_of(path_or_model: str | os.PathLike[str] | onnx.ModelProto) -> Program:
    if isinstance(path_or_model, onnx.ModelProto):
        return Program(copy.deepcopy(path_or_model), "the ONNX model", None)
    path = Path(path_or_model)
    return Program(_file.parsed(path), str(path), path.parent)


def load(path_or_model: str | os.PathLike[str] | onnx.ModelProto) -> nn.Module:
    """A module on the CPU, in eval mode. After `train()`, batch norm and dropout train too."""
    return Network(program_of(path_or_model))
