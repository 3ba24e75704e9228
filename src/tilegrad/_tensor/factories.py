"""Functions that make tensors: from data, constant, counting or random."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, Shape, cast, constant, number
from tilegrad._graph.ops import apply
from tilegrad._runtime import effects
from tilegrad._runtime.operations import INTEGER, Number
from tilegrad._runtime.tape import needs_python
from tilegrad._tensor import dlpack, emulation, hints, host
from tilegrad._tensor.arguments import Sizes, checked_dtype, checked_shape, integers
from tilegrad._tensor.devices import home, named
from tilegrad._tensor.operations import sampling
from tilegrad._tensor.recording import record_on
from tilegrad._tensor.seeds import Generator, HostRandom
from tilegrad._tensor.tensor import Tensor, record

RANDOM_BITS = 24
"""A uniform draw is a whole number of so many bits, scaled to below one."""


class FactoryOptions(TypedDict, total=False):
    dtype: DType | None
    device: str | None
    requires_grad: bool
    memory_format: hints.memory_format | None


def _dtype(options: FactoryOptions, default: DType) -> DType:
    if unknown := options.keys() - FactoryOptions.__annotations__.keys():
        raise TypeError(f"unexpected argument {min(unknown)!r}; use dtype, device, requires_grad")
    hints.check_format(options.get("memory_format"))
    dtype = options.get("dtype")
    return default if dtype is None else checked_dtype(dtype)


def _made(made: Tensor, options: FactoryOptions) -> Tensor:
    return made.requires_grad_() if options.get("requires_grad") else made


def _recorded(options: FactoryOptions, function: Callable[..., Node], *arguments: Any) -> Tensor:
    return _made(record_on(Tensor, home(options.get("device")), function, arguments), options)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic | Tensor) else value


def _unwrapped(data: Any) -> Any:
    """In a list, tensors of one element count as numbers, whatever their shape."""
    if isinstance(data, Tensor) and data.numel() == 1:
        return data._values().reshape(())
    if isinstance(data, list | tuple) and data and isinstance(data[0], list | tuple | Tensor):
        return [_unwrapped(each) for each in data]
    return data


def _has_own_type(data: Any) -> bool:
    """Whether it is NumPy's data, or lists of that, and not Python's numbers."""
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return hasattr(data, "dtype")


def _like(other: Tensor, options: FactoryOptions) -> FactoryOptions:
    dtype, device = _dtype(options, other.dtype), options.get("device") or other.device
    return {**options, "dtype": dtype, "device": device}


def _laid_out_like(other: Tensor, options: FactoryOptions, made: Tensor) -> Tensor:
    """`made`, with the strides of a copy of `other` and, if no type was given, its width."""
    emulated = emulation.of_copy(other, hints.order_of(options.get("memory_format"), other.ndim))
    if emulated is not None:
        made._cell.emulated = emulated._replace(bits=None) if options.get("dtype") else emulated
    return made


def tensor(data: Any, **options: Unpack[FactoryOptions]) -> Tensor:
    """A copy of numbers, nested lists, an array or a tensor. Python's floats become float32."""
    if isinstance(data, Tensor):
        _dtype(options, data.dtype)
        copied = data.detach().to(options.get("device"), options.get("dtype"), copy=True)
        return copied.requires_grad_(options.get("requires_grad", False))
    array = np.asarray(data := _unwrapped(data))
    dtype = _dtype(
        options, (dtypes.held_exactly if _has_own_type(data) else dtypes.from_numpy)(array.dtype)
    )
    is_narrow = array.dtype in (np.int8, np.int16) and options.get("dtype") is None
    if array.dtype != dtypes.to_numpy(dtype) and not is_narrow:
        array = np.asarray(data, dtypes.to_numpy(dtype))  # Python integers that overflow raise.
    return _made(host.copied(Tensor, array, home(options.get("device"))), options)


