"""Train neural networks on any CPU, OpenCL GPU or CUDA GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from tilegrad import blas, nn, optim
from tilegrad._backends.interface import DeviceError
from tilegrad._graph.dtypes import DType as dtype
from tilegrad._tensor.devices import devices, manual_seed, set_num_threads, synchronize
from tilegrad._tensor.factories import (
    arange,
    as_tensor,
    empty,
    empty_like,
    eye,
    from_dlpack,
    from_numpy,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randn,
    randn_like,
    randperm,
    tensor,
    zeros,
    zeros_like,
)
from tilegrad._tensor.files import load, save
from tilegrad._tensor.functions import allclose, cat, equal, is_tensor, stack, where
from tilegrad._tensor.grad_mode import enable_grad, no_grad
from tilegrad._tensor.ragged import ragged
from tilegrad._tensor.ragged import stepwise as _stepwise
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.compiled import compile

if TYPE_CHECKING:
    from tilegrad import data, models
    from tilegrad.training import fit

bool = dtype.bool
uint8 = dtype.uint8
int32 = int = dtype.int32
int64 = long = dtype.int64
bfloat16 = dtype.bfloat16
float32 = float = dtype.float32

# The methods that PyTorch also offers as functions.
abs = Tensor.abs
add = Tensor.add
all = Tensor.all
amax = Tensor.amax
amin = Tensor.amin
any = Tensor.any
argmax = Tensor.argmax
argmin = Tensor.argmin
bmm = Tensor.bmm
chunk = Tensor.chunk
clamp = Tensor.clamp
cos = Tensor.cos
div = Tensor.div
eq = Tensor.eq
erf = Tensor.erf
exp = Tensor.exp
flatten = Tensor.flatten
flip = Tensor.flip
floor = Tensor.floor
gather = Tensor.gather
isfinite = Tensor.isfinite
isinf = Tensor.isinf
isnan = Tensor.isnan
log = Tensor.log
log_softmax = Tensor.log_softmax
logsumexp = Tensor.logsumexp
matmul = Tensor.matmul
max = Tensor.max
maximum = Tensor.maximum
mean = Tensor.mean
min = Tensor.min
minimum = Tensor.minimum
mm = Tensor.mm
mul = Tensor.mul
norm = Tensor.norm
permute = Tensor.permute
pow = Tensor.pow
relu = _stepwise(Tensor.relu)
reshape = Tensor.reshape
round = Tensor.round
rsqrt = Tensor.rsqrt
sigmoid = _stepwise(Tensor.sigmoid)
sign = Tensor.sign
sin = Tensor.sin
softmax = Tensor.softmax
split = Tensor.split
sqrt = Tensor.sqrt
square = Tensor.square
squeeze = Tensor.squeeze
std = Tensor.std
sub = Tensor.sub
sum = Tensor.sum
tanh = _stepwise(Tensor.tanh)
transpose = Tensor.transpose
tril = Tensor.tril
triu = Tensor.triu
unsqueeze = Tensor.unsqueeze
var = Tensor.var

__all__ = [
    "DeviceError",
    "Tensor",
    "abs",
    "add",
    "all",
    "allclose",
    "amax",
    "amin",
    "any",
    "arange",
    "argmax",
    "argmin",
    "as_tensor",
    "bfloat16",
    "blas",
    "bmm",
    "bool",
    "cat",
    "chunk",
    "clamp",
    "compile",
    "cos",
    "data",
    "devices",
    "div",
    "dtype",
    "empty",
    "empty_like",
    "enable_grad",
    "eq",
    "equal",
    "erf",
    "exp",
    "eye",
    "fit",
    "flatten",
    "flip",
    "float",
    "float32",
    "floor",
    "from_dlpack",
    "from_numpy",
    "full",
    "full_like",
    "gather",
    "int",
    "int32",
    "int64",
    "is_tensor",
    "isfinite",
    "isinf",
    "isnan",
    "linspace",
    "load",
    "log",
    "log_softmax",
    "logsumexp",
    "long",
    "manual_seed",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mm",
    "models",
    "mul",
    "nn",
    "no_grad",
    "norm",
    "ones",
    "ones_like",
    "optim",
    "permute",
    "pow",
    "ragged",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "randperm",
    "relu",
    "reshape",
    "round",
    "rsqrt",
    "save",
    "set_num_threads",
    "sigmoid",
    "sign",
    "sin",
    "softmax",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "sub",
    "sum",
    "synchronize",
    "tanh",
    "tensor",
    "transpose",
    "tril",
    "triu",
    "uint8",
    "unsqueeze",
    "var",
    "where",
    "zeros",
    "zeros_like",
]


def __getattr__(name: str) -> Any:
    if name in ("darknet", "data", "distributed", "models", "onnx"):
        return importlib.import_module(f"tilegrad.{name}")
    if name == "fit":
        return importlib.import_module("tilegrad.training").fit
    if name in ("float64", "double", "float16", "half"):
        raise AttributeError(f"tensors cannot hold {name}; use tg.float32 or tg.bfloat16")
    raise AttributeError(f"module 'tilegrad' has no attribute {name!r}")
