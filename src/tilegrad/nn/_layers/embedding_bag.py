"""The sum, mean or maximum of the embeddings of each bag of tokens."""

import math
from typing import Any, Self

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, constant, reshape, where, widen
from tilegrad._graph.ops import Segments, apply
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import operand
from tilegrad._tensor.tensor import Tensor, checked_tensor, record
from tilegrad.nn._layers.embedding import EmbeddingBase, embedding, padding_row
from tilegrad.nn._parameter import Parameter


def _bags(tokens: Node, offsets: Node | None, include_last_offset: bool) -> Segments:
    """Each bag's segment of the flattened tokens."""
    if tokens.rank == 2 and offsets is None:
        return Segments.equal(*tokens.shape)
    extra = 1 if include_last_offset else 0
    if tokens.rank != 1 or offsets is None or operand(offsets).rank != 1 or offsets.size <= extra:
        raise ValueError(
            "bags are the rows of a matrix of tokens, without offsets, or start at a vector of "
            f"offsets into a vector of tokens; the tokens have shape {list(tokens.shape)}"
        )
    if offsets.dtype not in (DType.int32, DType.int64):
        raise TypeError(f"offsets must be int64 or int32, not {offsets.dtype}; use .long()")
    count = offsets.size - extra
    edges = offsets if include_last_offset else ops.pad(offsets, [0], [count + 1], fill=tokens.size)
    starts, ends = (ops.narrow(edges, 0, first, count) for first in range(2))
    effects.check(
        (ends < starts) | (ends > tokens.size) | apply("ne", ops.narrow(edges, 0, 0, 1), 0),
        f"the offsets of bags must start at 0, never fall, and be at most {tokens.size}",
    )
    if include_last_offset:  # Some of PyTorch's kernels go by the last offset, and some ignore it.
        effects.check(
            ops.narrow(edges, 0, count, 1) < tokens.size,
            f"with include_last_offset, the last offset must be the tokens' count, {tokens.size}; "
            "slice off the tokens that are in no bag",
        )
    starts, ends = (cast(ops.clamped(x, 0, tokens.size), DType.int32) for x in (starts, ends))
    return Segments(starts, apply("maximum", ends - starts, 0))


def _pooled(
    vectors: Node,
    tokens: Node,
    offsets: Node | None,
    per_sample_weights: Node | None,
    mode: str,
    include_last_offset: bool,
    padding: int | None,
) -> Node:
    bags, column = _bags(tokens, offsets, include_last_offset), (tokens.size, 1)
    rows = widen(reshape(vectors, (tokens.size, vectors.shape[-1])))
    if per_sample_weights is not None:
        if mode != "sum" or operand(per_sample_weights).shape != tokens.shape:
            raise ValueError(
                f"per_sample_weights need mode='sum' and the tokens' shape, {list(tokens.shape)}"
            )
        rows = rows * reshape(per_sample_weights, column)
    counted = constant(True, column, DType.bool)
    if padding is not None:
        counted = apply("ne", reshape(tokens, column), padding)
    counts = ops.segment_sum(widen(counted), bags)
    if mode == "max":
        pooled = where(counts > 0, ops.segment_max(where(counted, rows, -math.inf), bags), 0)
    else:
        pooled = ops.segment_sum(where(counted, rows, 0), bags)
    return cast(pooled / apply("maximum", counts, 1) if mode == "mean" else pooled, vectors.dtype)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """[bags, features]. The token `padding_idx` does not count, and an empty bag gives zeros."""
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    if scale_grad_by_freq:
        raise NotImplementedError("bags have no scale_grad_by_freq; use embedding, and sum")
    vectors = embedding(checked_tensor(input), weight, None, max_norm, norm_type, False, sparse)
    settings = mode, bool(include_last_offset), padding_row(padding_idx, len(weight))
    return record(_pooled, vectors, input, offsets, per_sample_weights, *settings)


class EmbeddingBag(EmbeddingBase):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        settings = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *settings, device=device, dtype=dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, **settings: Any) -> Self:
        rows, features = embeddings.shape
        layer = cls(rows, features, **settings)
        layer.weight = Parameter(embeddings, requires_grad=not freeze)
        return layer

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        table = self.weight, offsets, self.max_norm, self.norm_type, self.scale_grad_by_freq
        bags = per_sample_weights, self.include_last_offset, self.padding_idx
        return embedding_bag(input, *table, self.mode, False, *bags)
