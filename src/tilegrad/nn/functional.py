"""The layers and losses as functions. The module is usually imported as F."""

from typing import TYPE_CHECKING

from tilegrad._missing import explaining as _explaining
from tilegrad.nn._layers.activations import (
    celu,
    elu,
    gelu,
    glu,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    relu_,
    selu,
    sigmoid,
    silu,
    softplus,
    softshrink,
    softsign,
    tanh,
    tanhshrink,
    threshold,
)
from tilegrad.nn._layers.attention import scaled_dot_product_attention
from tilegrad.nn._layers.batch_norm import batch_norm
from tilegrad.nn._layers.distances import cosine_similarity, pairwise_distance
from tilegrad.nn._layers.dropout import alpha_dropout, dropout, dropout1d, dropout2d, dropout3d
from tilegrad.nn._layers.embedding import embedding, one_hot
from tilegrad.nn._layers.embedding_bag import embedding_bag
from tilegrad.nn._layers.instance_norm import instance_norm
from tilegrad.nn._layers.linear import bilinear, linear
from tilegrad.nn._layers.normalization import group_norm, layer_norm, normalize, rms_norm
from tilegrad.nn._layers.over_time import max_over_time, mean_over_time
from tilegrad.nn._layers.shaping import channel_shuffle, pixel_shuffle, pixel_unshuffle
from tilegrad.nn._layers.softmax import gumbel_softmax, log_softmax, softmax, softmin
from tilegrad.nn._losses.classification import cross_entropy, nll_loss
from tilegrad.nn._losses.ctc import ctc_loss
from tilegrad.nn._losses.elementwise import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from tilegrad.nn._losses.likelihoods import gaussian_nll_loss, poisson_nll_loss
from tilegrad.nn._losses.margins import (
    cosine_embedding_loss,
    hinge_embedding_loss,
    margin_ranking_loss,
    multi_margin_loss,
    multilabel_soft_margin_loss,
    soft_margin_loss,
    triplet_margin_loss,
    triplet_margin_with_distance_loss,
)
from tilegrad.nn._transformers.multihead import multi_head_attention_forward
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
from tilegrad.nn._windows.power_pooling import local_response_norm, lp_pool1d, lp_pool2d, lp_pool3d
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
    "bilinear",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "celu",
    "channel_shuffle",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_embedding_loss",
    "cosine_similarity",
    "cross_entropy",
    "ctc_loss",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "elu",
    "embedding",
    "embedding_bag",
    "fold",
    "gaussian_nll_loss",
    "gelu",
    "glu",
    "grid_sample",
    "group_norm",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hinge_embedding_loss",
    "huber_loss",
    "instance_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "local_response_norm",
    "log_softmax",
    "logsigmoid",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "margin_ranking_loss",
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
    "multi_margin_loss",
    "multilabel_soft_margin_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "pairwise_distance",
    "pixel_shuffle",
    "pixel_unshuffle",
    "poisson_nll_loss",
    "prelu",
    "relu",
    "relu6",
    "relu_",
    "rms_norm",
    "scaled_dot_product_attention",
    "selu",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "soft_margin_loss",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
    "tanhshrink",
    "threshold",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
    "unfold",
    "upsample",
]

if not TYPE_CHECKING:
    __getattr__ = _explaining(__name__)
