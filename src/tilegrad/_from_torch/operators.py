"""The table of ATen's operations. A name stands for all its overloads, unless it names one.

A function takes its operation's arguments in the schema's order, without the trailing defaults and
the hints about memory. One with a `device` gets the model's.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilegrad._from_torch.layers import LAYERS
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import broadcast_shapes
from tilegrad._tensor import factories, functions
from tilegrad._tensor.tensor import Tensor

_METHODS = """
    abs acos add addcdiv addcmul asin atan atan2 atanh ceil clamp clamp_max clamp_min clip cos cosh
    erf erfinv exp expm1 floor lerp log log10 log1p log2 maximum minimum mul neg reciprocal relu
    round rsqrt sigmoid sign sin sinh sqrt square sub tan tanh
    eq ge gt le lt ne isfinite isinf isnan logical_and logical_not logical_or masked_fill
    all any argmax argmin cumprod cumsum diff log_softmax logsumexp prod softmax topk
    bmm matmul mm outer index_add scatter_add
    chunk clone contiguous detach expand expand_as flatten flip gather index_select narrow permute
    repeat reshape reshape_as split t transpose tril triu type_as unbind unflatten unsqueeze view
    view_as movedim select squeeze swapaxes
    bernoulli_ copy_ fill_ normal_ uniform_ zero_
"""
"""Methods that take ATen's arguments as they are."""
_METADATA_ONLY = "detach", "squeeze", "t", "transpose", "unsqueeze"
"""Their in-place forms change no element. Later calls use the result, so it need not be written."""


