"""The error for a name that PyTorch has and tilegrad lacks."""

from collections.abc import Callable
from typing import NoReturn

_RANKS = "run one process for each device, with tg.distributed"
_ADVICE = {
    "tilegrad": {
        "GradScaler": "use tg.amp.GradScaler",
        "jit": "use tg.compile, or tg.onnx.export to take a model elsewhere",
        "linalg": "use tg.norm for norms, and NumPy on .numpy() for the rest",
        "fft unique bincount histc median quantile searchsorted": "use NumPy on .numpy()",
        "int8 int16 short": "use tg.int32",
        "concat concatenate hstack vstack": "use tg.cat",
        "masked_select": "use x[mask]",
        "tensordot addmm baddbmm": "use @ or tg.einsum",
        "tile": "use x.repeat",
        "nan_to_num": "use tg.where with isfinite",
        "set_default_device set_default_dtype": "give device= and dtype=, or use .to()",
        "hub": "download the weights, and read them with tg.load",
        "complex64 complex128 cfloat sparse quantization vmap fx export profiler": "",
    },
    "tilegrad.nn": {
        "DataParallel parallel SyncBatchNorm": _RANKS,
        "LazyLinear LazyConv1d LazyConv2d LazyConv3d": "give the plain layer its input's size",
        "FractionalMaxPool2d FractionalMaxPool3d RReLU AdaptiveLogSoftmaxWithLoss": "",
    },
    "tilegrad.nn.functional": {"pdist": "use tg.cdist"},
    "tilegrad.optim": {"Adamax NAdam RAdam SparseAdam Adafactor LBFGS ASGD": "use Adam or SGD"},
    "tilegrad.func": {"grad vjp jacrev": "use autograd.grad", "vmap jvp jacfwd hessian": ""},
    "tilegrad.utils": {"tensorboard": ""},
    "tilegrad.autograd": {
        "functional": "call autograd.grad for each row of a Jacobian",
        "detect_anomaly set_detect_anomaly": "check gradients with a hook and isfinite",
        "gradcheck gradgradcheck forward_ad graph profiler": "",
    },
    "tilegrad.cuda": {
        "FloatTensor LongTensor": "use tg.tensor(data, dtype=..., device='cuda')",
        "Event Stream": "to time work, call tg.synchronize() and read a clock",
    },
}
"""By module, PyTorch's better-known names, each with what to use instead if there is anything."""


def missing(module: str, name: str) -> AttributeError:
    """The error for `module`.`name`, with advice if there is any."""
    advice = [text for names, text in _ADVICE.get(module, {}).items() if name in names.split()]
    message = f"module {module!r} has no attribute {name!r}"
    if advice:
        message += ": PyTorch has it, and tilegrad does not"
        return AttributeError(f"{message}; {advice[0]}" if advice[0] else message)
    if name.startswith("_"):
        return AttributeError(message)
    return AttributeError(f"{message}; tilegrad has only a part of PyTorch's names")


def explaining(module: str) -> Callable[[str], NoReturn]:
    """A module-level `__getattr__` that raises `missing` for every name."""

    def explain(name: str) -> NoReturn:
        raise missing(module, name)

    return explain
