"""An exported graph as a list of calls to tilegrad's functions. It holds nothing of PyTorch's."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import Node, Shape
from tilegrad._runtime import effects
from tilegrad._tensor.devices import home
from tilegrad._tensor.recording import record_on
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.purity import Immutable


@dataclass(frozen=True)
class Slot:
    """An argument that is the graph's value `number`. Inputs are numbered first, then results."""

    number: int


DEVICE = object()
"""An argument that stands for the model's device."""


class Constant(Immutable):
    """A tensor that the original holds as a plain attribute, or writes out in its code."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def _node(self) -> Node:
        return effects.table(self._array)

    def __call__(self, device: str) -> Tensor:
        made: Tensor = record_on(Tensor, home(device), Constant._node, [self])
        return made


class Call(NamedTuple):
    """`shape` is that of PyTorch's result, if that is one tensor. `place` names the layer."""

    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    shape: Shape | None = None
    place: str = ""


def _slots(argument: Any) -> list[int]:
    if isinstance(argument, list):
        return [number for each in argument for number in _slots(each)]
    return [argument.number] if isinstance(argument, Slot) else []


def _resolved(argument: Any, values: Sequence[Any], device: str) -> Any:
    if type(argument) is Slot:
        return values[argument.number]
    if type(argument) is list:
        return [_resolved(each, values, device) for each in argument]
    return device if argument is DEVICE else argument


class Graph(Immutable):
    def __init__(self, inputs: int, calls: list[Call], outputs: list[Any]) -> None:
        self._calls, self._outputs = calls, outputs
        last = {inputs + n: n for n in range(len(calls))}
        for n, call in enumerate(calls):
            last |= dict.fromkeys(_slots([*call.args, *call.kwargs.values()]), n)
        self._released: list[list[int]] = [[] for _ in calls]
        for slot in last.keys() - _slots(outputs):
            self._released[last[slot]].append(slot)

    def run(self, device: str, inputs: Sequence[Any]) -> list[Any]:
        """The outputs. Each value is released after its last use, or programs would store it."""
        values = list(inputs)
        for call, released in zip(self._calls, self._released, strict=True):
            kwargs = {name: _resolved(each, values, device) for name, each in call.kwargs.items()}
            try:
                values.append(call.function(*_resolved(call.args, values, device), **kwargs))
            except Exception as error:
                error.add_note(f"in PyTorch's {call.name}, at {call.place or 'the top level'}")
                raise
            if call.shape is not None and values[-1].shape != call.shape:
                raise RuntimeError(
                    f"{call.name} at {call.place or 'the top level'} gives the shape "
                    f"{list(values[-1].shape)}, and in PyTorch {list(call.shape)}"
                )
            for slot in released:
                values[slot] = None
        outputs: list[Any] = _resolved(self._outputs, values, device)
        return outputs


def within(
    mode: Callable[[], contextlib.AbstractContextManager[Any]],
    graph: Graph,
    device: str,
    *inputs: Any,
) -> list[Any]:
    """Run a part of a model that has its own `no_grad` or `autocast`."""
    with mode():
        return graph.run(device, inputs)
