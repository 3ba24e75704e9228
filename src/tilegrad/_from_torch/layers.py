"""ATen's layers and losses, each as one of our whole operations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilegrad import nn
from tilegrad._graph import ops
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn import functional as F
from tilegrad.nn.utils._norms import weight_from_norm

_REDUCTIONS = "none", "mean", "sum"
_SAMPLING, _BORDERS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
_SAME_ARGUMENTS = """
    linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d alpha_dropout
    rms_norm dropout pixel_shuffle pad one_hot cosine_similarity scaled_dot_product_attention
    gelu silu mish relu6 leaky_relu prelu hardswish hardsigmoid softplus glu
"""
"""Functions that take ATen's arguments as they are."""


def _with_statistics(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """ATen has the weight and the bias before the running statistics."""
    return lambda x, weight, bias, mean, variance, training, momentum, eps, cudnn_enabled: norm(
        x, mean, variance, weight, bias, training, momentum, eps
    )


def _embedding(
    weight: Tensor, indices: Tensor, padding: int = -1, by_frequency: bool = False
) -> Tensor:
    padding_idx = padding if padding >= 0 else None
    return F.embedding(indices, weight, padding_idx, scale_grad_by_freq=by_frequency)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == alpha == 1 and b.ndim == 2 and bias.shape == b.shape[1:]:
        return F.linear(a, b.t(), bias)
    return (a @ b) * alpha + bias * beta if beta else (a @ b) * alpha


def _hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    """Unlike in a clamp, an element on a bound gets no gradient."""
    if (low, high) == (0, 6):
        return F.relu6(x)
    return x.masked_fill(x <= low, low).masked_fill(x >= high, high)


def _elu(x: Tensor, alpha: float = 1.0, scale: float = 1, input_scale: float = 1) -> Tensor:
    return F.elu(x * input_scale, alpha * input_scale) * (scale / input_scale)


def _resizing(mode: str) -> Callable[..., Tensor]:
    def nearest(x: Tensor, size: Any, factors: Any) -> Tensor:
        return F.interpolate(x, size, factors, mode)

    def smooth(x: Tensor, size: Any, align_corners: bool, factors: Any) -> Tensor:
        return F.interpolate(x, size, factors, mode, align_corners)

    return nearest if mode == "nearest" else smooth


def _recurrent(kind: Any, cell: ops.RecurrentCell) -> Callable[..., list[Tensor]]:
    def run(
        x: Tensor,
        hx: Any,
        weights: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        training: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Tensor]:
        """The layer's own code, on an object that only holds these weights and settings."""
        layer = object.__new__(kind)
        vars(layer).update(_cell=cell, num_layers=num_layers, dropout=dropout, training=training)
        vars(layer).update(input_size=weights[0].shape[1], hidden_size=weights[1].shape[1])
        vars(layer).update(bidirectional=bidirectional, batch_first=batch_first)
        names = ["weight_ih", "weight_hh", *(["bias_ih", "bias_hh"] if has_biases else [])]
        suffixes = [each for n in range(num_layers) for each in layer._suffixes(n)]
        if len(weights) != len(names) * len(suffixes):
            raise NotImplementedError("tilegrad has no LSTM with a proj_size")
        vars(layer).update(zip([a + b for b in suffixes for a in names], weights, strict=True))
        outputs, last = layer.forward(x, hx)
        return [outputs, *last] if isinstance(last, tuple) else [outputs, last]

    return run


def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    options: Any = {"reduction": _REDUCTIONS[reduction], "label_smoothing": label_smoothing}
    return F.cross_entropy(x, target, weight, ignore_index=ignore_index, **options)


def _loss(function: Callable[..., Tensor], *names: str) -> Callable[..., Tensor]:
    """`names` are those of ATen's arguments after the input and the target."""

    def loss(x: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        given = dict(zip(names, args, strict=False), **kwargs)
        return function(x, target, **given | {"reduction": _REDUCTIONS[given.get("reduction", 1)]})

    return loss


LAYERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(F, name) for name in _SAME_ARGUMENTS.split()},
    "addmm": _addmm,
    "baddbmm": _addmm,
    "embedding": _embedding,
    "batch_norm": _with_statistics(F.batch_norm),
    "instance_norm": _with_statistics(F.instance_norm),
    "layer_norm": lambda x, shape, weight=None, bias=None, eps=1e-5, cudnn_enabled=True: (
        F.layer_norm(x, shape, weight, bias, eps)
    ),
    "group_norm": lambda x, groups, weight=None, bias=None, eps=1e-5, cudnn_enabled=True: (
        F.group_norm(x, groups, weight, bias, eps)
    ),
    "_weight_norm": lambda v, g, dim=0: weight_from_norm(g, v, dim),
    "feature_dropout": lambda x, p, train: (
        x * F.dropout(x.new_ones(*x.shape[:2], *[1] * (x.ndim - 2)), p, train)
    ),
    "elu": _elu,
    "hardtanh": _hardtanh,
    "log_sigmoid": F.logsigmoid,
    "im2col": F.unfold,
    "col2im": F.fold,
    "affine_grid_generator": F.affine_grid,
    "grid_sampler": lambda x, grid, mode, padding, align_corners: F.grid_sample(
        x, grid, _SAMPLING[mode], _BORDERS[padding], align_corners
    ),
    **{
        name: functools.partial(getattr(F, name), return_indices=True)
        for name in ("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")
    },
    **{
        f"{name}_with_indices": functools.partial(getattr(F, name), return_indices=True)
        for name in ("max_pool1d", "max_pool2d", "max_pool3d")
    },
    **{f"upsample_nearest{rank}d.vec": _resizing("nearest") for rank in (1, 2, 3)},
    "upsample_bicubic2d.vec": _resizing("bicubic"),
    "upsample_trilinear3d.vec": _resizing("trilinear"),
    "upsample_linear1d.vec": _resizing("linear"),
    "upsample_bilinear2d.vec": _resizing("bilinear"),
    "lstm.input": _recurrent(nn.LSTM, ops.LSTM_CELL),
    "gru.input": _recurrent(nn.GRU, ops.GRU_CELL),
    "rnn_tanh.input": _recurrent(nn.RNN, ops.TANH_CELL),
    "rnn_relu.input": _recurrent(nn.RNN, ops.RELU_CELL),
    "cross_entropy_loss": _cross_entropy,
    "nll_loss_nd": _loss(F.nll_loss, "weight", "reduction", "ignore_index"),
    "mse_loss": _loss(F.mse_loss, "reduction"),
    "l1_loss": _loss(F.l1_loss, "reduction"),
    "smooth_l1_loss": _loss(F.smooth_l1_loss, "reduction", "beta"),
    "huber_loss": _loss(F.huber_loss, "reduction", "delta"),
    "kl_div": _loss(F.kl_div, "reduction"),
    "binary_cross_entropy": _loss(F.binary_cross_entropy, "weight", "reduction"),
    "binary_cross_entropy_with_logits": _loss(
        F.binary_cross_entropy_with_logits, "weight", "pos_weight", "reduction"
    ),
}
