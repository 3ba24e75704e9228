"""A model's layers and memory, found by planning a training step without running it."""

import functools
from dataclasses import dataclass
from typing import Any

from tilegrad import nn
from tilegrad._training.placement import Placement, explaining_failures
from tilegrad._training.planning.synthetic_step import SyntheticStep


@dataclass(frozen=True)
class LayerSummary:
    name: str
    type: str
    output_shape: tuple[int, ...]
    parameters: int


@dataclass(frozen=True)
class Summary:
    """`peak_bytes` counts one batch of data, not the whole set."""

    parameters: int
    peak_bytes: int
    layers: list[LayerSummary]


def _count(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def summarise(synthetic: SyntheticStep, placement: Placement) -> Summary:
    """The model's layers and a step's memory. This leaves forward hooks on the model."""
    layers: list[LayerSummary] = []

    def record(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if callable(getattr(module, "operations", None)):  # An ONNX graph has no layers to call.
            layers.extend(LayerSummary(*each) for each in module.operations(*inputs))
        elif not list(module.children()):
            shape = getattr(output, "shape", ())[1:]
            layers.append(LayerSummary(name, type(module).__name__, shape, _count(module)))

    for name, module in synthetic.model.named_modules():
        module.register_forward_hook(functools.partial(record, name))
    step, arguments = synthetic.step(placement)
    with explaining_failures(synthetic.size):
        peak_bytes = step.plan(*arguments).peak_bytes
    return Summary(_count(synthetic.model), peak_bytes, layers)
