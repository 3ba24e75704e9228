"""Train neural networks on any CPU, OpenCL GPU or CUDA GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from tilegrad import blas, nn, optim
from tilegrad._backends.interface import DeviceError
from tilegrad._graph.dtypes import DType as dtype
from tilegrad._tensor.devices import device, devices, set_num_threads, synchronize
from tilegrad._tensor.einsum import einsum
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
from tilegrad._tensor.grad_mode import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)
from tilegrad._tensor.ragged import ragged
from tilegrad._tensor.ragged import stepwise as _stepwise
from tilegrad._tensor.seeds import Generator, manual_seed
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.compiled import compile

if TYPE_CHECKING:
    from tilegrad import cuda, data, models, utils
    from tilegrad._training.fit import fit

Size = tuple  # type: ignore[type-arg]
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
argsort = Tensor.argsort
bmm = Tensor.bmm
ceil = Tensor.ceil
chunk = Tensor.chunk
clamp = Tensor.clamp
clip = Tensor.clip
clone = Tensor.clone
cos = Tensor.cos
cumsum = Tensor.cumsum
div = Tensor.div
eq = Tensor.eq
erf = Tensor.erf
exp = Tensor.exp
expm1 = Tensor.expm1
flatten = Tensor.flatten
flip = Tensor.flip
floor = Tensor.floor
gather = Tensor.gather
ge = Tensor.ge
gt = Tensor.gt
index_select = Tensor.index_select
isfinite = Tensor.isfinite
isinf = Tensor.isinf
isnan = Tensor.isnan
le = Tensor.le
log = Tensor.log
log10 = Tensor.log10
log1p = Tensor.log1p
log2 = Tensor.log2
log_softmax = Tensor.log_softmax
logical_and = Tensor.logical_and
logical_not = Tensor.logical_not
logical_or = Tensor.logical_or
logsumexp = Tensor.logsumexp
lt = Tensor.lt
matmul = Tensor.matmul
max = Tensor.max
maximum = Tensor.maximum
mean = Tensor.mean
min = Tensor.min
minimum = Tensor.minimum
mm = Tensor.mm
mul = Tensor.mul
multinomial = Tensor.multinomial
ne = Tensor.ne
neg = Tensor.neg
nonzero = Tensor.nonzero
norm = Tensor.norm
numel = Tensor.numel
permute = Tensor.permute
pow = Tensor.pow
prod = Tensor.prod
reciprocal = Tensor.reciprocal
relu = _stepwise(Tensor.relu)
repeat_interleave = Tensor.repeat_interleave
reshape = Tensor.reshape
roll = Tensor.roll
round = Tensor.round
rsqrt = Tensor.rsqrt
scatter = Tensor.scatter
sigmoid = _stepwise(Tensor.sigmoid)
sign = Tensor.sign
sin = Tensor.sin
softmax = Tensor.softmax
sort = Tensor.sort
split = Tensor.split
sqrt = Tensor.sqrt
square = Tensor.square
squeeze = Tensor.squeeze
std = Tensor.std
sub = Tensor.sub
sum = Tensor.sum
tanh = _stepwise(Tensor.tanh)
topk = Tensor.topk
transpose = Tensor.transpose
tril = Tensor.tril
triu = Tensor.triu
unbind = Tensor.unbind
unsqueeze = Tensor.unsqueeze
var = Tensor.var

__all__ = [
    "DeviceError",
    "Generator",
    "Size",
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
    "argsort",
    "as_tensor",
    "bfloat16",
    "blas",
    "bmm",
    "bool",
    "cat",
    "ceil",
    "chunk",
    "clamp",
    "clip",
    "clone",
    "compile",
    "cos",
    "cuda",
    "cumsum",
    "data",
    "device",
    "devices",
    "div",
    "dtype",
    "einsum",
    "empty",
    "empty_like",
    "enable_grad",
    "eq",
    "equal",
    "erf",
    "exp",
    "expm1",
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
    "ge",
    "gt",
    "index_select",
    "inference_mode",
    "int",
    "int32",
    "int64",
    "is_grad_enabled",
    "is_tensor",
    "isfinite",
    "isinf",
    "isnan",
    "le",
    "linspace",
    "load",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logsumexp",
    "long",
    "lt",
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
    "multinomial",
    "ne",
    "neg",
    "nn",
    "no_grad",
    "nonzero",
    "norm",
    "numel",
    "ones",
    "ones_like",
    "optim",
    "permute",
    "pow",
    "prod",
    "ragged",
    "rand",
    "rand_like",
    "randint",
    "randn",
    "randn_like",
    "randperm",
    "reciprocal",
    "relu",
    "repeat_interleave",
    "reshape",
    "roll",
    "round",
    "rsqrt",
    "save",
    "scatter",
    "set_grad_enabled",
    "set_num_threads",
    "sigmoid",
    "sign",
    "sin",
    "softmax",
    "sort",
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
    "topk",
    "transpose",
    "tril",
    "triu",
    "uint8",
    "unbind",
    "unsqueeze",
    "utils",
    "var",
    "where",
    "zeros",
    "zeros_like",
]


def __getattr__(name: str) -> Any:
    if name in ("cuda", "darknet", "data", "distributed", "models", "onnx", "utils"):
        return importlib.import_module(f"tilegrad.{name}")
    if name == "fit":
        return importlib.import_module("tilegrad._training.fit").fit
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("tilegrad")
    if name in ("amp", "autocast"):
        raise AttributeError('for mixed precision, use tg.compile(precision="bfloat16")')
    if name in ("float64", "double", "float16", "half"):
        raise AttributeError(f"tensors cannot hold {name}; use tg.float32 or tg.bfloat16")
    raise AttributeError(f"module 'tilegrad' has no attribute {name!r}")
