"""One node of a model's graph, bound to its operator by the operator's signature."""

import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

import onnx
from onnx import helper

from tilegrad._graph.node import Node
from tilegrad.onnx._operators import OPERATORS
from tilegrad.onnx._scope import Scope, Statistic
from tilegrad.onnx._types import array_of

STANDARD_DOMAINS = ("", "ai.onnx")


@functools.cache
def _parameters(operator: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(OPERATORS[operator]).parameters


def _inputs(operator: str) -> Iterator[inspect.Parameter]:
    for each in _parameters(operator).values():
        if each.kind is each.VAR_POSITIONAL:
            yield from itertools.repeat(each)
        elif each.name != "scope":
            yield each


def _kind(parameter: inspect.Parameter) -> object:
    """An input without a type is a Node."""
    hint = parameter.annotation
    if hint is Statistic:
        return Statistic
    return Node if hint is parameter.empty or "Node" in str((hint, *get_args(hint))) else list


def _value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return array_of(value)
    return value.decode() if isinstance(value, bytes) else value


def unsupported(node: onnx.NodeProto) -> Iterator[str]:
    """What is missing to run it: the operator, an attribute, or one of an attribute's choices."""
    name = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    if name not in OPERATORS:
        yield str(name)
        return
    for each in node.attribute:
        if (parameter := _parameters(name).get(each.name)) is None:
            yield f"{name} with {each.name}"
        elif get_origin(x := parameter.annotation) is Literal and _value(each) not in get_args(x):
            yield f"{name} with {each.name}={_value(each)!r}"


@dataclass(frozen=True)
class Step:
    """`kinds` says how the operator takes each input: as a Node, a Statistic or a list."""

    operator: str
    inputs: tuple[str, ...]
    kinds: tuple[object, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @classmethod
    def of(cls, node: onnx.NodeProto) -> "Step":
        kinds = tuple(map(_kind, itertools.islice(_inputs(node.op_type), len(node.input))))
        attributes = {each.name: _value(each) for each in node.attribute}
        return cls(node.op_type, tuple(node.input), kinds, tuple(node.output), attributes)

    @property
    def sources(self) -> tuple[str, ...]:
        """The inputs whose values matter, and not only their shapes."""
        return () if self.operator in ("Shape", "Size") else tuple(filter(None, self.inputs))

    def taken_as(self, kind: object) -> set[str]:
        pairs = zip(self.inputs, self.kinds, strict=True)
        return {name for name, own in pairs if name and own is kind}

    def run(self, scope: Scope, nodes: Mapping[str, Node]) -> list[Node]:
        arguments: list[Any] = [scope] if "scope" in _parameters(self.operator) else []
        parameters = _inputs(self.operator)
        for name, kind, parameter in zip(self.inputs, self.kinds, parameters, strict=False):
            if not name:
                if parameter.default is parameter.empty:
                    raise ValueError("one of its inputs has no name; export the model again")
                arguments.append(parameter.default)
            else:
                arguments.append(scope.value(nodes[name]) if kind is list else nodes[name])
        scope.output_count = count = len(self.outputs)
        results = OPERATORS[self.operator](*arguments, **self.attributes)
        results = [results] if isinstance(results, Node) else results
        if len(results) < count:
            raise ValueError(f"it has {len(results)} outputs here, not {count}")
        known = all(nodes[name] in scope.known for name in self.inputs if name)
        return [scope.settled(x, from_known=known) for x in results[:count]]
