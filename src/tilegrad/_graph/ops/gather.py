"""Picking rows by a tensor of indices, and its transpose, adding into rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.composite import Composite
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Gradients, Node, Op, reshape, where
from tilegrad._graph.ops.elementwise import apply
from tilegrad._graph.ops.movement import iota


@dataclass(frozen=True)
class Take(Op):
    """(table [rows, ...], indices) to [*indices.shape, ...]. Indices are clamped to the table."""

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        table, indices = node.inputs
        return scatter_add(g, indices, table.shape)

    def reference(self, node: Node, *inputs: Array) -> Array:
        return np.take(inputs[0], inputs[1], axis=0, mode="clip")


def take(table: Node, indices: Node) -> Node:
    """The rows `indices` of `table`."""
    if indices.dtype not in (DType.int64, DType.int32, DType.uint8):
        raise TypeError(f"indices must be integers, not {indices.dtype}; convert with .long()")
    if indices.size and not table.shape[0]:
        raise IndexError(f"cannot take rows from an empty tensor of shape {list(table.shape)}")
    return Node(Take(), (table, indices), indices.shape + table.shape[1:], table.dtype)


@dataclass(frozen=True)
class ScatterAdd(Op):
    """(values [count, width], indices [count]) to [rows, width]: Take transposed."""

    def gradient(self, node: Node, position: int, g: Node) -> Node:
        return take(g, node.inputs[1])

    def reference(self, node: Node, *inputs: Array) -> Array:
        (values, indices), result = inputs, np.zeros(node.shape)
        np.add.at(result, np.clip(indices.astype(np.int64), 0, node.shape[0] - 1), values)
        return result


def scatter_add(values: Node, indices: Node, shape: Sequence[int]) -> Node:
    """Zeros of `shape`, to whose rows `indices` the rows of `values` are added."""
    width = math.prod(shape[1:])
    inputs = reshape(values, (indices.size, width)), reshape(indices, (indices.size,))
    dtype = dtypes.accumulator(values.dtype)
    return reshape(Node(ScatterAdd(), inputs, (shape[0], width), dtype), shape)


@dataclass(frozen=True)
class Embedding(Composite):
    """(table, tokens) to the tokens' rows. The row `padding` gets no gradient."""

    padding: int | None

    def decompose(self, node: Node) -> Node:
        return take(*node.inputs)

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        (table, tokens), (g,) = node.inputs, given
        assert g is not None
        if self.padding is not None:
            is_padding = apply("eq", tokens, self.padding)
            g = where(reshape(is_padding, (*tokens.shape, 1)), 0, g)
            # Padding may be half of a batch, so its zeros are dealt out among the rows.
            number, rows = reshape(iota((tokens.size,), 0), tokens.shape), table.shape[0]
            tokens = where(is_padding, number - apply("floordiv", number, rows) * rows, tokens)
        return [scatter_add(g, tokens, table.shape), None]


def embedding(table: Node, tokens: Node, padding: int | None = None) -> Node:
    return take(table, tokens).over([table, tokens], Embedding(padding))
