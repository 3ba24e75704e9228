"""A function's inputs and outputs as C sees them: flat lists of named tensors."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._errors import InputError
from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Shape
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.storage import Storage
from tilegrad._tensor.ragged import Ragged
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.arguments import items_of, rebuilt


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output."""

    name: str
    shape: Shape
    dtype: DType

    @staticmethod
    def of(name: str, tensor: Tensor) -> "TensorSpec":
        return TensorSpec(name, tuple(tensor.shape), tensor.dtype)


@dataclass(frozen=True)
class FunctionSpec:
    """A function, and arguments whose tensors and arrays stand for the caller's."""

    name: str
    function: Callable[..., Any]
    arguments: Sequence[Any]

    @staticmethod
    def of(name: object, given: Any) -> "FunctionSpec":
        """Parse (function, argument, ...), or (function, (argument, ...))."""
        if not isinstance(name, str) or not name or "\0" in name:
            raise TypeError(f"a function's name must be text without NUL, not {name!r}")
        function, *arguments = given if isinstance(given, tuple | list) and given else [given]
        if not callable(function):
            raise TypeError(
                f"{name!r} must be a function with its example arguments, such as (step, (x, y)), "
                f"not a {type(function).__name__}"
            )
        if len(arguments) == 1 and type(arguments[0]) in (tuple, list):
            arguments = list(arguments[0])
        return FunctionSpec(name, function, arguments)

    def blank_arguments(self, device: Device) -> tuple[list[Any], dict[str, Tensor]]:
        """The arguments with a new tensor for each input, and those tensors by name."""
        inputs: dict[str, Tensor] = {}

        def zeros(shape: Shape, dtype: DType) -> Tensor:
            storage = Storage.zeros(device, shape, dtype, tuple(range(len(shape))))
            return Tensor._over(Cell.holding(storage))

        def blank(name: str, thing: Any) -> Any:
            if isinstance(thing, Ragged):
                raise InputError(
                    f"{self.name!r} takes a ragged batch, which C cannot pass; pad it to one length"
                )
            if isinstance(thing, np.ndarray):
                inputs[name] = zeros(thing.shape, dtypes.from_numpy(thing.dtype))
            elif type(thing) is Tensor:
                inputs[name] = zeros(tuple(thing.shape), thing.dtype)
            elif items_of(thing) is None:
                return thing
            else:
                return rebuilt(thing, [blank(f"{name}.{key}", x) for key, x in _items(thing)])
            return inputs[name]

        return list(map(blank, self._parameter_names(), self.arguments)), inputs

    def _parameter_names(self) -> list[str]:
        function = getattr(self.function, "forward", self.function)
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # Some built-in functions have no signature.
            parameters = {}.values()
        names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
        return names + [f"input.{n}" for n in range(len(names), len(self.arguments))]

    def outputs_in(self, result: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
        """The tensors in what the function returned. Those of a dict go by its keys."""
        if isinstance(result, Tensor):
            yield name or "output", result
        elif isinstance(result, Mapping | tuple | list):
            for key, item in _items(result):
                prefix = name or ("" if isinstance(key, str) else "output")
                yield from self.outputs_in(item, f"{prefix}.{key}" if prefix else key)
        elif result is not None:
            raise InputError(
                f"{self.name!r} returns a {type(result).__name__}, which C cannot take; return "
                "tensors, alone or in a tuple, a list or a dict"
            )


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(container, Mapping):
        return iter(container.items())
    return zip(getattr(container, "_fields", range(len(container))), container, strict=True)
