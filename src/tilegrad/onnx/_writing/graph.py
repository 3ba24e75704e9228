"""An ONNX graph under construction, and the names that our nodes have in it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node

Input = Node | str | Array | Sequence[int]
"""A node of ours, the name of an ONNX value, or a constant. Integers are int64."""


@dataclass
class Call:
    """One operator, applied. Its inputs may be further calls."""

    operator: str
    inputs: Sequence["Form"]
    attributes: dict[str, Any] = field(default_factory=dict)


Form = Input | Call


def scalar(value: float, dtype: DType = DType.float32) -> Form:
    return np.array(value, np.float32 if dtype.is_floating_point else dtypes.to_numpy(dtype))


def call(operator: str, *inputs: Form, **attributes: Any) -> Call:
    return Call(operator, inputs, attributes)


def nodes_in(form: Form) -> list[Node]:
    if isinstance(form, Call):
        return [node for each in form.inputs for node in nodes_in(each)]
    return [form] if isinstance(form, Node) else []


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.names: dict[Node, str] = {}
        self._numbers = itertools.count()

    def add(self, form: Form) -> str:
        """The name of `form`'s value."""
        if isinstance(form, str | Node):
            return form if isinstance(form, str) else self.names[form]
        if not isinstance(form, Call):
            array = form if isinstance(form, np.ndarray) else np.array(form, np.int64)
            form = call("Constant", value=numpy_helper.from_array(array))
        inputs = [self.add(each) for each in form.inputs]
        name = f"/{form.operator}_{next(self._numbers)}"
        self.nodes.append(helper.make_node(form.operator, inputs, [name], name, **form.attributes))
        return name
