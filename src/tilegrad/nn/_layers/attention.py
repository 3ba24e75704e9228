"""Scaled dot-product attention."""

import math
from typing import Any

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Shape, broadcast_shapes, expand, reshape, where
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import operand
from tilegrad._tensor.axis_orders import Order, Strided, like_input, ordered
from tilegrad._tensor.ragged import Batch, Ragged, RaggedNodes, record_on_batch
from tilegrad._tensor.tensor import Tensor, record
from tilegrad.nn._layers.dropout import check_probability


def _by_head(x: Node, batch: ops.Shape, heads: int) -> Node:
    """[..., rows, columns] as [batch, heads, rows, columns]."""
    whole = expand(x, (*batch, heads, *x.shape[-2:]))
    return reshape(whole, (math.prod(batch), *whole.shape[-3:]))


def _heads(x: Node) -> int:
    return x.shape[-3] if x.rank > 2 else 1


def _attend(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    draws: Node | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
) -> Node:
    """`draws` are uniform numbers of the scores' shape, for dropout."""
    *leading, queries, _ = shape = _scores_shape(q, k, v)
    batch, heads = tuple(leading[:-1]), leading[-1] if leading else 1
    key_heads = _heads(k) if _heads(k) == _heads(v) else heads
    if mask is not None and mask.dtype is DType.bool:
        mask = where(mask, 0.0, -math.inf)
    keep_scale = 1 / (1 - dropout_p) if dropout_p < 1 else 0.0
    keep = None if draws is None else where(draws >= dropout_p, keep_scale, 0.0)
    bias, keep = (x and _by_head(expand(x, shape), batch, heads) for x in (mask, keep))
    out = ops.scaled_attention(
        _by_head(q, batch, heads),
        _by_head(k, batch, key_heads),
        _by_head(v, batch, key_heads),
        effects.precision(),
        scale=1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale,
        causal=causal,
        bias=bias,
        keep=keep,
    )
    return reshape(out, (*leading, queries, v.shape[-1]))


def _scores_shape(q: Node, k: Node, v: Node) -> ops.Shape:
    """[..., queries, keys]. With grouped-query attention it has the query's number of heads."""
    shared = _heads(k) == _heads(v) and 0 < _heads(k) < _heads(q) and _heads(q) % _heads(k) == 0
    others = ((*x.shape[:-3], 1) if shared and x.rank > 2 else x.shape[:-2] for x in (k, v))
    return *broadcast_shapes(q.shape[:-2], *others), q.shape[-2], k.shape[-2]


def _attend_to_ragged(
    q: RaggedNodes, k: Node, v: Node, dropout_p: float, causal: bool, scale: float | None
) -> RaggedNodes:
    """Attend over all rows at once, under a block-diagonal mask whose gaps the kernels skip."""
    rows, heads, size = q.items("attention", "heads", "size").shape
    if k.rank != 3 or k.shape[:2] != v.shape[:-1] or k.shape[2] != size or heads % k.shape[1]:
        raise ValueError(
            f"for queries {q}, the items of the keys must be [length, heads, {size}] and those of "
            f"the values [length, heads, any size], not {list(k.shape[1:])} and {list(v.shape[1:])}"
        )
    draws = effects.draw((1, heads, rows, rows), "scores") if dropout_p else None
    by_head = [ops.permute(reshape(x, (1, *x.shape)), (0, 2, 1, 3)) for x in (q.values, k, v)]
    mask = ops.within_segments(q.segments, heads, rows)
    out = _attend(by_head[0], by_head[1], by_head[2], mask, draws, dropout_p, causal, scale)
    return q._replace(values=reshape(ops.permute(out, (0, 2, 1, 3)), (rows, heads, v.shape[2])))


def scaled_dot_product_attention(
    query: Batch,
    key: Batch,
    value: Batch,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Batch:
    """Takes [..., length, features]. A query that may attend to no key gives zeros.

    `attn_mask` is true where a query may attend, or holds floats to add to the scores. With
    `enable_gqa`, neighbouring heads of the query share each of the key's fewer heads.

    Ragged batches have items [length, heads, size]. Each sequence attends to itself, with no mask.
    """
    check_probability(dropout_p)
    if not isinstance(query, Ragged):
        settings = dropout_p, is_causal, scale, enable_gqa
        return record(_attend_to_tensors, query, key, value, attn_mask, *settings)
    if attn_mask is not None:
        raise ValueError("attention takes no mask with ragged batches; is_causal needs none")
    keys, values = (query._beside(each, "attention") for each in (key, value))
    out: Ragged = record_on_batch(
        _attend_to_ragged, query, keys, values, dropout_p, is_causal, scale
    )
    return query._with(out._values)


def _result_order(
    shape: Shape, query: Strided, key: Strided, value: Strided, mask: Any, dropout_p: float, *_: Any
) -> Order:
    """Where PyTorch uses its fused kernel, the result is laid out as the query is."""
    is_fused = len(shape) == 4 and not dropout_p and query.shape[-1] == value.shape[-1]
    has_rows = all(x.strides[-1] == 1 for x in (query, key, value))
    return like_input(shape, query) if is_fused and has_rows else None


@ordered(_result_order)
def _attend_to_tensors(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Node:
    q, k, v = operand(query), operand(key), operand(value)
    if min(q.rank, k.rank, v.rank) < 2 or (q.shape[-1], v.shape[-2]) != k.shape[:-3:-1]:
        raise ValueError(
            "attention takes a query [..., queries, size], a key [..., keys, size] and a value "
            f"[..., keys, any size], not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    if not enable_gqa:
        broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    if is_causal and attn_mask is not None:
        raise ValueError("give either attn_mask or is_causal; mask.tril() makes a mask causal")
    mask = None if attn_mask is None else operand(attn_mask)
    if mask is not None and not (mask.dtype is DType.bool or mask.dtype.is_floating_point):
        raise TypeError(f"attn_mask holds truth values or floats, not {mask.dtype}; use .bool()")
    draws = effects.draw(_scores_shape(q, k, v), "scores") if dropout_p else None
    return _attend(q, k, v, mask, draws, dropout_p, is_causal, scale)
