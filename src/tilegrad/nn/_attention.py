"""Attention, as two matrix products around a softmax. The scores are held in memory."""

import math

from tilegrad._graph.dtypes import DType
from tilegrad._tensor.functions import where
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._dropout import dropout


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """Takes [..., length, features]. A query that may attend to no key gives zeros.

    `attn_mask` is true where a query may attend, or holds floats to add to the scores.
    """
    scores = query @ key.mT * (1 / math.sqrt(query.size(-1)) if scale is None else scale)
    if is_causal:
        if attn_mask is not None:
            raise ValueError("give either attn_mask or is_causal; mask.tril() makes a mask causal")
        attn_mask = scores.new_ones(scores.shape[-2:], dtype=DType.bool).tril()
    if attn_mask is None:
        return dropout(scores.softmax(-1), dropout_p) @ value
    if attn_mask.is_floating_point():
        scores, attn_mask = scores + attn_mask, attn_mask != -math.inf
    attends = attn_mask.any(-1, keepdim=True)
    scores = where(attends, where(attn_mask, scores, -math.inf), 0)
    return dropout(scores.softmax(-1) * attends, dropout_p) @ value
