"""Tensor. Its methods are thin: each records one of the `operations`, or makes a view."""

import builtins
import copy
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, overload

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.operations import Size, literal
from tilegrad._runtime.tape import needs_python, thread
from tilegrad._tensor import (
    autograd,
    devices,
    dlpack,
    emulation,
    hints,
    host,
    recording,
    subscripts,
    views,
)
from tilegrad._tensor.arguments import (
    Dims,
    Sizes,
    axes_of,
    axis_of,
    checked_dtype,
    integers,
    not_a_tensor,
    with_keywords,
)
from tilegrad._tensor.autograd.hooks import RemovableHandle
from tilegrad._tensor.axis_orders import first_two_swapped, like_input, row_major
from tilegrad._tensor.base import LEAF, TensorBase
from tilegrad._tensor.operations import (
    arithmetic,
    indexing,
    ordering,
    rearranging,
    reductions,
    sampling,
    special,
)
from tilegrad._tensor.operations.arithmetic import binary, unary
from tilegrad._tensor.recording import number
from tilegrad._tensor.seeds import Generator, HostRandom

Other: TypeAlias = "Tensor | Array | builtins.float"
Bool: TypeAlias = builtins.bool
Int: TypeAlias = builtins.int
Float: TypeAlias = builtins.float
"""Inside the class, `bool`, `int` and `float` name methods."""


class Extremes(NamedTuple):
    values: "Tensor"
    indices: "Tensor"


class Computed:
    """The `grad_fn` of a tensor that is no leaf."""


def _unary(name: str) -> Callable[["Tensor"], "Tensor"]:
    def method(self: "Tensor") -> "Tensor":
        return record(unary, name, self)

    method.__name__ = method.__qualname__ = name
    return method


def _computed(
    name: str, function: Callable[..., Any], *settings: Any
) -> Callable[["Tensor"], "Tensor"]:
    def method(self: "Tensor") -> "Tensor":
        return record(function, self, *settings)

    method.__name__ = method.__qualname__ = name
    return method


def _binary(name: str, *, reflected: bool = False) -> Callable[["Tensor", Other], "Tensor"]:
    function = arithmetic.reflected if reflected else binary

    def method(self: "Tensor", other: Other) -> "Tensor":
        given = other if isinstance(other, Tensor) else self._operand(other)
        return record(function, name, self, given)

    method.__name__ = method.__qualname__ = name
    return method


def _in_place(method: Callable[..., "Tensor"]) -> Callable[..., "Tensor"]:
    def update(self: "Tensor", *args: Any, **kwargs: Any) -> "Tensor":
        return self._take(method(self, *args, **kwargs))

    update.__name__ = update.__qualname__ = f"{method.__name__}_"
    return update


def _shape_in_place(method: Callable[..., "Tensor"]) -> Callable[..., "Tensor"]:
    def update(self: "Tensor", *args: Any, **kwargs: Any) -> "Tensor":
        return self._reshaped_in_place(method(self, *args, **kwargs))

    update.__name__ = update.__qualname__ = f"{method.__name__}_"
    return update


def _are_sizes(things: tuple[Any, ...]) -> bool:
    return all(isinstance(each, int | np.integer) for each in things)


def _correction(dim: Dims, unbiased: bool | None, correction: float | None) -> tuple[Dims, float]:
    """The dimensions and the correction that the arguments of `var` ask for."""
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    if correction is None:
        return dim, 1 if unbiased is None or unbiased else 0
    if unbiased is not None:
        raise TypeError("give either unbiased or correction, not both")
    return dim, correction