def _div(x: Tensor, other: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode != "trunc":
        return x.div(other, rounding_mode=rounding_mode)
    size = abs(x) // abs(other)
    return functions.where((x < 0) != (other < 0), -size, size)


def _slice(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]


def _subscript(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else each for each in indices)


def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    if accumulate:
        raise NotImplementedError("tilegrad has no index_put that accumulates")
    x[_subscript(indices)] = values
    return x


def _broadcast(tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = broadcast_shapes(*(each.shape for each in tensors))
    return [each.expand(shape) for each in tensors]


def _dims(dim: Any) -> Any:
    """In ATen, an empty list of dimensions means all of them."""
    return None if dim == [] else dim


def _reduction(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dim=None, keepdim=False, **kwargs: method(x, _dims(dim), keepdim, **kwargs)


def _variance_overloads(
    name: str, method: Callable[..., Tensor]
) -> dict[str, Callable[..., Tensor]]:
    return {
        f"{name}.default": lambda x, unbiased=True: method(x, unbiased=unbiased),
        f"{name}.dim": lambda x, dim, unbiased=True, keepdim=False: method(
            x, _dims(dim), unbiased, keepdim
        ),
        f"{name}.correction": lambda x, dim=None, correction=None, keepdim=False: method(
            x, _dims(dim), keepdim=keepdim, correction=1 if correction is None else correction
        ),
    }


def _converted(x: Tensor, dtype: DType | None = None, copy: bool = False) -> Tensor:
    return x.to(dtype or x.dtype, copy=copy)


def _full(size: Any, value: float, *, device: str, dtype: DType | None = None) -> Tensor:
    return factories.full(size, value, dtype=dtype, device=device)


def _fill_variants(name: str, value: float) -> dict[str, Callable[..., Tensor]]:
    return {
        name: lambda size, *, device, dtype=None: _full(size, value, device=device, dtype=dtype),
        f"{name}_like": lambda x, dtype=None: x.new_full(x.shape, value, dtype=dtype),
        f"new_{name}": lambda x, size, dtype=None: x.new_full(size, value, dtype=dtype),
    }


def _factory(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, device, dtype=None: function(*args, dtype=dtype, device=device)


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def changed(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = function(x, *args, **kwargs)
        if result is x:
            return x
        return x.copy_(result) if result._views else x._take(result)

    return changed


_TABLE: dict[str, Callable[..., Any]] = {
    **LAYERS,
    **{name: getattr(Tensor, name) for name in _METHODS.split()},
    # Arithmetic
    "div": _div,
    "pow": operator.pow,
    "rsub": lambda x, other, alpha=1: other - x * alpha,
    "true_divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "where.self": functions.where,
    "where.Scalar": functions.where,
    "where.ScalarSelf": functions.where,
    "where.ScalarOther": functions.where,
    "bitwise_not": operator.invert,
    **dict.fromkeys(["__and__", "bitwise_and"], operator.and_),
    **dict.fromkeys(["__or__", "bitwise_or"], operator.or_),
    **dict.fromkeys(["__xor__", "bitwise_xor"], operator.xor),
    "einsum": lambda equation, operands, path=None: functions.einsum(equation, *operands),
    # Reductions
    **{name: _reduction(getattr(Tensor, name)) for name in ("sum", "mean", "amax", "amin")},
    **_variance_overloads("var", Tensor.var),
    **_variance_overloads("std", Tensor.std),
    "max": Tensor.max,
    "min": Tensor.min,
    "max.other": Tensor.maximum,
    "min.other": Tensor.minimum,
    "sort.default": Tensor.sort,
    "argsort.default": Tensor.argsort,
    "linalg_vector_norm": lambda x, p=2, dim=None, keepdim=False: x.norm(p, _dims(dim), keepdim),
    # Views and movement
    "alias": lambda x: x.view(x.shape),
    "_unsafe_view": Tensor.view,
    "broadcast_to": Tensor.expand,
    "broadcast_tensors": _broadcast,
    "numpy_T": lambda x: x.permute(*reversed(range(x.ndim))),
    "mT": lambda x: x.mT,
    "slice": _slice,
    "split_with_sizes": Tensor.split,
    "index": lambda x, indices: x[_subscript(indices)],
    "index_put_": _index_put,
    "index_put": lambda x, *args: _index_put(x.clone(), *args),
    "scatter.src": Tensor.scatter,
    "scatter.value": Tensor.scatter,
    "roll": lambda x, shifts, dims=(): x.roll(shifts, dims) if dims else x.roll(shifts),
    "repeat_interleave.self_int": Tensor.repeat_interleave,
    **dict.fromkeys(["cat", "concat", "concatenate"], functions.cat),
    "stack": functions.stack,
    "meshgrid": lambda tensors, indexing="ij": functions.meshgrid(*tensors, indexing=indexing),
    "lift_fresh_copy": Tensor.clone,
    "to.dtype": lambda x, dtype, non_blocking=False, copy=False: _converted(x, dtype, copy),
    "to.dtype_layout": lambda x, dtype=None, copy=False: _converted(x, dtype, copy),
    "to.device": lambda x, _, dtype, non_blocking=False, copy=False: _converted(x, dtype, copy),
    "_to_copy": lambda x, dtype=None: _converted(x, dtype, copy=True),
    # New tensors
    **_fill_variants("zeros", 0.0),
    **_fill_variants("empty", 0.0),
    **_fill_variants("ones", 1.0),
    "full": _full,
    "full_like": lambda x, value, dtype=None: x.new_full(x.shape, value, dtype=dtype),
    "new_full": Tensor.new_full,
    "scalar_tensor": lambda x, *, device, dtype=DType.float32: _full(
        (), x, device=device, dtype=dtype
    ),
    **{
        name: _factory(getattr(factories, name))
        for name in ("arange", "eye", "linspace", "rand", "randn", "randint")
    },
    "rand_like": lambda x, dtype=None: factories.rand_like(x, dtype=dtype),
    "randn_like": lambda x, dtype=None: factories.randn_like(x, dtype=dtype),
    "bernoulli": Tensor.bernoulli,
}


def function_for(name: str, overload: str) -> Callable[..., Any] | None:
    """The function for an ATen operation, or None. In-place forms derive from the plain ones."""
    if overload == "out" or overload.endswith("_out"):
        return None
    if (found := _TABLE.get(f"{name}.{overload}") or _TABLE.get(name)) is not None:
        return found
    if name in ("__iand__", "__ior__", "__ixor__"):
        return _in_place(_TABLE[name.replace("__i", "__")])
    if name.endswith("_") and (plain := function_for(name[:-1], overload)) is not None:
        return plain if name[:-1] in _METADATA_ONLY else _in_place(plain)
    return None
