"""Whole numbers as vectors: embeddings and one-hot codes."""

from typing import Self

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, constant, custom_vjp, reshape, where, widen
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import operand
from tilegrad._tensor.operations.reductions import vector_norm
from tilegrad._tensor.ragged import Batch, Ragged
from tilegrad._tensor.tensor import Tensor, checked_tensor, record
from tilegrad.nn import init
from tilegrad.nn._module import Layer
from tilegrad.nn._parameter import Parameter


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    """`padding_idx`, checked and counted from the first row."""
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx {padding_idx} is not one of the table's {rows} rows")
    return None if padding_idx is None else padding_idx % rows


def embedding(
    input: Batch,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Batch:
    """The rows of `weight` at the indices `input`. The row `padding_idx` gets no gradient.

    Used rows whose norm exceeds `max_norm` are first scaled down to it, in `weight` itself.
    """
    _refuse_sparse(sparse)
    if isinstance(input, Ragged):
        if max_norm is not None or scale_grad_by_freq:  # Its filler would count as tokens.
            raise NotImplementedError("max_norm and scale_grad_by_freq need a padded batch")
        return input._with(record(_embedding, input._values, weight, padding_idx, False))
    if max_norm is not None:
        table = checked_tensor(weight).detach()
        table.copy_(record(_renormalized, input, table, float(max_norm), float(norm_type)))
    return record(_embedding, input, weight, padding_idx, bool(scale_grad_by_freq))


def _refuse_sparse(sparse: bool) -> None:
    if sparse:
        raise NotImplementedError("tilegrad has no sparse gradients; leave out sparse=True")


def _counts(tokens: Node, rows: int) -> Node:
    """How often each row occurs in `tokens`, as [rows, 1]."""
    return ops.scatter_add(constant(1, (tokens.size, 1), DType.float32), tokens, (rows, 1))


def _renormalized(input: Node, table: Node, max_norm: float, p: float) -> Node:
    """`table`, with the rows that `input` uses scaled down to a p-norm of at most `max_norm`."""
    _embedding(input, table, None, False)  # For its checks.
    norms = vector_norm(table, p, [1])
    is_long = (_counts(input, table.shape[0]) > 0) & (norms > max_norm)
    scaled = widen(table) * (max_norm / (norms + 1e-7))
    return cast(where(is_long, scaled, widen(table)), table.dtype)


def _embedding(input: Node, weight: Node, padding_idx: int | None, by_frequency: bool) -> Node:
    tokens, table = operand(input), operand(weight)
    if table.rank != 2:
        raise ValueError(f"an embedding table is [tokens, features], not {list(table.shape)}")
    rows = table.shape[0]
    if by_frequency:
        counts = cast(apply("maximum", _counts(tokens, rows), 1), widen(table).dtype)
        table = custom_vjp(table, [table, counts], lambda g, y, x, n: [cast(g / n, x.dtype), None])
    y = ops.embedding(table, tokens, padding_row(padding_idx, rows))
    effects.check(
        (tokens < 0) | (tokens >= rows),
        f"a token is outside the embedding table's range, 0 to {rows - 1}; "
        "raise num_embeddings, or map unknown tokens into that range",
    )
    return y


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """int64 of shape [*tensor.shape, num_classes]. Without `num_classes`, it reads the labels."""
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


class EmbeddingBase(Layer):
    """The settings and the weight that `Embedding` and `EmbeddingBag` share."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_row(padding_idx, num_embeddings)
        _refuse_sparse(sparse)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq = scale_grad_by_freq
        self.weight = Parameter._filled(0, (num_embeddings, embedding_dim), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            table = self.weight._values()
            table[self.padding_idx] = 0
            self.weight._load(table)


class Embedding(EmbeddingBase):
    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        rows, features = embeddings.shape
        layer = cls(rows, features, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        layer.weight = Parameter(embeddings, requires_grad=not freeze)
        return layer

    def forward(self, input: Batch) -> Batch:
        settings = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq
        return embedding(input, self.weight, *settings)
