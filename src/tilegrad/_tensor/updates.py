"""Changing a tensor in place, and the augmented assignments that may do so."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import Node
from tilegrad._graph.ops import apply, clamped
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.storage import Storage, leaf
from tilegrad._runtime.trace import active_trace
from tilegrad._tensor.arithmetic import between, power, remainder
from tilegrad._tensor.core import Core, Other, read, result

if TYPE_CHECKING:
    from tilegrad._tensor.tensor import Tensor

Change = Callable[[Node], Node]


class Updates(Core):
    _is_subscript = False
    """`x[i] += y` updates a view too, but then assigns it to `x[i]`."""

    def _changed(self, change: Change) -> Node:
        node = change(self._read())
        if dtypes.category(node.dtype) > dtypes.category(self.dtype):
            raise TypeError(
                f"a {node.dtype} result cannot be stored in a {self.dtype} tensor; "
                "assign it instead (x = x / y), or convert with .float() first"
            )
        return node

    def _update(self, change: Change) -> Self:
        if active_trace.get() and self._trace is None and not self._is_view:
            self._cell()  # Each call must see what the one before it wrote.
        return self._assign(self._changed(change))

    def _augment(self, change: Change) -> Any:
        """State changes in place. For any other tensor the name gets a new value."""
        if isinstance(self._value, Cell) or self._is_variable:
            return self._update(change)
        if not self._is_subscript and any(isinstance(each(), Cell) for each in self._bases):
            self._refuse_view()  # The state was meant to change, as in `state_dict()[name] *= 2`.
        return result(self._succeeded_by(self._changed(change)), self)

    def _load(self, array: Array) -> None:
        """Take values from the host, outside a trace, without running a kernel."""
        if isinstance(self._value, Cell) or self._is_variable:
            self._cell().load(array)
        else:
            self._assign(leaf(Storage.of(array.astype(dtypes.to_numpy(self.dtype)), self._device)))

    def copy_(self, src: "Tensor | Array", non_blocking: bool = False) -> Self:
        """Copies keep their order on a device, so `non_blocking` makes no difference."""
        source: Any = src
        return self.fill_(source.to(self.device) if isinstance(src, Core) else src)

    def fill_(self, value: Other) -> Self:
        return self._assign(self._as_own_type(value))

    def zero_(self) -> Self:
        return self.fill_(0)

    def add_(self, other: Other, *, alpha: float = 1) -> Self:
        return self._update(lambda x: x + self._operand(other) * alpha)

    def sub_(self, other: Other, *, alpha: float = 1) -> Self:
        return self._update(lambda x: x - self._operand(other) * alpha)

    def mul_(self, other: Other) -> Self:
        return self._update(lambda x: x * self._operand(other))

    def div_(self, other: Other) -> Self:
        return self._update(lambda x: x / self._operand(other))

    def lerp_(self, end: "Tensor", weight: Other) -> Self:
        return self._update(lambda x: between(x, read(end), self._operand(weight)))

    def clamp_(self, min: "Other | None" = None, max: "Other | None" = None) -> Self:
        low, high = (None if each is None else self._operand(each) for each in (min, max))
        return self._update(lambda x: clamped(x, low, high))

    def exp_(self) -> Self:
        return self._update(lambda x: apply("exp", x))

    def uniform_(self, low: float = 0, high: float = 1, /) -> Self:
        return self._update(lambda x: effects.draw(x.shape, self._device) * (high - low) + low)

    def normal_(self, mean: float = 0, std: float = 1) -> Self:
        return self._update(lambda x: effects.draw(x.shape, self._device, normal=True) * std + mean)

    def __iadd__(self, other: Other) -> Any:
        return self._augment(lambda x: x + self._operand(other))

    def __isub__(self, other: Other) -> Any:
        return self._augment(lambda x: x - self._operand(other))

    def __imul__(self, other: Other) -> Any:
        return self._augment(lambda x: x * self._operand(other))

    def __itruediv__(self, other: Other) -> Any:
        return self._augment(lambda x: x / self._operand(other))

    def __ipow__(self, other: Other) -> Any:
        return self._augment(lambda x: power(x, self._operand(other)))

    def __ifloordiv__(self, other: Other) -> Any:
        return self._augment(lambda x: apply("floordiv", x, self._operand(other)))

    def __imod__(self, other: Other) -> Any:
        return self._augment(lambda x: remainder(x, self._operand(other)))

    def __iand__(self, other: Other) -> Any:
        return self._augment(lambda x: x & self._operand(other))

    def __ior__(self, other: Other) -> Any:
        return self._augment(lambda x: x | self._operand(other))

    def __ixor__(self, other: Other) -> Any:
        return self._augment(lambda x: apply("xor", x, self._operand(other)))
