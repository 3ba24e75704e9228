"""Multi-head attention: projections before and after `scaled_dot_product_attention`."""

import math
from collections.abc import Sequence

from tilegrad._graph.dtypes import DType
from tilegrad._tensor.axis_orders import first_two_swapped
from tilegrad._tensor.emulation import lay_out
from tilegrad._tensor.functions import cat
from tilegrad._tensor.ragged import Batch, Ragged
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn import init
from tilegrad.nn._layers.attention import scaled_dot_product_attention
from tilegrad.nn._layers.dropout import check_probability, dropout
from tilegrad.nn._layers.linear import Linear, linear
from tilegrad.nn._module import Layer
from tilegrad.nn._parameter import Parameter
from tilegrad.nn._transformers import masks
from tilegrad.nn._windows.padding import pad


def _check_heads(embed_dim: int, num_heads: int) -> None:
    if embed_dim < 1 or num_heads < 1 or embed_dim % num_heads:
        raise ValueError(
            f"num_heads={num_heads} must divide embed_dim={embed_dim}, and both must be positive"
        )


def _check_inputs(inputs: Sequence[Tensor], widths: Sequence[int], batch_first: bool) -> None:
    """`inputs` are the query, key and value, and `widths` the last sizes that they must have."""
    for x in inputs:
        if not isinstance(x, Tensor):
            raise TypeError(f"multi-head attention takes tensors, not {type(x).__name__}")
    query, key, value = shapes = [list(x.shape) for x in inputs]
    batch = 0 if batch_first else 1
    if (
        {len(shape) for shape in shapes} not in ({2}, {3})
        or [shape[-1] for shape in shapes] != list(widths)
        or key[:-1] != value[:-1]
        or (len(query) == 3 and query[batch] != key[batch])
    ):
        form = "[batch, {}, {}]" if batch_first else "[{}, batch, {}]"
        wanted = list(map(form.format, ("queries", "keys", "keys"), widths))
        raise ValueError(
            f"with batch_first={batch_first}, this attention takes a query {wanted[0]}, a key "
            f"{wanted[1]} and a value {wanted[2]}, or all three without the batch, not {query}, "
            f"{key} and {value}"
        )


def _project(
    inputs: Sequence[Tensor], weights: Tensor | Sequence[Tensor], bias: Tensor | None
) -> list[Tensor]:
    """The projected query, key and value, from three weights or from one that stacks them.

    With stacked weights, inputs that are the same tensor share a matrix product.
    """
    query, key, value = inputs
    if isinstance(weights, Tensor):
        if query is key and key is value:
            return list(linear(query, weights, bias).chunk(3, -1))
        if key is value:
            sizes = [query.shape[-1], 2 * query.shape[-1]]
            q_weight, kv_weight = weights.split(sizes)
            q_bias, kv_bias = (None, None) if bias is None else bias.split(sizes)
            return [linear(query, q_weight, q_bias), *linear(key, kv_weight, kv_bias).chunk(2, -1)]
        weights = weights.chunk(3)
    biases = [None] * 3 if bias is None else bias.chunk(3)
    return [linear(*each) for each in zip(inputs, weights, biases, strict=True)]