def as_tensor(data: Any, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """Like `tensor`, but a tensor is kept with its history, and an array may be shared."""
    if isinstance(data, np.ndarray) and dtype in (None, dtypes.held_exactly(data.dtype)):
        data = from_numpy(data)
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    return tensor(data, dtype=dtype, device=device)


def from_numpy(array: Array, /) -> Tensor:
    """A tensor on the CPU that shares the array's memory, unless its type has to be converted."""
    if isinstance(array, Tensor):  # A compiled function's array has become a tensor already.
        return array
    if not isinstance(array, np.ndarray):
        return tensor(array)
    return host.sharing(Tensor, array, named("cpu"))


def from_dlpack(ext_tensor: Any, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """Another library's array, in its own memory where that is possible."""
    needs_python("an array is imported")
    shared = Tensor._over(dlpack.borrow(ext_tensor, copy))
    if (moved := shared.to(device)) is not shared and copy is False:
        raise BufferError(f"the array is on {shared.device}, and only a copy can be on {device}")
    return moved


def full(size: Sequence[int], fill_value: float, **options: Unpack[FactoryOptions]) -> Tensor:
    fill_value = _number(fill_value)
    dtype, device = _dtype(options, dtypes.of_scalar(fill_value)), home(options.get("device"))
    made = host.full(Tensor, size, fill_value, dtype, device)
    if order := hints.order_of(options.get("memory_format"), made.ndim):
        made._cell.emulated = emulation.of_copy(made, order)
    return _made(made, options)


def zeros(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[FactoryOptions]) -> Tensor:
    return full(integers(sizes, size), 0.0, **options)


def ones(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[FactoryOptions]) -> Tensor:
    return full(integers(sizes, size), 1.0, **options)


def empty(*sizes: Sizes, size: Sizes | None = None, **options: Unpack[FactoryOptions]) -> Tensor:
    """Zeros, since no tensor ever shows stale memory."""
    return zeros(*sizes, size=size, **options)


def eye(n: int, m: int | None = None, **options: Unpack[FactoryOptions]) -> Tensor:
    return tensor(np.eye(n, m, dtype=np.float32), **options)


def _computed(array: Array, options: FactoryOptions) -> Tensor:
    options["dtype"] = _dtype(options, dtypes.from_numpy(array.dtype))
    return tensor(array, **options)


def arange(
    start: float, end: float | None = None, step: float = 1, **options: Unpack[FactoryOptions]
) -> Tensor:
    start, end, step = map(_number, (0, start, step) if end is None else (start, end, step))
    if step == 0 or (end - start) * step < 0:
        raise ValueError(f"steps of {step} do not lead from {start} to {end}")
    counts = np.arange(math.ceil((end - start) / step), dtype=np.result_type(start, end, step))
    return _computed(start + counts * step, options)


def linspace(start: float, end: float, steps: int, **options: Unpack[FactoryOptions]) -> Tensor:
    return _computed(np.linspace(_number(start), _number(end), steps), options)


def _floats(drawn: Node | None, shape: Shape, dtype: DType, normal: bool) -> Node:
    if not dtype.is_floating_point:
        raise TypeError(f"rand and randn give floats, not {dtype}; use randint")
    values = sampling.numbers(drawn, shape, normal=normal)
    if dtype.itemsize == 2 and not normal:
        steps = 256 if dtype is DType.bfloat16 else 2048
        values = apply("floor", values * steps) / steps  # Rounding to nearest could give 1.
    return cast(values, dtype)


def _drawn(
    size: Sequence[Sizes], generator: Generator | None, options: FactoryOptions, *, normal: bool
) -> Tensor:
    shape, dtype = checked_shape(size), _dtype(options, DType.float32)
    if generator is None:
        return _recorded(options, _floats, None, shape, dtype, normal)
    drawn = tensor(HostRandom.floats(generator, shape, normal=normal), device=options.get("device"))
    return _made(record(_floats, drawn, shape, dtype, normal), options)


def _integers(shape: Shape, dtype: DType, low: Any, count: Any) -> Node:
    bits = constant(0, (), DType.int64)
    for _ in range(2):
        bits = bits * 2**RANDOM_BITS + cast(effects.draw(shape) * 2**RANDOM_BITS, DType.int64)
    return cast(bits - apply("floordiv", bits, count) * count + low, dtype)


def rand(
    *sizes: Sizes,
    size: Sizes | None = None,
    generator: Generator | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Uniform in [0, 1)."""
    return _drawn(integers(sizes, size), generator, options, normal=False)


def randn(
    *sizes: Sizes,
    size: Sizes | None = None,
    generator: Generator | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Standard normal."""
    return _drawn(integers(sizes, size), generator, options, normal=True)


def randint(
    low: int = 0,
    high: Sizes | None = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[FactoryOptions],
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
    if generator is not None:
        values = HostRandom.generator(generator).integers(low, high, checked_shape([size]))
        options["dtype"] = dtype
        return tensor(values, **options)
    bounds = (Number(n, INTEGER) if abs(n) < 2**31 else n for n in map(int, (low, high - low)))
    return _recorded(options, _integers, checked_shape([size]), dtype, *bounds)


def randperm(
    n: int, *, generator: Generator | None = None, **options: Unpack[FactoryOptions]
) -> Tensor:
    return tensor(HostRandom.generator(generator).permutation(operator.index(n)), **options)


def full_like(input: Tensor, fill_value: float, **options: Unpack[FactoryOptions]) -> Tensor:
    return _laid_out_like(input, options, full(input.shape, fill_value, **_like(input, options)))


def zeros_like(input: Tensor, **options: Unpack[FactoryOptions]) -> Tensor:
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[FactoryOptions]) -> Tensor:
    return full_like(input, 1, **options)


def empty_like(input: Tensor, **options: Unpack[FactoryOptions]) -> Tensor:
    return zeros_like(input, **options)


def rand_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[FactoryOptions]
) -> Tensor:
    made = rand(input.shape, generator=generator, **_like(input, options))
    return _laid_out_like(input, options, made)


def randn_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[FactoryOptions]
) -> Tensor:
    made = randn(input.shape, generator=generator, **_like(input, options))
    return _laid_out_like(input, options, made)


def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    made = randint(low, high, input.shape, generator=generator, **_like(input, options))
    return _laid_out_like(input, options, made)


def normal(
    mean: Tensor | float = 0.0,
    std: Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[FactoryOptions],
) -> Tensor:
    """Of `size`, or in the shape of `mean` and `std` if one is a tensor. It has no gradient."""
    mean, std = (x.detach() if isinstance(x, Tensor) else x for x in (mean, std))
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    if bool(tensors) == (size is not None):
        raise TypeError("normal takes either two numbers and a size, or a tensor and no size")
    if isinstance(std, Tensor):
        record(sampling.checked, std >= 0, "normal needs a std from 0 up")
    elif not std >= 0:
        raise ValueError(f"normal needs a std from 0 up, not {std}")
    if size is None:
        size, options = np.broadcast_shapes(*(x.shape for x in tensors)), _like(tensors[0], options)
    noise = randn(size, generator=generator, **options).detach()
    return _made(noise * std + mean, options)
