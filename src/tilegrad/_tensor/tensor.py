"""Tensor: all families of methods together, and the conversions between types and devices."""

import builtins
import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, constant, custom_vjp, detach, expand
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.context import Context
from tilegrad._runtime.storage import Storage, leaf
from tilegrad._runtime.trace import active_trace
from tilegrad._tensor import handles
from tilegrad._tensor.arithmetic import Arithmetic
from tilegrad._tensor.core import Sizes, checked_dtype, integers, result
from tilegrad._tensor.devices import cuda_name, named
from tilegrad._tensor.elementary import Elementary
from tilegrad._tensor.grad_mode import no_grad
from tilegrad._tensor.indexing import Indexing
from tilegrad._tensor.logic import Logic
from tilegrad._tensor.ordering import Ordering
from tilegrad._tensor.reading import Reading
from tilegrad._tensor.rearranging import Rearranging
from tilegrad._tensor.reshaping import Reshaping
from tilegrad._tensor.sharing import Sharing


def destination(
    targets: tuple[object, ...], device: Any, dtype: Any
) -> tuple[Device | None, DType | None]:
    """What the arguments of `to` ask for: a device, a type, or both of another tensor."""
    for target in targets:
        if isinstance(target, Tensor):
            device, dtype = target.device, target.dtype
        elif isinstance(target, str):
            device = target
        elif target is not None:
            dtype = target
    return None if device is None else named(device), dtype and checked_dtype(dtype)


def _carried(x: Node, source: Device, target: Device) -> Node:
    """`x` on another device, outside a trace. Its gradient is carried back."""
    effects.compute([x], source)
    there = leaf(Storage.of(x.data.download(), target))
    if not x.tracked:
        return there
    return custom_vjp(there, [x], lambda g, *_: [_carried(detach(g), target, source)])


def _are_sizes(things: tuple[Any, ...]) -> bool:
    return all(isinstance(each, int | np.integer) for each in things)


class Tensor(
    Arithmetic, Elementary, Logic, Reshaping, Rearranging, Indexing, Ordering, Reading, Sharing
):
    """An array on a device. Make one with `tg.tensor` or a factory such as `tg.zeros`."""

    def __init__(self, *data: Any) -> None:
        """Float32 zeros of the sizes given, or a float32 copy of data."""
        if len(data) == 1 and isinstance(data[0], tuple) and _are_sizes(data[0]):
            raise TypeError(
                f"{data[0]} could be a shape or values; use tg.zeros(shape) or tg.tensor(values)"
            )
        array = np.zeros(integers(data) or 0) if _are_sizes(data) else np.asarray(*data)
        self._value = leaf(Storage.of(array.astype(np.float32), named("cpu")))
        self._trace = active_trace.get()

    def to(
        self,
        *targets: "str | DType | Tensor | None",
        device: str | None = None,
        dtype: DType | None = None,
        non_blocking: builtins.bool = False,
        copy: builtins.bool = False,
    ) -> "Tensor":
        """Copies keep their order on a device, so `non_blocking` makes no difference."""
        target, dtype = destination(targets, device, dtype)
        source = self._device
        if target in (None, source) and dtype in (None, self.dtype) and not copy:
            return self
        trace = active_trace.get()
        # Until a trace has a device, its arguments claim to be on the CPU, which decides nothing.
        if trace and target and (trace.pinned or target.name != "cpu"):
            trace.pin(target)
        node = cast(self._read(), dtype or self.dtype)
        if trace or target is None or target is source:
            return result(node, self)
        Context.of(source).raise_failed_check()
        return Tensor._result(_carried(node, source, target), target)

    def cpu(self) -> "Tensor":
        return self.to("cpu")

    def cuda(
        self, device: str | builtins.int | None = None, non_blocking: builtins.bool = False
    ) -> "Tensor":
        return self.to(cuda_name(device), non_blocking=non_blocking)

    def float(self) -> "Tensor":
        return self.to(DType.float32)

    def bfloat16(self) -> "Tensor":
        return self.to(DType.bfloat16)

    def double(self) -> "Tensor":
        raise TypeError("tensors cannot hold float64; use .float()")

    def long(self) -> "Tensor":
        return self.to(DType.int64)

    def int(self) -> "Tensor":
        return self.to(DType.int32)

    def byte(self) -> "Tensor":
        return self.to(DType.uint8)

    def bool(self) -> "Tensor":
        return self.to(DType.bool)

    def type(self, dtype: DType) -> "Tensor":
        return self.to(dtype=dtype)

    def type_as(self, other: "Tensor") -> "Tensor":
        return self.to(other)

    def new_full(
        self,
        size: Sequence[builtins.int],
        fill_value: builtins.float,
        *,
        dtype: DType | None = None,
        device: str | None = None,
    ) -> "Tensor":
        """Of this tensor's type and on its device, unless told otherwise."""
        scalar = constant(fill_value, (), checked_dtype(dtype or self.dtype))
        return result(expand(scalar, integers([size])), self).to(device)

    def new_zeros(self, *size: Sizes, **options: Any) -> "Tensor":
        return self.new_full(integers(size), 0, **options)

    def new_ones(self, *size: Sizes, **options: Any) -> "Tensor":
        return self.new_full(integers(size), 1, **options)

    def contiguous(self) -> Self:
        """The compiler chooses every tensor's memory order, so there is nothing to do."""
        return self

    def clone(self) -> "Tensor":
        return result(self._read(), self)

    def detach(self) -> "Tensor":
        with no_grad():
            return self._view(self._read())

    def requires_grad_(self, requires_grad: builtins.bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> builtins.bool:
        return self._is_variable or not self.requires_grad

    @property
    def data(self) -> "Tensor":
        """The same values without a gradient. Through it, state can be changed in place."""
        if isinstance(self._value, Cell) or (self._is_variable and self._trace is None):
            handle: Tensor = handles.lend(Tensor, self._cell(), "data")
            return handle
        return self.detach()

    @data.setter
    def data(self, values: "Tensor") -> None:
        if values.shape != self.shape or values.dtype is not self.dtype:
            raise ValueError(
                f"data of {list(self.shape)} {self.dtype} cannot become {list(values.shape)} "
                f"{values.dtype}; make a new tensor or Parameter"
            )
        if values._value is not self._value:
            if isinstance(self._value, Cell):
                handles.recall(self._value, "data")
            self._bases = ()
            with no_grad():
                self._move(values._device)
                self.copy_(values)

    def __deepcopy__(self, memo: dict[builtins.int, Any]) -> Self:
        if not self.is_leaf:
            raise RuntimeError("only a leaf can be deep-copied; use .detach().clone()")
        array, device = self._download(), self._device
        state = isinstance(self._value, Cell)
        twin = self._holding(Cell.of(array, device) if state else leaf(Storage.of(array, device)))
        twin._is_variable = self._is_variable
        if self._gradient is not None and builtins.type(self) is Tensor:
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __reduce__(self) -> Any:
        raise TypeError("tensors are not pickled; write them with tg.save, or use .numpy()")
