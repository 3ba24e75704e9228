"""Train neural networks on any CPU, OpenCL GPU or CUDA GPU."""

import importlib
from math import inf, nan, pi
from typing import TYPE_CHECKING, Any

from tilegrad._backends.interface import DeviceError
from tilegrad._graph.dtypes import DType as dtype
from tilegrad._missing import missing as _missing_name
from tilegrad._runtime.operations import Size
from tilegrad._tensor.devices import device, devices, set_num_threads, synchronize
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
    normal,
    ones,
    ones_like,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    randperm,
    tensor,
    zeros,
    zeros_like,
)
from tilegrad._tensor.files import load, save
from tilegrad._tensor.functions import (
    allclose,
    cat,
    cdist,
    einsum,
    equal,
    is_tensor,
    meshgrid,
    stack,
    where,
)
from tilegrad._tensor.functions import as_function as _function
from tilegrad._tensor.functions import for_each as _for_each
from tilegrad._tensor.hints import (
    memory_format,
    set_float32_matmul_precision,
    use_deterministic_algorithms,
)
from tilegrad._tensor.limits import finfo, iinfo
from tilegrad._tensor.modes import (
    autocast,
    enable_grad,
    inference_mode,
    is_autocast_enabled,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)
from tilegrad._tensor.ragged import ragged
from tilegrad._tensor.random_state import get_rng_state, set_rng_state
from tilegrad._tensor.seeds import Generator, manual_seed
from tilegrad._tensor.tensor import Tensor
from tilegrad._tensor.typed import (
    BoolTensor,
    ByteTensor,
    DoubleTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
)
from tilegrad._trace.compiled import compile

if TYPE_CHECKING:
    from tilegrad import (
        accelerator,
        amp,
        autograd,
        backends,
        blas,
        cuda,
        data,
        distributions,
        func,
        models,
        native,
        nn,
        optim,
        utils,
    )
    from tilegrad._from_torch import from_torch
    from tilegrad._training.fit import fit

bool = dtype.bool
uint8 = dtype.uint8
int32 = int = dtype.int32
int64 = long = dtype.int64
bfloat16 = dtype.bfloat16
float16 = half = dtype.float16
float32 = float = dtype.float32
float64 = double = dtype.float64

channels_last = memory_format.channels_last
contiguous_format = memory_format.contiguous_format
preserve_format = memory_format.preserve_format

# The methods that PyTorch also offers as functions.
abs = _function(Tensor.abs)
acos = _function(Tensor.acos)
add = _function(Tensor.add, numbers=True)
addcdiv = _function(Tensor.addcdiv)
addcmul = _function(Tensor.addcmul)
all = _function(Tensor.all)
amax = _function(Tensor.amax)
amin = _function(Tensor.amin)
any = _function(Tensor.any)
argmax = _function(Tensor.argmax)
argmin = _function(Tensor.argmin)
argsort = _function(Tensor.argsort)
asin = _function(Tensor.asin)
atan = _function(Tensor.atan)
atan2 = _function(Tensor.atan2)
atanh = _function(Tensor.atanh)
bernoulli = _function(Tensor.bernoulli)
bmm = _function(Tensor.bmm)
ceil = _function(Tensor.ceil)
chunk = _function(Tensor.chunk)
clamp = _function(Tensor.clamp)
clip = _function(Tensor.clip)
clone = _function(Tensor.clone)
cos = _function(Tensor.cos)
cosh = _function(Tensor.cosh)
cumprod = _function(Tensor.cumprod)
cumsum = _function(Tensor.cumsum)
diag = _function(Tensor.diag)
diagonal = _function(Tensor.diagonal)
diff = _function(Tensor.diff)
div = _function(Tensor.div, numbers=True)
dot = _function(Tensor.dot)
eq = _function(Tensor.eq)
erf = _function(Tensor.erf)
erfinv = _function(Tensor.erfinv)
exp = _function(Tensor.exp)
expm1 = _function(Tensor.expm1)
flatten = _function(Tensor.flatten)
flip = _function(Tensor.flip)
floor = _function(Tensor.floor)
gather = _function(Tensor.gather)
ge = _function(Tensor.ge)
gt = _function(Tensor.gt)
index_add = _function(Tensor.index_add)
index_copy = _function(Tensor.index_copy)
index_fill = _function(Tensor.index_fill)
index_select = _function(Tensor.index_select)
isfinite = _function(Tensor.isfinite)
isinf = _function(Tensor.isinf)
isnan = _function(Tensor.isnan)
le = _function(Tensor.le)
lerp = _function(Tensor.lerp)
log = _function(Tensor.log)
log10 = _function(Tensor.log10)
log1p = _function(Tensor.log1p)
log2 = _function(Tensor.log2)
log_softmax = _function(Tensor.log_softmax)
logical_and = _function(Tensor.logical_and)
logical_not = _function(Tensor.logical_not)
logical_or = _function(Tensor.logical_or)
logsumexp = _function(Tensor.logsumexp)
lt = _function(Tensor.lt)
matmul = _function(Tensor.matmul)
max = _function(Tensor.max)
maximum = _function(Tensor.maximum)
mean = _function(Tensor.mean)
min = _function(Tensor.min)
minimum = _function(Tensor.minimum)
mm = _function(Tensor.mm)
moveaxis = _function(Tensor.moveaxis)
movedim = _function(Tensor.movedim)
mul = _function(Tensor.mul, numbers=True)
multinomial = _function(Tensor.multinomial)
mv = _function(Tensor.mv)
ne = _function(Tensor.ne)
neg = _function(Tensor.neg)
nonzero = _function(Tensor.nonzero)
norm = _function(Tensor.norm)
numel = _function(Tensor.numel)
outer = _function(Tensor.outer)
permute = _function(Tensor.permute)
pow = _function(Tensor.pow, numbers=True)
prod = _function(Tensor.prod)
ravel = _function(Tensor.ravel)
reciprocal = _function(Tensor.reciprocal)
relu = _function(Tensor.relu)
repeat_interleave = _function(Tensor.repeat_interleave)
reshape = _function(Tensor.reshape)
roll = _function(Tensor.roll)
round = _function(Tensor.round)
rsqrt = _function(Tensor.rsqrt)
scatter = _function(Tensor.scatter)
scatter_add = _function(Tensor.scatter_add)
select = _function(Tensor.select)
sigmoid = _function(Tensor.sigmoid)
sign = _function(Tensor.sign)
sin = _function(Tensor.sin)
sinh = _function(Tensor.sinh)
softmax = _function(Tensor.softmax)
sort = _function(Tensor.sort)
split = _function(Tensor.split)
sqrt = _function(Tensor.sqrt)
square = _function(Tensor.square)
squeeze = _function(Tensor.squeeze)
std = _function(Tensor.std)
sub = _function(Tensor.sub, numbers=True)
sum = _function(Tensor.sum)
swapaxes = _function(Tensor.swapaxes)
swapdims = _function(Tensor.swapdims)
tan = _function(Tensor.tan)
tanh = _function(Tensor.tanh)
topk = _function(Tensor.topk)
transpose = _function(Tensor.transpose)
tril = _function(Tensor.tril)
triu = _function(Tensor.triu)
unbind = _function(Tensor.unbind)
unsqueeze = _function(Tensor.unsqueeze)
var = _function(Tensor.var)

