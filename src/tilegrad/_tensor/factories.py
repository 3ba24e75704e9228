"""Functions that make tensors: from data, constant, counting or random."""

import math
import operator
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, cast, constant, number
from tilegrad._graph.ops import Shape, apply
from tilegrad._runtime import effects
from tilegrad._runtime.storage import Storage, leaf
from tilegrad._runtime.trace import active_trace, refuse_while_tracing
from tilegrad._tensor import dlpack
from tilegrad._tensor.core import Sizes, checked_dtype, integers
from tilegrad._tensor.devices import home
from tilegrad._tensor.seeds import Generator, HostRandom
from tilegrad._tensor.tensor import Tensor

RANDOM_BITS = 24
"""A uniform draw is a whole number of so many bits, scaled to below one."""


class Options(TypedDict, total=False):
    dtype: DType | None
    device: str | None
    requires_grad: bool


def _dtype(options: Options, default: DType) -> DType:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected argument {min(unknown)!r}; use dtype, device, requires_grad")
    dtype = options.get("dtype")
    return default if dtype is None else checked_dtype(dtype)


def _made(node: Node, options: Options) -> Tensor:
    made = Tensor._result(node, home(options.get("device")))
    return made.requires_grad_(options.get("requires_grad", False))


def _shape(size: Sequence[Sizes]) -> Shape:
    shape = integers(size)
    if min(shape, default=0) < 0:
        raise ValueError(f"a tensor's sizes cannot be negative: {list(shape)}")
    return shape


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic | Tensor) else value


def _unwrapped(data: Any) -> Any:
    """In a list, tensors of one element count as numbers, whatever their shape."""
    if isinstance(data, Tensor) and data.numel() == 1:
        return data.numpy().reshape(())
    if isinstance(data, list | tuple) and data and isinstance(data[0], list | tuple | Tensor):
        return [_unwrapped(each) for each in data]
    return data


def _like(other: Tensor, options: Options) -> Options:
    dtype, device = _dtype(options, other.dtype), options.get("device") or other.device
    return {**options, "dtype": dtype, "device": device}


def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """A copy of numbers, nested lists, an array or a tensor. float64 data becomes float32."""
    if isinstance(data, Tensor):
        options = _like(data, options)
        copied = data.detach().to(options["device"], options["dtype"], copy=True)
        return copied.requires_grad_(options.get("requires_grad", False))
    array = np.asarray(data := _unwrapped(data))
    dtype = _dtype(options, dtypes.from_numpy(array.dtype))
    if array.dtype != dtypes.to_numpy(dtype):
        array = np.asarray(data, dtypes.to_numpy(dtype))  # Python integers that overflow raise.
    return _made(leaf(Storage.of(array, home(options.get("device")))), options)


def as_tensor(data: Any, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Like `tensor`, but a tensor is kept, with its history."""
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    return tensor(data, dtype=dtype, device=device)


def from_numpy(array: Array, /) -> Tensor:
    """A copy: unlike in PyTorch, later changes to `array` do not show."""
    return tensor(array)


def from_dlpack(ext_tensor: Any, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """Another library's array, in its own memory where that is possible.

    tilegrad never writes to that memory, but sees what its owner writes there.
    """
    refuse_while_tracing("an array is imported", "Pass the tensor as an argument.")
    shared = Tensor._holding(leaf(dlpack.borrow(ext_tensor, copy)))
    if (moved := shared.to(device)) is not shared and copy is False:
        raise BufferError(f"the array is on {shared.device}, and only a copy can be on {device}")
    return moved


def full(size: Sequence[int], fill_value: float, **options: Unpack[Options]) -> Tensor:
    fill_value = _number(fill_value)
    dtype, shape = _dtype(options, dtypes.of_scalar(fill_value)), _shape([size])
    if active_trace.get():
        return _made(constant(fill_value, shape, dtype), options)
    value = np.array(number(fill_value, dtype).value).astype(dtypes.to_numpy(dtype))
    return tensor(np.broadcast_to(value, shape), **options)


def zeros(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]) -> Tensor:
    return full(integers(sizes, size), 0.0, **options)


def ones(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]) -> Tensor:
    return full(integers(sizes, size), 1.0, **options)


def empty(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]) -> Tensor:
    """Zeros, since no tensor ever shows stale memory."""
    return zeros(*sizes, size=size, **options)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    return tensor(np.eye(n, m, dtype=np.float32), **options)


def arange(
    start: float, end: float | None = None, step: float = 1, **options: Unpack[Options]
) -> Tensor:
    start, end, step = map(_number, (0, start, step) if end is None else (start, end, step))
    if step == 0 or (end - start) * step < 0:
        raise ValueError(f"steps of {step} do not lead from {start} to {end}")
    counts = np.arange(math.ceil((end - start) / step), dtype=np.result_type(start, end, step))
    return tensor(start + counts * step, **options)


def linspace(start: float, end: float, steps: int, **options: Unpack[Options]) -> Tensor:
    return tensor(np.linspace(_number(start), _number(end), steps), **options)


def _drawn(size: Sequence[Sizes], options: Options, *, normal: bool) -> Tensor:
    dtype = _dtype(options, DType.float32)
    if not dtype.is_floating_point:
        raise TypeError(f"rand and randn give floats, not {dtype}; use randint")
    values = effects.draw(_shape(size), home(options.get("device")), normal=normal)
    if dtype is DType.bfloat16 and not normal:
        values = apply("floor", values * 256) / 256  # Rounding to nearest could give 1.
    return _made(cast(values, dtype), options)


def rand(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]) -> Tensor:
    """Uniform in [0, 1)."""
    return _drawn(integers(sizes, size), options, normal=False)


def randn(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[Options]) -> Tensor:
    """Standard normal."""
    return _drawn(integers(sizes, size), options, normal=True)


def randint(
    low: int = 0,
    high: Sizes | None = None,
    size: Sequence[int] | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """randint(high, size) or randint(low, high, size): uniform from `low` to `high` - 1."""
    if isinstance(high, Sequence):
        high, size = None, high
    if high is None:
        low, high = 0, low
    if size is None or not 0 < high - low <= 2**32:
        raise ValueError(f"randint needs a size, and 1 to 2**32 values from {low} to {high}")
    dtype = _dtype(options, DType.int64)
    for bound in low, high - 1:
        number(bound, dtype)  # Raises if it does not fit.
    device, bits = home(options.get("device")), constant(0, (), DType.int64)
    for _ in range(2):
        part = effects.draw(_shape([size]), device) * 2**RANDOM_BITS
        bits = bits * 2**RANDOM_BITS + cast(part, DType.int64)
    values = bits - apply("floordiv", bits, int(high - low)) * int(high - low) + int(low)
    return _made(cast(values, dtype), options)


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    return tensor(HostRandom.generator(generator).permutation(operator.index(n)), **options)


def full_like(input: Tensor, fill_value: float, **options: Unpack[Options]) -> Tensor:
    return full(input.shape, fill_value, **_like(input, options))


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return full_like(input, 1, **options)


def empty_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return zeros_like(input, **options)


def rand_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return rand(input.shape, **_like(input, options))


def randn_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return randn(input.shape, **_like(input, options))