def _split_heads(x: Tensor, heads: int, batch_first: bool) -> Tensor:
    """A view of a sequence, or of a batch of them, as [batch, heads, length, size]."""
    if x.ndim == 2:
        x = x.unsqueeze(0)
    elif not batch_first:
        x = x.transpose(0, 1)
    return x.unflatten(-1, (heads, x.shape[-1] // heads)).transpose(1, 2)


def _join_heads(x: Tensor, batched: bool, batch_first: bool) -> Tensor:
    """The inverse of `_split_heads`."""
    if not batched:
        return x.squeeze(0).transpose(0, 1).flatten(1)
    return (x.transpose(1, 2) if batch_first else x.permute(2, 0, 1, 3)).flatten(2)


def _with_extra_keys(x: Tensor, learned: Tensor | None, zeros: bool) -> Tensor:
    """Keys or values by head, followed by `learned` if given, and by a row of zeros if `zeros`."""
    batch, heads, _, size = x.shape
    if learned is not None:
        x = cat([x, learned.to(x.dtype).reshape(heads, 1, size).expand(batch, heads, 1, size)], 2)
    return pad(x, (0, 0, 0, 1)) if zeros else x


def _attention_weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """[batch, heads, queries, keys]. A query that may attend to no key gets zeros."""
    scores: Tensor = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is None:
        return scores.softmax(-1)
    all_hidden = (mask == -math.inf).all(-1, keepdim=True)
    return (scores + mask.masked_fill(all_hidden, 0)).softmax(-1).masked_fill(all_hidden, 0)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    batched: bool,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    is_causal: bool,
    need_weights: bool,
    average_attn_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """Attention on [batch, heads, length, size], and its weights in the shape that users get."""
    if is_causal and attn_mask is None:
        raise ValueError(
            "is_causal is a hint that the mask is causal, and needs that mask; give "
            "nn.Transformer.generate_square_subsequent_mask(length) too"
        )
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    # The hint replaces the mask where PyTorch does so too, and where the two must agree.
    plain = queries == keys and bias_k is None and not add_zero_attn
    causal = is_causal and key_padding_mask is None and (plain or not need_weights)
    mask = None
    if need_weights or not causal:
        mask = masks.merged(attn_mask, key_padding_mask, (batch, heads, queries, keys), batched)
    k, v = _with_extra_keys(k, bias_k, add_zero_attn), _with_extra_keys(v, bias_v, add_zero_attn)
    if mask is not None and k.shape[2] > keys:
        mask = pad(mask, (0, k.shape[2] - keys))

    weights = _attention_weights(q, k, mask) if need_weights else None
    if weights is not None and dropout_p > 0:
        weights = dropout(weights, dropout_p)
        output = weights.to(v.dtype) @ v
    else:  # The output does not depend on `weights`, so they cost nothing unless they are used.
        output = scaled_dot_product_attention(q, k, v, None if causal else mask, dropout_p, causal)
    if weights is not None and average_attn_weights:
        weights = weights.mean(1)
    return output, weights if batched or weights is None else weights.squeeze(0)


def _static(given: Tensor, name: str, q: Tensor) -> Tensor:
    """Keys or values that come projected, as [batch, heads, length, size]."""
    batch, heads, _, size = q.shape
    if given.ndim != 3 or (given.shape[0], given.shape[2]) != (batch * heads, size):
        raise ValueError(
            f"{name} must be [{batch * heads}, keys, {size}] ([batch * heads, keys, head size]), "
            f"not {list(given.shape)}"
        )
    return given.unflatten(0, (batch, heads))


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`nn.MultiheadAttention` as a function, on [length, batch, features] or [length, features].

    `static_k` and `static_v`, [batch * heads, keys, head size], replace the projections.
    """
    _check_heads(embed_dim_to_check, num_heads)
    if (bias_k is None) != (bias_v is None):
        raise ValueError("give both bias_k and bias_v, or neither")
    if bias_k is not None and (static_k is not None or static_v is not None):
        raise ValueError("bias_k and bias_v cannot be added to static_k or static_v")
    weights: Tensor | list[Tensor]
    if use_separate_proj_weight:
        if q_proj_weight is None or k_proj_weight is None or v_proj_weight is None:
            raise ValueError("use_separate_proj_weight needs q_, k_ and v_proj_weight")
        weights = [q_proj_weight, k_proj_weight, v_proj_weight]
        widths = [embed_dim_to_check, k_proj_weight.shape[-1], v_proj_weight.shape[-1]]
    elif in_proj_weight is None:
        raise ValueError("give in_proj_weight, or three weights and use_separate_proj_weight=True")
    else:
        weights, widths = in_proj_weight, [embed_dim_to_check] * 3
    inputs = query, key, value
    _check_inputs(inputs, widths, batch_first=False)
    q, k, v = (_split_heads(x, num_heads, False) for x in _project(inputs, weights, in_proj_bias))
    output, attention = _attend(
        q,
        k if static_k is None else _static(static_k, "static_k", q),
        v if static_v is None else _static(static_v, "static_v", q),
        batched=query.ndim == 3,
        bias_k=bias_k,
        bias_v=bias_v,
        add_zero_attn=add_zero_attn,
        dropout_p=dropout_p if training else 0.0,
        key_padding_mask=key_padding_mask,
        attn_mask=attn_mask,
        is_causal=is_causal,
        need_weights=need_weights,
        average_attn_weights=average_attn_weights,
    )
    output = _join_heads(output, query.ndim == 3, batch_first=False)
    return linear(output, out_proj_weight, out_proj_bias), attention


class MultiheadAttention(Layer):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        _check_heads(embed_dim, num_heads)
        check_probability(dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim = embed_dim if kdim is None else kdim
        self.vdim = embed_dim if vdim is None else vdim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        self._qkv_same_embed_dim = stacked = self.kdim == self.vdim == embed_dim
        for name, shape, present in (
            ("in_proj_weight", (3 * embed_dim, embed_dim), stacked),
            ("q_proj_weight", (embed_dim, embed_dim), not stacked),
            ("k_proj_weight", (embed_dim, self.kdim), not stacked),
            ("v_proj_weight", (embed_dim, self.vdim), not stacked),
            ("in_proj_bias", (3 * embed_dim,), bias),
            ("bias_k", (1, 1, embed_dim), add_bias_kv),
            ("bias_v", (1, 1, embed_dim), add_bias_kv),
        ):
            parameter = Parameter._filled(0, shape, device, dtype) if present else None
            self.register_parameter(name, parameter)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for x in self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight:
            if x is not None:
                init.xavier_uniform_(x)
        for x in self.in_proj_bias, self.out_proj.bias:
            if x is not None:
                init.zeros_(x)
        for x in self.bias_k, self.bias_v:
            if x is not None:
                init.xavier_normal_(x)

    def forward(
        self,
        query: Batch,
        key: Batch,
        value: Batch,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Batch, Tensor | None]:
        """The output, in the query's shape, and the attention weights if `need_weights` is set.

        Inputs are [length, batch, features], [batch, length, features] with `batch_first`, or
        [length, features]. A mask is True where a key is to be ignored, or holds floats to add to
        the scores. `key_padding_mask` is [batch, keys], and `attn_mask` is [queries, keys] or
        [batch * heads, queries, keys]. `is_causal` promises that `attn_mask` is the causal mask.

        Each sequence of a ragged batch attends to itself, with no masks. There are then no weights.
        """
        if isinstance(query, Ragged):
            if key_padding_mask is not None or attn_mask is not None:
                raise ValueError(
                    "attention takes no mask with ragged batches; is_causal needs none"
                )
            return self._forward_ragged(query, key, value, is_causal), None
        inputs = query, key, value
        _check_inputs(inputs, (self.embed_dim, self.kdim, self.vdim), self.batch_first)
        output, attention = _attend(
            *(_split_heads(x, self.num_heads, self.batch_first) for x in self._projected(inputs)),
            batched=query.ndim == 3,
            bias_k=self.bias_k,
            bias_v=self.bias_v,
            add_zero_attn=self.add_zero_attn,
            dropout_p=self.dropout if self.training else 0.0,
            key_padding_mask=key_padding_mask,
            attn_mask=attn_mask,
            is_causal=is_causal,
            need_weights=need_weights,
            average_attn_weights=average_attn_weights,
        )
        output = _join_heads(output, query.ndim == 3, self.batch_first)
        output = linear(output, self.out_proj.weight, self.out_proj.bias)
        # PyTorch works length first, except in its fast path for self-attention at inference.
        is_fast = query is key is value and not self.training and not output.requires_grad
        if self.batch_first and query.ndim == 3 and not is_fast:
            lay_out(output, first_two_swapped)
        return output, attention

    def _projected(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = self.in_proj_weight if self._qkv_same_embed_dim else separate
        return _project(inputs, weights, self.in_proj_bias)

    def _forward_ragged(self, query: Ragged, key: Ragged, value: Ragged, causal: bool) -> Ragged:
        if self.bias_k is not None or self.add_zero_attn:
            raise ValueError("add_bias_kv and add_zero_attn do not work on ragged batches")
        rows = [query._beside(each, "attention") for each in (query, key, value)]
        _check_inputs(rows, (self.embed_dim, self.kdim, self.vdim), batch_first=True)
        q, k, v = (query._with(x.unflatten(1, (self.num_heads, -1))) for x in self._projected(rows))
        dropout_p = self.dropout if self.training else 0.0
        output = scaled_dot_product_attention(q, k, v, None, dropout_p, causal)
        return linear(output.flatten(2), self.out_proj.weight, self.out_proj.bias)