__all__ = [
    "BoolTensor",
    "ByteTensor",
    "DeviceError",
    "DoubleTensor",
    "FloatTensor",
    "Generator",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "Size",
    "Tensor",
    "abs",
    "accelerator",
    "acos",
    "add",
    "addcdiv",
    "addcmul",
    "all",
    "allclose",
    "amax",
    "amin",
    "amp",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "as_tensor",
    "asin",
    "atan",
    "atan2",
    "atanh",
    "autocast",
    "autograd",
    "backends",
    "bernoulli",
    "bfloat16",
    "blas",
    "bmm",
    "bool",
    "cat",
    "cdist",
    "ceil",
    "channels_last",
    "chunk",
    "clamp",
    "clip",
    "clone",
    "compile",
    "contiguous_format",
    "cos",
    "cosh",
    "cuda",
    "cumprod",
    "cumsum",
    "data",
    "device",
    "devices",
    "diag",
    "diagonal",
    "diff",
    "distributions",
    "div",
    "dot",
    "double",
    "dtype",
    "einsum",
    "empty",
    "empty_like",
    "enable_grad",
    "eq",
    "equal",
    "erf",
    "erfinv",
    "exp",
    "expm1",
    "eye",
    "finfo",
    "fit",
    "flatten",
    "flip",
    "float",
    "float16",
    "float32",
    "float64",
    "floor",
    "from_dlpack",
    "from_numpy",
    "from_torch",
    "full",
    "full_like",
    "func",
    "gather",
    "ge",
    "get_rng_state",
    "gt",
    "half",
    "iinfo",
    "index_add",
    "index_copy",
    "index_fill",
    "index_select",
    "inf",
    "inference_mode",
    "int",
    "int32",
    "int64",
    "is_autocast_enabled",
    "is_grad_enabled",
    "is_tensor",
    "isfinite",
    "isinf",
    "isnan",
    "le",
    "lerp",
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
    "memory_format",
    "meshgrid",
    "min",
    "minimum",
    "mm",
    "models",
    "moveaxis",
    "movedim",
    "mul",
    "multinomial",
    "mv",
    "nan",
    "native",
    "ne",
    "neg",
    "nn",
    "no_grad",
    "nonzero",
    "norm",
    "normal",
    "numel",
    "ones",
    "ones_like",
    "optim",
    "outer",
    "permute",
    "pi",
    "pow",
    "preserve_format",
    "prod",
    "ragged",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
    "ravel",
    "reciprocal",
    "relu",
    "repeat_interleave",
    "reshape",
    "roll",
    "round",
    "rsqrt",
    "save",
    "scatter",
    "scatter_add",
    "select",
    "set_float32_matmul_precision",
    "set_grad_enabled",
    "set_num_threads",
    "set_rng_state",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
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
    "swapaxes",
    "swapdims",
    "synchronize",
    "tan",
    "tanh",
    "tensor",
    "topk",
    "transpose",
    "tril",
    "triu",
    "uint8",
    "unbind",
    "unsqueeze",
    "use_deterministic_algorithms",
    "utils",
    "var",
    "where",
    "zeros",
    "zeros_like",
]


_LOADED_ON_USE = (
    "accelerator amp autograd backends blas cuda darknet data distributed distributions "
    "func models native nn onnx optim utils"
)


def __getattr__(name: str) -> Any:
    if name in _LOADED_ON_USE.split():
        return importlib.import_module(f"tilegrad.{name}")
    if name == "from_torch":
        return importlib.import_module("tilegrad._from_torch").from_torch
    if name.startswith("_foreach_") and hasattr(Tensor, method := name.removeprefix("_foreach_")):
        return _for_each(method)
    if name == "fit":
        return importlib.import_module("tilegrad._training.fit").fit
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("tilegrad")
    raise _missing_name("tilegrad", name)
