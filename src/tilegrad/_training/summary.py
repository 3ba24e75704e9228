"""A model's layers and memory, found by planning a training step without running it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilegrad import nn
from tilegrad._training.placement import Placement, explaining_failures
from tilegrad._training.rehearsal import Rehearsal


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    output_shape: tuple[int, ...]
    parameters: int


@dataclass(frozen=True)
class Summary:
    """`peak_bytes` counts one batch of data, not the whole set."""

    parameters: int
    peak_bytes: int
    layers: list[Layer]


def _count(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


def summarise(rehearsal: Rehearsal, placement: Placement) -> Summary:
    """The model is used up: its layers are left recording their outputs."""
    layers: list[Layer] = []

    def recording(name: str, module: nn.Module) -> Callable[..., Any]:
        forward = module.forward

        def record(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            shape = getattr(output, "shape", ())[1:]
            layers.append(Layer(name, type(module).__name__, shape, _count(module)))
            return output

        return record

    def record_graph(x: Any, forward: Callable[..., Any] = rehearsal.model.forward) -> Any:
        layers.extend(Layer(*each) for each in rehearsal.model.operations(x))
        return forward(x)

    for name, module in rehearsal.model.named_modules():
        if callable(getattr(module, "operations", None)):  # An ONNX graph has no layers to call.
            vars(module)["forward"] = record_graph
        elif not list(module.children()):
            vars(module)["forward"] = recording(name, module)

    step, arguments = rehearsal.step(placement)
    with explaining_failures(rehearsal.size):
        peak_bytes = step.plan(*arguments).peak_bytes
    return Summary(_count(rehearsal.model), peak_bytes, layers)
