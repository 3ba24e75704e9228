"""Operations with several outputs. Their own node has no elements, and `Output` nodes pick them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Op, Shape

Types = Sequence[tuple[Shape, DType]]


@dataclass(frozen=True)
class MultiOutput(Op):
    def types(self, *inputs: Node) -> Types:
        """The shape and type of each output."""
        raise NotImplementedError

    def __call__(self, *inputs: Node) -> list[Node]:
        """The outputs of a new node."""
        return outputs_of(Node(self, inputs, (), DType.float32))


@dataclass(frozen=True)
class Output(Op):
    """Output number `index` of its one input."""

    index: int

    def reference(self, node: Node, *inputs: Any) -> Any:
        return inputs[0][self.index]


def outputs_of(node: Node) -> list[Node]:
    assert isinstance(node.op, MultiOutput)
    types = node.op.types(*node.inputs)
    return [Node(Output(index), (node,), *each) for index, each in enumerate(types)]


def producer(x: Node, kind: type[MultiOutput], index: int = 0) -> Node | None:
    """The node of `kind` whose output number `index` is `x`, if there is one."""
    if x.op == Output(index) and isinstance(x.inputs[0].op, kind):
        return x.inputs[0]
    return None
