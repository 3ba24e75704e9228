"""A model's graph, checked, with each node bound to its operator."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import onnx
from onnx import checker, helper, inliner

from tilegrad._graph.node import Node
from tilegrad._runtime.storage import Array
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.surroundings import Opaque
from tilegrad.data._errors import InputError
from tilegrad.onnx import _file
from tilegrad.onnx._operators import OPERATORS
from tilegrad.onnx._scope import Scope
from tilegrad.onnx._types import array_of, type_of

OLDEST_OPSET = 7
_STANDARD = ("", "ai.onnx")
_FAULTS = ValueError, TypeError, LookupError, ArithmeticError
"""What a wrong file or a wrong input can cause."""


@dataclass(frozen=True)
class Step:
    """`kinds` says how the operator takes each input: as a Node, a Tensor or a list of numbers."""

    operator: str
    inputs: tuple[str, ...]
    kinds: tuple[type, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    def run(
        self, scope: Scope, nodes: Mapping[str, Node], state: Mapping[str, Tensor]
    ) -> list[Node]:
        function = OPERATORS[self.operator]
        arguments: list[Any] = [scope] if _takes_scope(function) else []
        for name, kind, parameter in zip(self.inputs, self.kinds, _inputs(function), strict=False):
            if not name:
                arguments.append(parameter.default)
            elif kind is Tensor:
                arguments.append(state[name] if name in state else scope.tensor(nodes[name]))
            else:
                arguments.append(nodes[name] if kind is Node else scope.value(nodes[name]))
        scope.outputs = len(self.outputs)
        results = function(*arguments, **self.attributes)
        results = [results] if isinstance(results, Node) else results
        if len(results) < len(self.outputs):
            raise ValueError(f"it has {len(results)} outputs here, not {len(self.outputs)}")
        known = all(nodes[name] in scope.known for name in self.inputs if name)
        return [scope.settled(x, from_known=known) for x in results[: len(self.outputs)]]


def _takes_scope(function: Callable[..., Any]) -> bool:
    return "scope" in inspect.signature(function).parameters


def _inputs(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.VAR_POSITIONAL:
            yield from itertools.repeat(each)
        elif each.name != "scope":
            yield each


def _kind(parameter: inspect.Parameter) -> type:
    """An input without a type is a Node."""
    hint = parameter.annotation
    if hint is Tensor:
        return Tensor
    return Node if hint is parameter.empty or "Node" in str((hint, *get_args(hint))) else list


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return array_of(value)
    return value.decode() if isinstance(value, bytes) else value


def _step(node: onnx.NodeProto) -> Step:
    kinds = tuple(map(_kind, itertools.islice(_inputs(OPERATORS[node.op_type]), len(node.input))))
    attributes = {each.name: _attribute(each) for each in node.attribute}
    return Step(node.op_type, tuple(node.input), kinds, tuple(node.output), attributes)


def _is_outdated(operator: str, opset: int) -> bool:
    if opset >= OLDEST_OPSET or not onnx.defs.has(operator, OLDEST_OPSET):
        return False
    return onnx.defs.get_schema(operator, OLDEST_OPSET).since_version > opset


def unsupported(graph: onnx.GraphProto) -> list[str]:
    """The operators, and the attributes of others, that are missing."""
    missing = set()
    for node in graph.node:
        name = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
        if name not in OPERATORS:
            missing.add(str(name))
        else:
            taken = inspect.signature(OPERATORS[name]).parameters
            missing |= {f"{name} with {x.name}" for x in node.attribute if x.name not in taken}
    return sorted(missing)


class Program(Opaque):
    """`shapes` are the inputs', with None for a free size. `arrays` are the initializers."""

    def __init__(self, model: onnx.ModelProto, origin: str, folder: Path | None) -> None:
        """`model` gains its external data."""
        self.origin = origin
        try:
            self._read(inliner.inline_local_functions(model) if model.functions else model, folder)
        except (*_FAULTS, checker.ValidationError) as error:
            raise InputError(f"cannot load {origin}: {' '.join(str(error).split())}") from error

    def _read(self, model: onnx.ModelProto, folder: Path | None) -> None:
        graph = model.graph
        versions = [each.version for each in model.opset_import if each.domain in _STANDARD]
        if missing := unsupported(graph):
            raise ValueError(
                f"tilegrad lacks these operators: {', '.join(missing)}; export it without them"
            )
        if not versions or not graph.output:
            raise ValueError("it is cut short or not an ONNX model; download or export it again")
        self.opset = versions[0]
        if any(_is_outdated(node.op_type, self.opset) for node in graph.node):
            raise ValueError(
                f"it has opset {self.opset}, and the oldest supported is {OLDEST_OPSET}; "
                "upgrade it with onnx.version_converter"
            )
        _file.complete(graph, folder)
        context = checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": self.opset}
        for node in graph.node:
            node.domain = ""
            checker.check_node(node, context)
        self.arrays: dict[str, Array] = {x.name: array_of(x) for x in graph.initializer}
        inputs = {x.name: x.type.tensor_type for x in graph.input if x.name not in self.arrays}
        self.types = {name: type_of(x.elem_type) for name, x in inputs.items()}
        self.shapes = {
            name: tuple(size.dim_value if size.dim_value > 0 else None for size in x.shape.dim)
            for name, x in inputs.items()
        }
        self.steps = [_step(node) for node in graph.node]
        self.outputs = [each.name for each in graph.output]
        self._check_names()

    def _check_names(self) -> None:
        defined = {"", *self.arrays, *self.types}
        for needed, made in *((x.inputs, x.outputs) for x in self.steps), (self.outputs, ()):
            if unknown := [name for name in needed if name not in defined]:
                raise ValueError(f"{unknown[0]!r} is used before it is computed; export it again")
            defined.update(made)

    def run(
        self,
        scope: Scope,
        given: Mapping[str, Node],
        state: Mapping[str, Tensor],
        wanted: Sequence[str],
    ) -> list[Node]:
        nodes = {name: scope.constant(array) for name, array in self.arrays.items()}
        nodes |= {**given, **{name: tensor._read() for name, tensor in state.items()}}
        batches = ((*self.shapes[name][:1], *x.shape[:1]) for name, x in given.items())
        rebatching = next(batches, None)
        batched = set(given)
        last_use = {name: step for step in self.steps for name in step.inputs}
        for step in self.steps:
            scope.rebatching = rebatching if batched.intersection(step.inputs[:1]) else None
            if batched.intersection(step.inputs) and step.operator != "Shape":
                batched.update(step.outputs)
            try:
                nodes.update(zip(step.outputs, step.run(scope, nodes, state), strict=True))
            except _FAULTS as error:
                shapes = " and ".join(str(list(x.shape)) for x in given.values())
                raise InputError(
                    f"{self.origin} fails on an input of {shapes}: "
                    f"at the {step.operator} that gives {step.outputs[0]!r}, {error}"
                ) from error
            for name in step.inputs:
                if last_use[name] is step and name not in wanted:
                    nodes.pop(name, None)
        return [nodes[name] for name in wanted]
