"""Layers, losses and the Module that holds them, with PyTorch's names."""

from typing import TYPE_CHECKING

from tilegrad._missing import explaining as _explaining
from tilegrad.nn import common_types, functional, init, modules, parameter, utils
from tilegrad.nn._containers import ModuleDict, ModuleList, Sequential
from tilegrad.nn._layers.activations import (
    CELU,
    ELU,
    GELU,
    GLU,
    SELU,
    Hardshrink,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softplus,
    Softshrink,
    Softsign,
    Tanh,
    Tanhshrink,
    Threshold,
)
from tilegrad.nn._layers.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from tilegrad.nn._layers.distances import CosineSimilarity, PairwiseDistance
from tilegrad.nn._layers.dropout import AlphaDropout, Dropout, Dropout1d, Dropout2d, Dropout3d
from tilegrad.nn._layers.embedding import Embedding
from tilegrad.nn._layers.embedding_bag import EmbeddingBag
from tilegrad.nn._layers.instance_norm import InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from tilegrad.nn._layers.linear import Bilinear, Linear
from tilegrad.nn._layers.normalization import GroupNorm, LayerNorm, RMSNorm
from tilegrad.nn._layers.recurrent import GRU, LSTM, RNN, RNNBase
from tilegrad.nn._layers.recurrent_cells import GRUCell, LSTMCell, RNNCell
from tilegrad.nn._layers.shaping import (
    ChannelShuffle,
    Flatten,
    Identity,
    PixelShuffle,
    PixelUnshuffle,
    Unflatten,
)
from tilegrad.nn._layers.softmax import LogSoftmax, Softmax, Softmax2d, Softmin
from tilegrad.nn._losses.classification import CrossEntropyLoss, NLLLoss
from tilegrad.nn._losses.ctc import CTCLoss
from tilegrad.nn._losses.elementwise import (
    BCELoss,
    BCEWithLogitsLoss,
    HuberLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    SmoothL1Loss,
)
from tilegrad.nn._losses.likelihoods import GaussianNLLLoss, PoissonNLLLoss
from tilegrad.nn._losses.margins import (
    CosineEmbeddingLoss,
    HingeEmbeddingLoss,
    MarginRankingLoss,
    MultiLabelSoftMarginLoss,
    MultiMarginLoss,
    SoftMarginLoss,
    TripletMarginLoss,
    TripletMarginWithDistanceLoss,
)
from tilegrad.nn._module import Module
from tilegrad.nn._parameter import Buffer, Parameter
from tilegrad.nn._parameter_containers import ParameterDict, ParameterList
from tilegrad.nn._transformers.blocks import TransformerDecoderLayer, TransformerEncoderLayer
from tilegrad.nn._transformers.multihead import MultiheadAttention
from tilegrad.nn._transformers.stacks import Transformer, TransformerDecoder, TransformerEncoder
from tilegrad.nn._windows.adaptive_pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
)
from tilegrad.nn._windows.convolution import Conv1d, Conv2d, Conv3d
from tilegrad.nn._windows.padding import (
    CircularPad1d,
    CircularPad2d,
    CircularPad3d,
    ConstantPad1d,
    ConstantPad2d,
    ConstantPad3d,
    ReflectionPad1d,
    ReflectionPad2d,
    ReflectionPad3d,
    ReplicationPad1d,
    ReplicationPad2d,
    ReplicationPad3d,
    ZeroPad1d,
    ZeroPad2d,
    ZeroPad3d,
)
from tilegrad.nn._windows.pooling import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from tilegrad.nn._windows.power_pooling import LocalResponseNorm, LPPool1d, LPPool2d, LPPool3d
from tilegrad.nn._windows.resizing import Upsample, UpsamplingBilinear2d, UpsamplingNearest2d
from tilegrad.nn._windows.transposed import ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from tilegrad.nn._windows.unfolding import Fold, Unfold
from tilegrad.nn._windows.unpooling import MaxUnpool1d, MaxUnpool2d, MaxUnpool3d

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "GRU",
    "LSTM",
    "RNN",
    "SELU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AlphaDropout",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Bilinear",
    "Buffer",
    "CTCLoss",
    "ChannelShuffle",
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CosineEmbeddingLoss",
    "CosineSimilarity",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "Embedding",
    "EmbeddingBag",
    "Flatten",
    "Fold",
    "GRUCell",
    "GaussianNLLLoss",
    "GroupNorm",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "HingeEmbeddingLoss",
    "HuberLoss",
    "Identity",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "KLDivLoss",
    "L1Loss",
    "LPPool1d",
    "LPPool2d",
    "LPPool3d",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LocalResponseNorm",
    "LogSigmoid",
    "LogSoftmax",
    "MSELoss",
    "MarginRankingLoss",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "MaxUnpool1d",
    "MaxUnpool2d",
    "MaxUnpool3d",
    "Mish",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiLabelSoftMarginLoss",
    "MultiMarginLoss",
    "MultiheadAttention",
    "NLLLoss",
    "PReLU",
    "PairwiseDistance",
    "Parameter",
    "ParameterDict",
    "ParameterList",
    "PixelShuffle",
    "PixelUnshuffle",
    "PoissonNLLLoss",
    "RMSNorm",
    "RNNBase",
    "RNNCell",
    "ReLU",
    "ReLU6",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SmoothL1Loss",
    "SoftMarginLoss",
    "Softmax",
    "Softmax2d",
    "Softmin",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "Threshold",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "TripletMarginLoss",
    "TripletMarginWithDistanceLoss",
    "Unflatten",
    "Unfold",
    "Upsample",
    "UpsamplingBilinear2d",
    "UpsamplingNearest2d",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
    "common_types",
    "functional",
    "init",
    "modules",
    "parameter",
    "utils",
]

if not TYPE_CHECKING:
    __getattr__ = _explaining(__name__)
