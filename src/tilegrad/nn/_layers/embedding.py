"""Whole numbers as vectors: embeddings and one-hot codes."""

from typing import Self

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, reshape
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import operand
from tilegrad._tensor.ragged import Batch, stepwise
from tilegrad._tensor.tensor import Tensor, checked_tensor, record
from tilegrad.nn import init
from tilegrad.nn._module import Layer
from tilegrad.nn._parameter import Parameter


def _padding_row(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx {padding_idx} is not one of the table's {rows} rows")
    return None if padding_idx is None else padding_idx % rows


@stepwise
def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `input` names. The row `padding_idx` gets no gradient."""
    return record(_embedding, input, weight, padding_idx)


def _embedding(input: Node, weight: Node, padding_idx: int | None) -> Node:
    tokens, table = operand(input), operand(weight)
    if table.rank != 2:
        raise ValueError(f"an embedding table is [tokens, features], not {list(table.shape)}")
    rows = table.shape[0]
    y = ops.embedding(table, tokens, _padding_row(padding_idx, rows))
    effects.check(
        (tokens < 0) | (tokens >= rows),
        f"a token is outside the embedding table's range, 0 to {rows - 1}; "
        "raise num_embeddings, or map unknown tokens into that range",
    )
    return y


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Without `num_classes`, the largest label is read."""
    if checked_tensor(tensor).is_floating_point():
        raise TypeError(f"one_hot needs integers, not {tensor.dtype}; convert with .long()")
    return record(
        _one_hot, tensor, int(tensor.max()) + 1 if num_classes == -1 else int(num_classes)
    )


def _one_hot(labels: Node, classes: int) -> Node:
    effects.check(
        (labels < 0) | (labels >= classes),
        f"a label is outside one_hot's range, 0 to {classes - 1}; raise num_classes",
    )
    places = ops.iota((*labels.shape, classes), labels.rank)
    hot = apply("eq", places, reshape(labels, (*labels.shape, 1)))
    return cast(hot, DType.int64)


class Embedding(Layer):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = _padding_row(padding_idx, num_embeddings)
        self.weight = Parameter._filled(0, (num_embeddings, embedding_dim), device, dtype)
        self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        rows, features = embeddings.shape
        layer = cls(rows, features, padding_idx)
        layer.weight = Parameter(embeddings, requires_grad=not freeze)
        return layer

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            table = self.weight._values()
            table[self.padding_idx] = 0
            self.weight._load(table)

    def forward(self, input: Batch) -> Batch:
        return embedding(input, self.weight, self.padding_idx)
