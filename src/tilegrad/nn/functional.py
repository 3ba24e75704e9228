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
from tilegrad.nn._layers.dropout import alpha_dropout, dropout, dropout1d, dropout2d, dropout3d
from tilegrad.nn._layers.embedding import embedding, one_hot
from tilegrad.nn._layers.instance_norm import instance_norm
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
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
)
from tilegrad.nn._windows.convolution import conv1d, conv2d, conv3d
from tilegrad.nn._windows.grids import affine_grid, grid_sample
from tilegrad.nn._windows.padding import pad
from tilegrad.nn._windows.pooling import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from tilegrad.nn._windows.resizing import interpolate, upsample
from tilegrad.nn._windows.transposed import conv_transpose1d, conv_transpose2d, conv_transpose3d
from tilegrad.nn._windows.unfolding import fold, unfold
from tilegrad.nn._windows.unpooling import max_unpool1d, max_unpool2d, max_unpool3d

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "alpha_dropout",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_similarity",
    "cross_entropy",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "elu",
    "embedding",
    "fold",
    "gelu",
    "grid_sample",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "huber_loss",
    "instance_norm",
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
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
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
    "upsample",
]

if not TYPE_CHECKING:
    __getattr__ = _explaining(__name__)
