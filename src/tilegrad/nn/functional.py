"""The layers and losses as functions, by custom imported as F."""

from typing import TYPE_CHECKING

from tilegrad._missing import explaining as _explaining
from tilegrad.nn._layers.activations import (
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    log_softmax,
    logsigmoid,
    mish,
    relu,
    relu6,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from tilegrad.nn._layers.attention import scaled_dot_product_attention
from tilegrad.nn._layers.batch_norm import batch_norm
from tilegrad.nn._layers.dropout import dropout, dropout2d
from tilegrad.nn._layers.embedding import embedding, one_hot
from tilegrad.nn._layers.linear import linear
from tilegrad.nn._layers.normalisation import cosine_similarity, group_norm, layer_norm, normalize
from tilegrad.nn._layers.over_time import max_over_time, mean_over_time
from tilegrad.nn._layers.prelu import prelu
from tilegrad.nn._layers.shaping import pixel_shuffle
from tilegrad.nn._losses.classes import cross_entropy, nll_loss
from tilegrad.nn._losses.elementwise import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from tilegrad.nn._transformers.multihead import multi_head_attention_forward
from tilegrad.nn._transformers.rms_norm import rms_norm
from tilegrad.nn._windows.adaptive_pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
)
from tilegrad.nn._windows.convolution import conv1d, conv2d
from tilegrad.nn._windows.padding import pad
from tilegrad.nn._windows.pooling import avg_pool1d, avg_pool2d, max_pool1d, max_pool2d
from tilegrad.nn._windows.resizing import interpolate
from tilegrad.nn._windows.transposed import conv_transpose1d, conv_transpose2d
from tilegrad.nn._windows.unfolding import fold, unfold

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cosine_similarity",
    "cross_entropy",
    "dropout",
    "dropout2d",
    "elu",
    "embedding",
    "fold",
    "gelu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "huber_loss",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "max_over_time",
    "max_pool1d",
    "max_pool2d",
    "mean_over_time",
    "mish",
    "mse_loss",
    "multi_head_attention_forward",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "pixel_shuffle",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "tanh",
    "unfold",
]

if not TYPE_CHECKING:
    __getattr__ = _explaining(__name__)
