"""The masks of multi-head attention, as floats to add to its scores.

In these layers, True hides a key. In `scaled_dot_product_attention`, True shows one.
"""

import math

from tilegrad._graph.dtypes import DType
from tilegrad._tensor.tensor import Tensor


def additive(mask: Tensor | None, name: str) -> Tensor | None:
    """Minus infinity where a boolean mask is true, and 0 elsewhere. Floats stay as they are."""
    if mask is None or mask.is_floating_point():
        return mask
    if mask.dtype is not DType.bool:
        raise TypeError(
            f"{name} holds truth values or floats, not {mask.dtype}; make it True where a key is "
            "to be ignored"
        )
    return mask.new_zeros(mask.shape, dtype=DType.float32).masked_fill(mask, -math.inf)


def merged(
    attn_mask: Tensor | None,
    key_padding_mask: Tensor | None,
    scores_shape: tuple[int, int, int, int],
    batched: bool,
) -> Tensor | None:
    """Both masks' sum, in the least shape that broadcasts to [batch, heads, queries, keys]."""
    batch, heads, queries, keys = scores_shape
    mask = additive(attn_mask, "attn_mask")
    if mask is not None:
        if mask.shape == (batch * heads, queries, keys):
            mask = mask.reshape(scores_shape)
        elif mask.shape != (queries, keys):
            raise ValueError(
                f"attn_mask has shape {list(mask.shape)}, and must be {[queries, keys]} "
                f"([queries, keys]) or {[batch * heads, queries, keys]} ([batch * heads, queries, "
                "keys]). If the batch comes first in the inputs, give the layer batch_first=True"
            )
    padding = additive(key_padding_mask, "key_padding_mask")
    if padding is None:
        return mask
    wanted = (batch, keys) if batched else (keys,)
    if padding.shape != wanted:
        raise ValueError(
            f"key_padding_mask has shape {list(padding.shape)}, and must be {list(wanted)}, with "
            "an entry for each key. If the batch comes first in the inputs, give the layer "
            "batch_first=True"
        )
    padding = padding.reshape(batch, 1, 1, keys)
    return padding if mask is None else mask + padding