class Tensor(TensorBase):
    """An array on a device. Make one with `tg.tensor` or a factory such as `tg.zeros`."""

    __slots__ = ()
    __array_priority__ = 1000  # NumPy's operators then leave `array * tensor` to ours.

    def __init__(self, *data: Any) -> None:
        """Float32 zeros of the sizes given, data as float32, or a view of another tensor."""
        if len(data) == 1 and isinstance(data[0], Tensor):
            self._start_over(view := data[0].view_as(data[0]))
            self._base, self._link = view._base, view._link
            return
        if len(data) == 1 and isinstance(data[0], tuple) and _are_sizes(data[0]):
            raise TypeError(
                f"{data[0]} could be a shape or values; use tg.zeros(shape) or tg.tensor(values)"
            )
        array = np.zeros(integers(data) or 0) if _are_sizes(data) else np.asarray(*data)
        device = devices.home(None)
        if data and array is data[0] and array.dtype == np.float32 and device.name == "cpu":
            self._start_over(host.sharing(Tensor, array, device))
        else:
            self._start_over(from_host(array.astype(np.float32), device))

    # What the other methods share

    @property
    def _device(self) -> Device:
        return self._cell.device

    def _operand(self, other: object) -> Any:
        """The other side of an operator. NumPy data goes to this tensor's device."""
        if isinstance(other, np.generic):
            other = other.item()
        if isinstance(other, builtins.int | builtins.float):
            return number(other, self._type.dtype)
        if isinstance(other, np.ndarray):
            array = other if self.dtype is DType.float64 else recording.narrowed(other)
            return from_host(array, self._cell.device)
        return checked_tensor(other)

    def _view(self, step: views.ViewStep) -> "Tensor":
        return recording.view(Tensor, self, step)

    def _take(self, result: "Tensor") -> Self:
        """Make the result of an operation this tensor's value."""
        own, given = self._type.dtype, result._type.dtype
        if given is not own and dtypes.category(given) > dtypes.category(own):
            raise TypeError(
                f"a {given} result cannot be stored in a {own} tensor; "
                "assign it instead (x = x / y), or convert with .float() first"
            )
        recording.assign(Tensor, (self, result))
        return self

    def _load(self, array: Array) -> None:
        """Take values from the host, without running a kernel."""
        host.load(Tensor, self, array)

    def _values(self) -> Array:
        """A copy on the host."""
        return host.copy_of(Tensor, self)

    # Description

    @property
    def shape(self) -> Size:
        return self._type.shape

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    @property
    def device(self) -> devices.device:
        return devices.device(self._cell.device.name)

    @property
    def is_cuda(self) -> Bool:
        return self.device.type == "cuda"

    @property
    def is_sparse(self) -> Bool:
        return False

    @property
    def ndim(self) -> Int:
        return len(self._type.shape)

    def dim(self) -> Int:
        return len(self._type.shape)

    def numel(self) -> Int:
        return math.prod(self._type.shape)

    nelement = numel

    def element_size(self) -> Int:
        return self.dtype.itemsize

    def is_floating_point(self) -> Bool:
        return bool(self.dtype.is_floating_point)

    def is_contiguous(self, memory_format: hints.memory_format | None = None) -> Bool:
        """Whether it would be in PyTorch. Here the compiler chooses the order in memory."""
        if memory_format is None:
            is_plain = not self._views and self._cell.emulated is None
            return is_plain or emulation.lies_in(self, range(len(self._type.shape)))
        if memory_format is hints.memory_format.channels_last and self.ndim != 4:
            return False
        return emulation.lies_in(self, hints.order_of(memory_format, self.ndim) or range(self.ndim))

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: Int) -> Int: ...
    def size(self, dim: Int | None = None) -> Size | Int:
        return self.shape if dim is None else self.shape[axis_of(dim, self.shape, scalar=False)]

    def __len__(self) -> Int:
        if not self.shape:
            raise TypeError("a scalar tensor has no length; read its value with .item()")
        return self.shape[0]

    __hash__ = object.__hash__

    # Gradients

    @property
    def requires_grad(self) -> Bool:
        return self._root._origin is not None

    @requires_grad.setter
    def requires_grad(self, wanted: Bool) -> None:
        if not self.is_leaf:
            if not wanted:
                raise RuntimeError("only a leaf can stop requiring grad; use .detach()")
        elif wanted and not self.dtype.is_floating_point:
            raise TypeError(f"only floats can require grad, and this is {self.dtype}")
        elif wanted:
            self._set_origin(LEAF)
        elif self._origin is LEAF:
            self._set_origin(None)

    def requires_grad_(self, requires_grad: Bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> Bool:
        return self._origin is LEAF or self._root._origin is None

    @property
    def grad(self) -> Any:
        """The sum of the gradients of all backward passes since it was last None."""
        return autograd.gradient_of(self)

    @grad.setter
    def grad(self, gradient: "Tensor | None") -> None:
        if gradient is not None:
            if checked_tensor(gradient).shape != self.shape:
                raise ValueError(
                    f"a gradient of shape {list(gradient.shape)} does not fit {list(self.shape)}"
                )
            gradient = gradient.to(self)
        autograd.set_gradient(self, gradient)

    @grad.deleter
    def grad(self) -> None:
        autograd.set_gradient(self, None)

    @property
    def grad_fn(self) -> Computed | None:
        """None for a leaf. For any other tensor it is only a mark, with nothing to look into."""
        return None if self.is_leaf else Computed()

    def backward(
        self,
        gradient: "Tensor | None" = None,
        retain_graph: Bool | None = None,
        create_graph: Bool = False,
        inputs: "Tensor | Iterable[Tensor] | None" = None,
    ) -> None:
        """Add its gradient to the `grad` of `inputs`, or of every leaf that it comes from."""
        seed = None if gradient is None else checked_tensor(gradient)
        wanted = None if inputs is None else checked_tensors(inputs)
        autograd.backward(Tensor, [(self, seed)], retain_graph, create_graph, wanted)

    def register_hook(self, hook: Callable[["Tensor"], "Tensor | None"]) -> RemovableHandle:
        """`hook(gradient)` may return another gradient."""
        return autograd.register_hook(self, hook)

    def register_post_accumulate_grad_hook(
        self, hook: Callable[["Tensor"], None]
    ) -> RemovableHandle:
        """`hook(tensor)` is called once a backward pass has added to this leaf's `grad`."""
        return autograd.register_post_accumulate_hook(self, hook)

    def retain_grad(self) -> None:
        """Have backward passes fill this tensor's `grad`, though it is no leaf."""
        autograd.retain_gradient(self)

    @property
    def retains_grad(self) -> Bool:
        return self._tap is not None and self._tap.retained is not None

    def detach(self) -> "Tensor":
        """The same memory, without a gradient."""
        alias = Tensor._over(self._cell, self._views)
        alias._is_data = self._is_data
        return alias

    def detach_(self) -> Self:
        self._set_origin(None)
        return self

    @property
    def data(self) -> "Tensor":
        """The same memory, without a gradient. Assigning to it gives this tensor other memory."""
        alias = Tensor._over(self._cell, self._views)
        alias._is_data = True
        return alias

    @data.setter
    def data(self, other: "Tensor") -> None:
        if self.requires_grad and not checked_tensor(other).is_floating_point():
            raise TypeError(f"a tensor that requires grad cannot take data of {other.dtype}")
        if self._base is not None:
            self._set_origin(self.clone()._origin)
        host.rebind(self, checked_tensor(other))

    # Types and devices

    def to(
        self,
        *targets: "str | DType | Tensor | None",
        device: str | None = None,
        dtype: DType | None = None,
        non_blocking: Bool = False,
        copy: Bool = False,
        memory_format: hints.memory_format | None = None,
    ) -> "Tensor":
        """Copies keep their order on a device, so `non_blocking` makes no difference."""
        if memory_format is not None and hints.order_of(memory_format, self.ndim) is not None:
            converted = self.to(*targets, device=device, dtype=dtype, copy=copy)
            wants_last = memory_format is hints.memory_format.channels_last
            if converted is self and emulation.is_channels_last(self) == wants_last:
                return self  # As in PyTorch, even if it is not contiguous in that format.
            return converted.clone(memory_format=memory_format)
        target, dtype = destination(targets, device, dtype)
        there, place = self, target or self._cell.device
        is_narrowed = self._type.dtype is DType.float64 and dtype not in (None, DType.float64)
        if is_narrowed and not place.target.machine.has_float64:  # Only the host can convert it.
            there = record(arithmetic.converted, self.cpu(), dtype)
            return recording.moved(Tensor, there, place)
        if target is not None and target is not self._cell.device:
            there = recording.moved(Tensor, self, target)
        if dtype is not None and (dtype is not self._type.dtype or emulation.bits_of(self)):
            return record(arithmetic.converted, there, dtype)
        return self.clone() if copy and there is self else there

    def cpu(self) -> "Tensor":
        return self.to("cpu")

    def cuda(self, device: str | Int | None = None, non_blocking: Bool = False) -> "Tensor":
        return self.to(devices.cuda_name(device))

    def float(self) -> "Tensor":
        return self.to(DType.float32)

    def bfloat16(self) -> "Tensor":
        return self.to(DType.bfloat16)

    def double(self) -> "Tensor":
        return self.to(DType.float64)

    def half(self) -> "Tensor":
        return self.to(DType.float16)

    def long(self) -> "Tensor":
        return self.to(DType.int64)

    def int(self) -> "Tensor":
        return self.to(DType.int32)

    def byte(self) -> "Tensor":
        return self.to(DType.uint8)

    def bool(self) -> "Tensor":
        return self.to(DType.bool)

    def type(self, dtype: Any) -> "Tensor":
        """`dtype` may also be a class such as `FloatTensor`, which means the CPU too."""
        if isinstance(dtype, builtins.type) and isinstance(own := vars(dtype).get("dtype"), DType):
            return self.to("cpu", own)
        return self.to(dtype=dtype)

    def type_as(self, other: "Tensor") -> "Tensor":
        return self.to(other)

    def new_full(
        self,
        size: Sequence[Int],
        fill_value: Float,
        *,
        dtype: DType | None = None,
        device: str | None = None,
    ) -> "Tensor":
        """Of this tensor's type and on its device, unless told otherwise."""
        place = self._cell.device if device is None else devices.named(device)
        return host.full(Tensor, size, fill_value, checked_dtype(dtype or self.dtype), place)

    def new_zeros(self, *size: Sizes, **options: Any) -> "Tensor":
        return self.new_full(integers(size), 0, **options)

    def new_ones(self, *size: Sizes, **options: Any) -> "Tensor":
        return self.new_full(integers(size), 1, **options)

    new_empty = new_zeros

    def new_tensor(
        self, data: Any, *, dtype: DType | None = None, device: str | None = None
    ) -> "Tensor":
        """A copy of data, of this tensor's type and on its device unless told otherwise."""
        place = self._cell.device if device is None else devices.named(device)
        array = np.array(data, dtypes.to_numpy(checked_dtype(dtype or self.dtype)))
        if isinstance(data, Tensor):
            return emulation.lay_out(from_host(array, place), like_input, data)
        return host.copied(Tensor, array, place)

    def new(self, *data: Any) -> "Tensor":
        """PyTorch's older way: zeros of the sizes given, a view of a tensor, or a copy of data."""
        if len(data) == 1 and isinstance(data[0], Tensor):
            return data[0].view_as(data[0]).to(self)
        if _are_sizes(data) or isinstance(data[0], Size):
            return self.new_zeros(*(data or [0]))
        return self.new_tensor(*data)

    def contiguous(self, memory_format: hints.memory_format | None = None) -> "Tensor":
        """Itself or a copy, as in PyTorch. The copy costs nothing unless it is kept."""
        if self.is_contiguous(memory_format):
            return self
        if memory_format is hints.memory_format.channels_last:
            return self.clone(memory_format=memory_format)
        return record(rearranging.contiguous, self)

    def clone(self, *, memory_format: hints.memory_format | None = None) -> "Tensor":
        order = None if memory_format is None else hints.order_of(memory_format, self.ndim)
        twin = record(recording.cloned, self)
        if order is not None:
            twin._cell.emulated = emulation.of_copy(self, order)
        return twin

    def __deepcopy__(self, memo: dict[Int, Any]) -> Self:
        """Tensors that alias each other do so in the copy too."""
        if not self.is_leaf:
            raise RuntimeError("only a leaf can be deep-copied; use .detach().clone()")
        if id(self._cell) not in memo:
            memo[id(self._cell)] = self._cell, host.duplicate(self._cell)
        twin = self._over(memo[id(self._cell)][1], self._views)
        twin._origin = self._origin
        if self._grad is not None and builtins.type(self) is Tensor:
            twin._grad = copy.deepcopy(self._grad, memo)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __copy__(self) -> Self:
        twin = self._over(self._cell, self._views)
        vars(twin).update(vars(self))
        return twin.requires_grad_(self.requires_grad)

    def __reduce__(self) -> Any:
        """The values are copied, so tensors that alias each other do so no longer."""
        if not self.is_leaf:
            raise RuntimeError("only a leaf can be pickled; use .detach()")
        parts = builtins.type(self), self._values(), str(self.device), self.requires_grad
        return _unpickled, parts, vars(self) or None

    def _after_unpickling(self) -> None:
        pass

    # Reading values

    def numpy(self) -> Array:
        """On the CPU, an array in this tensor's memory. From any other device, a copy."""
        if self._cell.device.name != "cpu":
            return self._values()
        return host.exposed(self, row_major=True)

    def __array__(self, dtype: Any = None, copy: Bool | None = None) -> Array:
        if copy is False and self._cell.device.name != "cpu":
            raise ValueError(f"NumPy can only copy from {self.device}; leave out copy=False")
        return (
            np.asarray(self._values(), dtype)
            if copy
            else np.asarray(self.numpy(), dtype, copy=copy)
        )

    def __dlpack_device__(self) -> tuple[Int, Int]:
        return dlpack.device_code(self._cell.device)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[Int, Int] | None = None,
        dl_device: tuple[Int, Int] | None = None,
        copy: Bool | None = None,
    ) -> Any:
        """The device finishes its work first, so any `stream` may read."""
        source = self.detach()
        if dl_device in (None, self.__dlpack_device__()):
            source = source.clone() if copy else source
        elif dl_device == dlpack.HOST and copy is not False:
            source = source.cpu()
        else:
            raise BufferError(f"the tensor is on {self.device}; move it with .to() first")
        if source._views and (source.is_cuda or not source.numpy().flags.writeable):
            if copy is False:
                raise BufferError("this view cannot be shared; leave out copy=False")
            source = source.clone()
        return dlpack.lend(host.exposed(source, row_major=False), source._cell.device, max_version)

    def tolist(self) -> Any:
        array = recording.on_host(Tensor, self)
        return (array.astype(np.float32) if self.dtype is DType.bfloat16 else array).tolist()

    def item(self) -> Any:
        if self.numel() != 1:
            raise ValueError(
                f"a tensor of shape {list(self.shape)} is not one value; "
                "reduce it first (.sum(), .any(), .all()), or use .tolist()"
            )
        value = recording.on_host(Tensor, self).item()
        return builtins.float(value) if self._type.dtype.is_floating_point else value

    def __bool__(self) -> Bool:
        return bool(self.item())

    def __float__(self) -> Float:
        return float(self.item())

    def __int__(self) -> Int:
        return int(self.item())

    def __index__(self) -> Int:
        if self.is_floating_point() or self.numel() != 1:
            raise TypeError(f"an index is one integer, not {list(self.shape)} {self.dtype}")
        return int(self.item())

    def __format__(self, specification: str) -> str:
        return format(repr(self) if self.shape else self.item(), specification)

    def __repr__(self) -> str:
        array = recording.on_host(Tensor, self)
        array = array.astype(np.float32) if self.dtype is DType.bfloat16 else array
        parts = [np.array2string(array, precision=4, separator=", ", prefix="tensor(")]
        if self.device != "cpu":
            parts.append(f"device={self.device!r}")
        if self.dtype not in (DType.float32, DType.int64, DType.bool):
            parts.append(f"dtype={self.dtype}")
        if self.requires_grad:
            parts.append("requires_grad=True")
        return f"tensor({', '.join(parts)})"

    # Views

    def view(self, *shape: Sizes) -> "Tensor":
        return self._view(views.reshaping(self._type, integers(shape)))

    def reshape(self, *shape: Sizes) -> "Tensor":
        """A view where PyTorch gives one, and otherwise a copy."""
        step = views.reshaping(self._type, integers(shape))
        if (self._views or self._cell.emulated) and not emulation.can_view(self, step.view):
            return record(rearranging.contiguous, self)._view(step)
        return self._view(step)

    def view_as(self, other: "Tensor") -> "Tensor":
        return self.view(other.shape)

    def reshape_as(self, other: "Tensor") -> "Tensor":
        return self.reshape(other.shape)

    def flatten(self, start_dim: Int = 0, end_dim: Int = -1) -> "Tensor":
        shape = tuple(self.shape)
        start, end = axis_of(start_dim, shape), axis_of(end_dim, shape) + 1
        if start >= end:
            raise ValueError(f"in shape {list(shape)}, dimension {start_dim} is after {end_dim}")
        return self.reshape(*shape[:start], math.prod(shape[start:end]), *shape[end:])

    def unflatten(self, dim: Int, sizes: Sequence[Int]) -> "Tensor":
        shape, axis = tuple(self.shape), axis_of(dim, self.shape, scalar=False)
        return self.view(*shape[:axis], *views.completed(sizes, [shape[axis]]), *shape[axis + 1 :])

    def squeeze(self, dim: Dims = None) -> "Tensor":
        axes = [] if dim in ((), []) else axes_of(dim, self.shape)
        return self.view([n for axis, n in enumerate(self.shape) if n != 1 or axis not in axes])

    def unsqueeze(self, dim: Int) -> "Tensor":
        shape = tuple(self.shape)
        axis = axis_of(dim, (*shape, 1))
        return self.view(*shape[:axis], 1, *shape[axis:])

    def permute(self, *given: Sizes, dims: Sizes | None = None) -> "Tensor":
        return self._view(views.permuting(self._type, integers(given, dims)))

    def transpose(self, dim0: Int, dim1: Int) -> "Tensor":
        return self._view(views.transposing(self._type, operator.index(dim0), operator.index(dim1)))

    swapaxes = swapdims = transpose

    def movedim(self, source: Sizes, destination: Sizes) -> "Tensor":
        old, new = (
            [axis_of(x, self.shape) for x in integers([each])] for each in (source, destination)
        )
        if not len(set(old)) == len(set(new)) == len(old) == len(new):
            raise ValueError(f"cannot move dimensions {source} to {destination}: name each once")
        order = [axis for axis in range(self.ndim) if axis not in old]
        for place, axis in sorted(zip(new, old, strict=True)):
            order.insert(place, axis)
        return self.permute(order if self.ndim else [])

    moveaxis = movedim

    def select(self, dim: Int, index: Int) -> "Tensor":
        before = (slice(None),) * axis_of(dim, self.shape, scalar=False)
        return self[*before, operator.index(index)]

    def ravel(self) -> "Tensor":
        return self.contiguous().view(-1)

    def diagonal(self, offset: Int = 0, dim1: Int = 0, dim2: Int = 1) -> "Tensor":
        """A view, whose last dimension runs along the diagonal."""
        matrices = self.movedim((dim1, dim2), (-2, -1))
        rows, columns = matrices.shape[-2:]
        row, column = builtins.max(-offset, 0), builtins.max(offset, 0)
        length = builtins.max(builtins.min(rows - row, columns - column), 0)
        flat = matrices.view(*matrices.shape[:-2], rows * columns)
        return flat[..., row * columns + column :: columns + 1][..., :length]

    def diag(self, diagonal: Int = 0) -> "Tensor":
        """A copy of a matrix's diagonal, or the matrix that has this vector for one."""
        if self.ndim not in (1, 2):
            raise ValueError(f"diag takes a vector or a matrix, not shape {list(self.shape)}")
        if self.ndim == 2:
            return self.diagonal(diagonal).clone()
        matrix = self.new_zeros([len(self) + builtins.abs(diagonal)] * 2)
        matrix.diagonal(diagonal).copy_(self)
        return matrix

    def t(self) -> "Tensor":
        if self.ndim > 2:
            raise ValueError(f"t() takes a matrix, not shape {list(self.shape)}; use transpose")
        return self.T

    @property
    def T(self) -> "Tensor":
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> "Tensor":
        return self.transpose(-2, -1)

    def expand(self, *sizes: Sizes) -> "Tensor":
        return self._view(views.expanding(self._type, integers(sizes)))

    def expand_as(self, other: "Tensor") -> "Tensor":
        return self.expand(other.shape)

    def unfold(self, dimension: Int, size: Int, step: Int) -> "Tensor":
        return self._view(views.unfolding(self._type, *integers([dimension, size, step])))

    def narrow(self, dim: Int, start: Int, length: Int) -> "Tensor":
        axis, (start, length) = axis_of(dim, self.shape, scalar=False), integers([start, length])
        first = start + self.shape[axis] if start < 0 else start
        if not 0 <= first <= first + length <= self.shape[axis]:
            raise IndexError(
                f"{length} elements from {start} do not fit dimension {dim} of {list(self.shape)}"
            )
        ranges = list(map(range, self.shape))
        ranges[axis] = range(first, first + length)
        return self._view(views.slicing(self._type, ranges, list(map(len, ranges))))

    def split(self, split_size: Sizes, dim: Int = 0) -> tuple["Tensor", ...]:
        size = self.size(dim)
        if isinstance(split_size, Sequence):
            lengths = list(split_size)
        else:
            starts = range(0, size, max(split_size, 1))
            lengths = [builtins.min(split_size, size - start) for start in starts] or [0]
        if builtins.sum(lengths) != size:
            raise ValueError(
                f"parts of {split_size} do not add up to dimension {dim} of {list(self.shape)}"
            )
        parts = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
        return tuple(self.narrow(dim, start, length) for start, length in parts)

    def chunk(self, chunks: Int, dim: Int = 0) -> tuple["Tensor", ...]:
        if chunks < 1:
            raise ValueError(f"chunks must be at least 1, not {chunks}")
        return self.split(-(-self.size(dim) // chunks) or [0] * chunks, dim)

    def unbind(self, dim: Int = 0) -> tuple["Tensor", ...]:
        before = (slice(None),) * axis_of(dim, self.shape, scalar=False)
        return tuple(self[*before, index] for index in range(self.shape[len(before)]))

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(len(self)))

    def __pos__(self) -> Self:
        return self

    # Indexing

    def _subscripted(self, key: object) -> tuple["Tensor", tuple[Int, ...], list["Tensor"]]:
        """The view that a subscript makes, the axes of it that it indexes, and the indices."""
        step, indices = subscripts.parsed(key, self._type)
        tensors = [
            each.to(self._cell.device.name) if each.device == "cpu" else each
            for each in (x if isinstance(x, Tensor) else self._operand(x) for x in indices.values())
        ]
        return self._view(step), tuple(indices), tensors

    def __getitem__(self, key: object) -> "Tensor":
        part, axes, indices = self._subscripted(_with_integers(key))
        return record(indexing.picked, part, axes, *indices) if axes else part

    def __setitem__(self, key: object, value: Other) -> None:
        mask = subscripts.mask_shape(key) if isinstance(key, Tensor) else None
        if mask is not None and mask == self.shape[: len(mask)] and math.prod(np.shape(value)) == 1:
            self._take(record(indexing.filled_where, self, key, self._operand(value)))
            return
        part, axes, indices = self._subscripted(key)
        if axes:
            part._take(record(indexing.assigned, part, self._stored(value), axes, *indices))
        elif not (isinstance(value, Tensor) and host.are_same_view(part, value)):
            # After `x[i] += 1` they are the same, and the part has been written already.
            part._overwrite(indexing.filled, value)

    def _stored(self, values: object) -> Any:
        """Values that are to be stored in this tensor."""
        if isinstance(values, Tensor) and values._cell.device is not self._cell.device:
            return recording.moved(Tensor, values, self._cell.device)
        return self._operand(values)

    def _overwrite(self, function: Callable[..., Any], values: object) -> Self:
        recording.check_writable(self)
        if not host.wrote_on_host(Tensor, self, values):
            self._take(record(function, self, self._stored(values)))
        return self

    def index_select(self, dim: Int, index: "Tensor") -> "Tensor":
        return record(indexing.index_select, self, dim, index)

    def gather(self, dim: Int, index: "Tensor") -> "Tensor":
        return record(indexing.gather, self, dim, index)

    def scatter(self, dim: Int, index: "Tensor", src: Other) -> "Tensor":
        """The inverse of `gather`. `src` is a tensor or one number."""
        return record(indexing.scatter, self, dim, index, self._operand(src))

    def scatter_add(self, dim: Int, index: "Tensor", src: "Tensor") -> "Tensor":
        return record(indexing.scatter_add, self, dim, index, src)

    def index_add(
        self, dim: Int, index: "Tensor", source: "Tensor", *, alpha: Float = 1
    ) -> "Tensor":
        """Add the slices of `source` along `dim` to those that `index` names."""
        terms = source if alpha == 1 else source * alpha
        return record(indexing.index_add, self, dim, index, terms)

    def index_put(
        self, indices: Sequence["Tensor"], values: "Tensor", accumulate: Bool = False
    ) -> "Tensor":
        """A copy after `copy[indices] = values` or, to `accumulate`, with all values added."""
        result = self.clone()
        part, axes, places = result._subscripted(tuple(indices))
        function = indexing.added if accumulate else indexing.assigned
        part._take(record(function, part, self._stored(values), axes, *places))
        return result

    def index_copy(self, dim: Int, index: "Tensor", source: "Tensor") -> "Tensor":
        axes = (axis_of(dim, self.shape, scalar=False),)
        return record(indexing.assigned, self, checked_tensor(source), axes, index.view(-1))

    def index_fill(self, dim: Int, index: "Tensor", value: Other) -> "Tensor":
        axes = (axis_of(dim, self.shape, scalar=False),)
        filled = record(indexing.assigned, self, self._operand(value), axes, index.view(-1))
        return emulation.lay_out(filled, like_input, self)

    def masked_fill(self, mask: "Tensor", value: Other) -> "Tensor":
        return record(arithmetic.masked_fill, self, mask, self._operand(value))

    def nonzero(self, *, as_tuple: Bool = False) -> Any:
        """The result's shape depends on the values, so they are read on the host."""
        found = np.argwhere(recording.on_host(Tensor, self))
        if as_tuple:
            return tuple(from_host(each, self._cell.device) for each in found.T)
        return emulation.lay_out(from_host(found, self._cell.device), first_two_swapped)

    # Arithmetic

    def add(self, other: Other, *, alpha: Float = 1) -> "Tensor":
        if alpha == 1:
            return record(binary, "add", self, self._operand(other))
        return self._scaled_sum("add", other, alpha)

    def sub(self, other: Other, *, alpha: Float = 1) -> "Tensor":
        if alpha == 1:
            return record(binary, "sub", self, self._operand(other))
        return self._scaled_sum("sub", other, alpha)

    def _scaled_sum(self, name: str, other: Other, alpha: Float) -> "Tensor":
        if not isinstance(other, Tensor | np.ndarray):
            return record(binary, name, self, self._operand(other * alpha))
        given = self._operand(other)
        return record(arithmetic.scaled_sum, name, self, given, given._operand(alpha))

    mul = _binary("mul")

    def div(self, other: Other, *, rounding_mode: str | None = None) -> "Tensor":
        if rounding_mode not in (None, "floor"):
            raise ValueError(f"rounding_mode must be None or 'floor', not {rounding_mode!r}")
        return record(binary, "floordiv" if rounding_mode else "div", self, self._operand(other))

    def pow(self, exponent: Other) -> "Tensor":
        exponent = exponent.item() if isinstance(exponent, np.generic) else exponent
        if isinstance(exponent, builtins.int | builtins.float) and (
            arithmetic.has_own_formula(exponent) or not self.is_floating_point()
        ):
            return record(arithmetic.power, self, literal(exponent))
        return record(arithmetic.power, self, self._operand(exponent))

    def __rpow__(self, base: Other) -> "Tensor":
        power = record(arithmetic.power, self._operand(base), self)
        return power if isinstance(base, Tensor) else emulation.lay_out(power, row_major)

    def __mod__(self, other: Other) -> "Tensor":
        return record(arithmetic.remainder, self, self._operand(other))

    def __rmod__(self, other: Other) -> "Tensor":
        return record(arithmetic.remainder, self._operand(other), self)

    def matmul(self, other: "Tensor") -> "Tensor":
        return record(arithmetic.matmul, self, other)

    def mm(self, mat2: "Tensor") -> "Tensor":
        return record(arithmetic.matmul, self, mat2, 2)

    def bmm(self, mat2: "Tensor") -> "Tensor":
        return record(arithmetic.matmul, self, mat2, 3)

    def dot(self, tensor: "Tensor") -> "Tensor":
        return record(arithmetic.matmul, self, tensor, 1)

    def mv(self, vec: "Tensor") -> "Tensor":
        if (self.ndim, checked_tensor(vec).ndim) != (2, 1):
            raise ValueError(
                f"mv takes a matrix and a vector, not {list(self.shape)} and {list(vec.shape)}"
            )
        return self.matmul(vec)

    def outer(self, vec2: "Tensor") -> "Tensor":
        return record(arithmetic.outer, self, vec2)

    def lerp(self, end: "Tensor", weight: Other) -> "Tensor":
        return record(arithmetic.lerp, self, end, self._operand(weight))

    def addcmul(self, tensor1: "Tensor", tensor2: "Tensor", *, value: Float = 1) -> "Tensor":
        return self.add(tensor1 * tensor2, alpha=value)

    def addcdiv(self, tensor1: "Tensor", tensor2: "Tensor", *, value: Float = 1) -> "Tensor":
        return self.add(tensor1 / tensor2, alpha=value)

    def clamp(self, min: "Other | None" = None, max: "Other | None" = None) -> "Tensor":
        low, high = (None if each is None else self._operand(each) for each in (min, max))
        return record(ops.clamped, self, low, high)

    clip = clamp

    def clamp_min(self, min: Other) -> "Tensor":
        return self.clamp(min=min)

    def clamp_max(self, max: Other) -> "Tensor":
        return self.clamp(max=max)

    maximum = _binary("maximum")
    minimum = _binary("minimum")
    __add__ = __radd__ = _binary("add")
    __sub__ = _binary("sub")
    __rsub__ = _binary("sub", reflected=True)
    __mul__ = __rmul__ = mul
    __truediv__ = _binary("div")
    __rtruediv__ = _binary("div", reflected=True)
    __floordiv__ = _binary("floordiv")
    __rfloordiv__ = _binary("floordiv", reflected=True)
    __pow__ = pow
    __matmul__ = matmul

    # Elementwise functions

    __neg__ = neg = _unary("neg")
    __abs__ = abs = _unary("abs")
    exp = _unary("exp")
    expm1 = _unary("expm1")
    log = _unary("log")
    log1p = _unary("log1p")
    sqrt = _unary("sqrt")
    sin = _unary("sin")
    cos = _unary("cos")
    erf = _unary("erf")
    tanh = _unary("tanh")
    sigmoid = _unary("sigmoid")
    relu = _unary("relu")
    rsqrt = _computed("rsqrt", arithmetic.reciprocal_root)
    square = _computed("square", arithmetic.power, 2)
    floor = _computed("floor", arithmetic.floor)
    ceil = _computed("ceil", arithmetic.ceiling)
    round = _computed("round", arithmetic.rounded)
    sign = _computed("sign", arithmetic.signs)
    reciprocal = _computed("reciprocal", arithmetic.reciprocal)
    log2 = _computed("log2", arithmetic.logarithm, 2)
    log10 = _computed("log10", arithmetic.logarithm, 10)
    acos = _computed("acos", special.in_floats, special.acos)
    asin = _computed("asin", special.in_floats, special.asin)
    atan = _computed("atan", special.in_floats, special.atan)
    atanh = _computed("atanh", special.in_floats, special.atanh)
    cosh = _computed("cosh", special.in_floats, special.cosh)
    erfinv = _computed("erfinv", special.in_floats, special.erfinv)
    sinh = _computed("sinh", special.in_floats, special.sinh)
    tan = _computed("tan", special.in_floats, special.tan)

    def atan2(self, other: "Tensor") -> "Tensor":
        return record(special.atan2, self, other)

    # Comparisons and logic

    isnan = _computed("isnan", arithmetic.is_nan)
    isinf = _computed("isinf", arithmetic.is_infinite)
    isfinite = _computed("isfinite", arithmetic.is_finite)
    eq = _binary("eq")
    ne = _binary("ne")
    __lt__ = lt = _binary("lt")
    __le__ = le = _binary("le")
    __gt__ = gt = _binary("lt", reflected=True)
    __ge__ = ge = _binary("le", reflected=True)
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = __rxor__ = _binary("xor")
    __invert__ = _computed("__invert__", arithmetic.inverted)

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.eq(other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else self.ne(other)

    def __contains__(self, element: Other) -> Bool:
        return bool(self.eq(element).any())

    def logical_not(self) -> "Tensor":
        return self.eq(0)

    def logical_and(self, other: "Tensor") -> "Tensor":
        return self.ne(0) & other.ne(0)

    def logical_or(self, other: "Tensor") -> "Tensor":
        return self.ne(0) | other.ne(0)

    # Changes in place

    def copy_(self, src: "Tensor | Array", non_blocking: Bool = False) -> Self:
        """Copies keep their order on a device, so `non_blocking` makes no difference."""
        return self._overwrite(arithmetic.overwritten, src)

    def fill_(self, value: Other) -> Self:
        return self._overwrite(arithmetic.overwritten, value)

    def zero_(self) -> Self:
        return self.fill_(0)

    def uniform_(
        self, low: Float = 0, high: Float = 1, /, *, generator: Generator | None = None
    ) -> Self:
        return self._sample(sampling.uniform, self._drawn(generator), low, high - low)

    def normal_(
        self, mean: Float = 0, std: Float = 1, *, generator: Generator | None = None
    ) -> Self:
        return self._sample(sampling.normal, self._drawn(generator, normal=True), mean, std)

    def exponential_(self, lambd: Float = 1, *, generator: Generator | None = None) -> Self:
        if not lambd > 0:
            raise ValueError(f"exponential_ needs a rate above 0, not {lambd}")
        return self._sample(sampling.exponential, self._drawn(generator), lambd)

    def bernoulli_(self, p: Other = 0.5, *, generator: Generator | None = None) -> Self:
        if not isinstance(p, Tensor):
            if not 0 <= p <= 1:
                raise ValueError(f"bernoulli needs a probability from 0 to 1, not {p}")
            p = self.new_full((), builtins.float(p), dtype=DType.float32)
        chance = p._as_floats("bernoulli")
        return self._take(record(sampling.bernoulli, self, self._drawn(generator), chance))

    def bernoulli(self, p: Float | None = None, *, generator: Generator | None = None) -> "Tensor":
        """Ones with the probability `p`, or else with those that this tensor holds."""
        blank = record(rearranging.contiguous, self)
        return blank.bernoulli_(self if p is None else p, generator=generator)

    def _drawn(
        self, generator: Generator | None, shape: Sequence[Int] | None = None, normal: Bool = False
    ) -> "Tensor | None":
        """A generator's numbers on this device. Without one, the operation's kernel draws."""
        if generator is None:
            return None
        numbers = HostRandom.floats(generator, shape or self.shape, normal=normal)
        return from_host(numbers, self._cell.device)

    def _sample(self, function: Any, drawn: "Tensor | None", *settings: Float) -> Self:
        numbers = (number(builtins.float(each), DType.float32) for each in settings)
        return self._take(
            record(function, self._as_floats(f"{function.__name__}_"), drawn, *numbers)
        )

    def _as_floats(self, what: str) -> Self:
        if not self.is_floating_point():
            raise TypeError(f"{what} needs floats, not {self.dtype}; convert with .float()")
        return self

    __iadd__ = add_ = _in_place(add)
    __isub__ = sub_ = _in_place(sub)
    __imul__ = mul_ = _in_place(mul)
    __itruediv__ = div_ = _in_place(div)
    __ipow__ = pow_ = _in_place(pow)
    __ifloordiv__ = _in_place(__floordiv__)
    __imod__ = _in_place(__mod__)
    __iand__ = _in_place(__and__)
    __ior__ = _in_place(__or__)
    __ixor__ = _in_place(__xor__)
    abs_ = _in_place(abs)
    addcdiv_ = _in_place(addcdiv)
    addcmul_ = _in_place(addcmul)
    clamp_ = clip_ = _in_place(clamp)
    clamp_max_ = _in_place(clamp_max)
    clamp_min_ = _in_place(clamp_min)
    erfinv_ = _in_place(erfinv)
    exp_ = _in_place(exp)
    lerp_ = _in_place(lerp)
    log_ = _in_place(log)
    masked_fill_ = _in_place(masked_fill)
    neg_ = _in_place(neg)
    relu_ = _in_place(relu)
    scatter_ = _in_place(scatter)
    scatter_add_ = _in_place(scatter_add)
    index_add_ = _in_place(index_add)
    sigmoid_ = _in_place(sigmoid)
    sqrt_ = _in_place(sqrt)
    tanh_ = _in_place(tanh)
    acos_ = _in_place(acos)
    asin_ = _in_place(asin)
    atan_ = _in_place(atan)
    ceil_ = _in_place(ceil)
    cos_ = _in_place(cos)
    erf_ = _in_place(erf)
    expm1_ = _in_place(expm1)
    floor_ = _in_place(floor)
    log10_ = _in_place(log10)
    log1p_ = _in_place(log1p)
    log2_ = _in_place(log2)
    reciprocal_ = _in_place(reciprocal)
    round_ = _in_place(round)
    rsqrt_ = _in_place(rsqrt)
    sign_ = _in_place(sign)
    sin_ = _in_place(sin)
    square_ = _in_place(square)
    tan_ = _in_place(tan)
    index_copy_ = _in_place(index_copy)
    index_fill_ = _in_place(index_fill)
    index_put_ = _in_place(index_put)

    def fill_diagonal_(self, fill_value: Float) -> Self:
        if self.ndim != 2:
            raise ValueError(f"fill_diagonal_ takes a matrix, not shape {list(self.shape)}")
        self.diagonal().fill_(fill_value)
        return self

    def _reshaped_in_place(self, view: "Tensor") -> Self:
        needs_python("a tensor's shape is changed in place")
        if self.requires_grad:
            if self._root._origin is LEAF or not thread.grad_enabled:
                raise RuntimeError("this tensor requires grad, so it keeps its shape; use a view")
            self._set_origin(view.clone()._origin)
        self._base = self._link = None
        self._become(view)
        return self

    squeeze_ = _shape_in_place(squeeze)
    unsqueeze_ = _shape_in_place(unsqueeze)
    transpose_ = _shape_in_place(transpose)
    t_ = _shape_in_place(t)

    # Rearranging

    def repeat(self, *repeats: Sizes) -> "Tensor":
        return record(rearranging.repeated, self, integers(repeats))

    def repeat_interleave(self, repeats: Int, dim: Int | None = None) -> "Tensor":
        """Every element is repeated equally often."""
        return record(rearranging.interleaved, self, dim, *integers([repeats]))

    def flip(self, *given: Sizes, dims: Sizes | None = None) -> "Tensor":
        return record(rearranging.flipped, self, integers(given, dims))

    def roll(self, shifts: Sizes, dims: Sizes | None = None) -> "Tensor":
        axes = () if dims is None else integers([dims])
        return record(rearranging.rolled, self, integers([shifts]), axes)

    def tril(self, diagonal: Int = 0) -> "Tensor":
        return record(rearranging.triangle, self, operator.index(diagonal), True)

    def triu(self, diagonal: Int = 0) -> "Tensor":
        return record(rearranging.triangle, self, operator.index(diagonal), False)

    tril_ = _in_place(tril)
    triu_ = _in_place(triu)

    # Reductions

    def sum(
        self, dim: Dims = None, keepdim: Bool = False, *, dtype: DType | None = None
    ) -> "Tensor":
        return record(reductions.total, self, dim, keepdim, dtype)

    def prod(
        self, dim: Int | None = None, keepdim: Bool = False, *, dtype: DType | None = None
    ) -> "Tensor":
        return record(reductions.prod, self, dim, keepdim, dtype)

    def mean(
        self, dim: Dims = None, keepdim: Bool = False, *, dtype: DType | None = None
    ) -> "Tensor":
        return record(reductions.mean, self, dim, keepdim, dtype)

    def var(
        self,
        dim: Dims = None,
        unbiased: Bool | None = None,
        keepdim: Bool = False,
        *,
        correction: Float | None = None,
    ) -> "Tensor":
        return record(
            reductions.variance, self, *_correction(dim, unbiased, correction), keepdim, False
        )

    def std(
        self,
        dim: Dims = None,
        unbiased: Bool | None = None,
        keepdim: Bool = False,
        *,
        correction: Float | None = None,
    ) -> "Tensor":
        return record(
            reductions.variance, self, *_correction(dim, unbiased, correction), keepdim, True
        )

    def norm(
        self, p: Float | str | None = "fro", dim: Dims = None, keepdim: Bool = False
    ) -> "Tensor":
        return record(reductions.norm, self, p, dim, keepdim)

    def logsumexp(self, dim: Dims, keepdim: Bool = False) -> "Tensor":
        return record(reductions.logsumexp, self, dim, keepdim)

    def amax(self, dim: Dims = (), keepdim: Bool = False) -> "Tensor":
        """Equal elements share the gradient."""
        return record(reductions.extreme, self, dim, keepdim, False)

    def amin(self, dim: Dims = (), keepdim: Bool = False) -> "Tensor":
        return record(reductions.extreme, self, dim, keepdim, True)

    def argmax(self, dim: Int | None = None, keepdim: Bool = False) -> "Tensor":
        return record(reductions.argmax_or_argmin, self, dim, keepdim, False)

    def argmin(self, dim: Int | None = None, keepdim: Bool = False) -> "Tensor":
        return record(reductions.argmax_or_argmin, self, dim, keepdim, True)

    def max(self, dim: "Int | Tensor | None" = None, keepdim: Bool = False) -> Any:
        """The largest element; with `dim`, (values, indices); with a tensor, `maximum`."""
        if dim is None or isinstance(dim, Tensor):
            return self.amax((), keepdim) if dim is None else self.maximum(dim)
        return Extremes(*record_many(reductions.extreme_with_index, self, dim, keepdim, False))

    def min(self, dim: "Int | Tensor | None" = None, keepdim: Bool = False) -> Any:
        if dim is None or isinstance(dim, Tensor):
            return self.amin((), keepdim) if dim is None else self.minimum(dim)
        return Extremes(*record_many(reductions.extreme_with_index, self, dim, keepdim, True))

    def any(self, dim: Dims = None, keepdim: Bool = False) -> "Tensor":
        return record(reductions.any_or_all, self, "ne", dim, keepdim)

    def all(self, dim: Dims = None, keepdim: Bool = False) -> "Tensor":
        return record(reductions.any_or_all, self, "eq", dim, keepdim)

    def softmax(self, dim: Int, dtype: DType | None = None) -> "Tensor":
        return record(reductions.softmax, self, dim, dtype, False)

    def log_softmax(self, dim: Int, dtype: DType | None = None) -> "Tensor":
        return record(reductions.softmax, self, dim, dtype, True)

    # Ordering

    def sort(self, dim: Int = -1, descending: Bool = False, *, stable: Bool = False) -> Extremes:
        """It is always stable."""
        return Extremes(*record_many(ordering.topk, self, None, dim, descending))

    def argsort(self, dim: Int = -1, descending: Bool = False, *, stable: Bool = False) -> "Tensor":
        return self.sort(dim, descending).indices

    def topk(self, k: Int, dim: Int = -1, largest: Bool = True, sorted: Bool = True) -> Extremes:
        """They are always sorted."""
        count = operator.index(k)
        return Extremes(*record_many(ordering.topk, self, count, dim, largest))

    def cumsum(self, dim: Int, *, dtype: DType | None = None) -> "Tensor":
        return record(ordering.cumulative, self, "add", dim, dtype)

    def cumprod(self, dim: Int, *, dtype: DType | None = None) -> "Tensor":
        return record(ordering.cumulative, self, "mul", dim, dtype)

    def diff(
        self,
        n: Int = 1,
        dim: Int = -1,
        prepend: "Tensor | None" = None,
        append: "Tensor | None" = None,
    ) -> "Tensor":
        parts = (
            [checked_tensor(x) for x in (prepend, self, append) if x is not None] if n else [self]
        )
        joined = record(rearranging.concatenated, dim, *parts) if len(parts) > 1 else self
        return record(ordering.differences, joined, n, dim)

    def multinomial(
        self, num_samples: Int, replacement: Bool = False, *, generator: Generator | None = None
    ) -> "Tensor":
        count = operator.index(num_samples)
        drawn = self._drawn(
            generator, sampling.multinomial_noise_shape(self.shape, count, replacement)
        )
        return record(sampling.multinomial, self, drawn, count, replacement)


record: Callable[..., Tensor] = functools.partial(recording.record, Tensor)
"""`record(function, *arguments)`: the result of a pure function on nodes, given tensors."""
record_many: Callable[..., list[Tensor]] = functools.partial(recording.record, Tensor)
"""The same, for a function that returns several nodes."""


def recorded(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """Turn a pure function on nodes into the same function on tensors."""

    @functools.wraps(function)
    def on_tensors(*args: Any, **kwargs: Any) -> Tensor:
        if kwargs:
            return record(with_keywords, function, tuple(kwargs), *args, *kwargs.values())
        return record(function, *args)

    return on_tensors


def assign(*pairs: tuple[Tensor, Tensor]) -> None:
    """Make each new result, the second of a pair, the value of the first."""
    recording.assign(Tensor, *pairs)


def from_host(array: Array, device: Device) -> Tensor:
    return recording.from_host(Tensor, array, device)


def _unpickled(kind: type[Tensor], array: Array, device: str, requires_grad: bool) -> Tensor:
    tensor = host.copied(kind, array, devices.named(device))
    tensor._after_unpickling()
    return tensor.requires_grad_(requires_grad)


def new_state(device: Device, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """Zeros that programs will treat as a weight."""
    return Tensor._over(Cell.of_state(device, shape, dtype))


def checked_tensor(tensor: object) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise not_a_tensor(tensor)
    return tensor


def checked_tensors(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(map(checked_tensor, tensors))


_ARRAYS = Tensor, np.ndarray


def _with_integers(key: object) -> object:
    """The subscript with its integer scalars read, since in PyTorch they too select a view."""
    if isinstance(key, tuple):
        has_arrays = any(isinstance(x, _ARRAYS) for x in key)
        return tuple(map(_with_integers, key)) if has_arrays else key
    if isinstance(key, np.ndarray):
        return key.item() if key.dtype.kind == "i" and not key.shape else key
    is_integer = isinstance(key, Tensor) and key.dtype in (DType.int64, DType.int32)
    return key.item() if isinstance(key, Tensor) and is_integer and not key.shape else key


def destination(
    targets: tuple[object, ...], device: Any, dtype: Any
) -> tuple[Device | None, DType | None]:
    """What the arguments of `to` ask for: a device, a type, or both of another tensor."""
    for target in targets:
        if isinstance(target, Tensor):
            device, dtype = target._cell.device.name, target.dtype
        elif isinstance(target, str):
            device = target
        elif target is not None:
            dtype = target
    return None if device is None else devices.named(device), dtype and checked_dtype(dtype)
