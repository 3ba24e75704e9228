"""One layer of a transformer's encoder, and one of its decoder.

The private methods have PyTorch's names and arguments, because subclasses often override them.
"""

from collections.abc import Callable

from tilegrad._graph.dtypes import DType
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._layers.activations import gelu, relu
from tilegrad.nn._layers.dropout import Dropout
from tilegrad.nn._layers.linear import Linear
from tilegrad.nn._layers.normalization import LayerNorm
from tilegrad.nn._module import Module
from tilegrad.nn._transformers.masks import additive
from tilegrad.nn._transformers.multihead import MultiheadAttention

Activation = Callable[[Tensor], Tensor]
_ACTIVATIONS: dict[str, Activation] = {"relu": relu, "gelu": gelu}


class _Block(Module):
    """Attention and then a feed-forward network, each with a norm, dropout and a residual."""

    _attention_names: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Activation = relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be 'relu', 'gelu' or a function, not {activation!r}")
        for name in self._attention_names:
            attention = MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, device=device, dtype=dtype
            )
            self.add_module(name, attention)
        self.linear1 = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device, dtype)
        self.norm_first = norm_first
        branches = range(1, len(self._attention_names) + 2)
        for number in branches:
            norm = LayerNorm(d_model, layer_norm_eps, bias=bias, device=device, dtype=dtype)
            self.add_module(f"norm{number}", norm)
        for number in branches:
            self.add_module(f"dropout{number}", Dropout(dropout))
        self.activation = activation if callable(activation) else _ACTIVATIONS[activation]

    def _residual(
        self, x: Tensor, norm: Activation, branch: Callable[..., Tensor], *arguments: object
    ) -> Tensor:
        if self.norm_first:
            return x + branch(norm(x), *arguments)
        return norm(x + branch(x, *arguments))

    def _sa_block(
        self,
        x: Tensor,
        attn_mask: Tensor | None,
        key_padding_mask: Tensor | None,
        is_causal: bool = False,
    ) -> Tensor:
        attended = self.self_attn(
            x,
            x,
            x,
            attn_mask=attn_mask,
            key_padding_mask=key_padding_mask,
            need_weights=False,
            is_causal=is_causal,
        )
        output: Tensor = self.dropout1(attended[0])
        return output

    def _feed_forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.linear2(self.dropout(self.activation(self.linear1(x))))
        return output


class TransformerEncoderLayer(_Block):
    """Self-attention and a feed-forward network. Shapes and masks are `MultiheadAttention`'s."""

    _attention_names = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        mask = additive(src_mask, "src_mask")
        padding = additive(src_key_padding_mask, "src_key_padding_mask")
        x = self._residual(src, self.norm1, self._sa_block, mask, padding, is_causal)
        return self._residual(x, self.norm2, self._ff_block)

    def _ff_block(self, x: Tensor) -> Tensor:
        output: Tensor = self.dropout2(self._feed_forward(x))
        return output


class TransformerDecoderLayer(_Block):
    """Self-attention, attention to the encoder's output `memory`, and a feed-forward network."""

    _attention_names = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        tgt_masks = tgt_mask, tgt_key_padding_mask, tgt_is_causal
        memory_masks = memory_mask, memory_key_padding_mask, memory_is_causal
        x = self._residual(tgt, self.norm1, self._sa_block, *tgt_masks)
        x = self._residual(x, self.norm2, self._mha_block, memory, *memory_masks)
        return self._residual(x, self.norm3, self._ff_block)

    def _mha_block(
        self,
        x: Tensor,
        mem: Tensor,
        attn_mask: Tensor | None,
        key_padding_mask: Tensor | None,
        is_causal: bool = False,
    ) -> Tensor:
        attended = self.multihead_attn(
            x,
            mem,
            mem,
            attn_mask=attn_mask,
            key_padding_mask=key_padding_mask,
            need_weights=False,
            is_causal=is_causal,
        )
        output: Tensor = self.dropout2(attended[0])
        return output

    def _ff_block(self, x: Tensor) -> Tensor:
        output: Tensor = self.dropout3(self._feed_forward(x))
        return output
