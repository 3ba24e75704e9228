"""What a tensor is: a value or a cell, and how that is read and written."""

from contextvars import ContextVar
from typing import Any, Literal, Self

from tilegrad._backends.interface import Device
from tilegrad._graph import ops
from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import Node, cast, custom_vjp, detach, expand
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell, Changes
from tilegrad._runtime.context import Context
from tilegrad._runtime.storage import leaf
from tilegrad._runtime.trace import Trace, active_trace, refuse_while_tracing

grad_enabled: ContextVar[bool] = ContextVar("grad_enabled", default=True)


class TensorBase:
    """Holds a node, which has data unless it belongs to `_trace`, or else a cell.

    `_is_variable` marks a leaf that wants its gradient. `_is_view` marks a value that PyTorch would
    let one write through, to the tensor that it came from.
    """

    _value: Node | Cell
    _trace: Trace | None = None
    _is_variable = False
    _is_view = False
    _gradient: Cell | None = None

    @classmethod
    def _holding(cls, value: Node | Cell, trace: Trace | None = None) -> Self:
        tensor = object.__new__(cls)
        tensor._value, tensor._trace = value, trace
        return tensor

    @classmethod
    def _result(cls, node: Node, device: Device) -> Self:
        """The tensor for an operation's result. Outside a trace, the operation runs here."""
        if trace := active_trace.get():
            return cls._holding(node, trace)
        effects.compute([node], device)
        if not node.tracked and node.inputs and not isinstance(node.op, ops.Detach):
            node = leaf(node.data)  # Lets go of the history.
        return cls._holding(node)

    @classmethod
    def _plain_class(cls) -> Any:
        """The class of results: Tensor, even for a Parameter."""
        return next(each for each in cls.__mro__ if each.__name__ == "Tensor")

    def _read(self) -> Node:
        """The node to compute with."""
        trace, value = active_trace.get(), self._value
        if self._trace is not None and self._trace is not trace:
            raise RuntimeError(
                "this tensor was made inside a compiled function and has no value outside; "
                "return it from the function instead"
            )
        node = effects.read(value) if isinstance(value, Cell) else value
        if trace and self._trace is None:
            trace.guards[id(self), "read"] = lambda: self._value is value
            self._guard_requires_grad("found")
            if self._device.name != "cpu":
                trace.pin(self._device)
        if not grad_enabled.get():
            return detach(node)
        if self._is_variable:
            return Node(ops.RequiresGrad(self), (node,), node.shape, node.dtype)
        return node

    @property
    def _device(self) -> Device:
        if self._trace is not None:
            return self._trace.device
        value = self._value
        device: Device = value.device if isinstance(value, Cell) else value.data.device
        return device

    def _readable(self) -> Node | Cell:
        refuse_while_tracing("a tensor's value is read", "Return the tensor, and read it outside.")
        value = self._value if self._trace is None else self._read()
        Context.of(self._device).raise_failed_check()
        return value

    def _snapshot(self) -> Node:
        """A node whose data stays as it is for as long as the node is held."""
        value = self._readable()
        return value.snapshot() if isinstance(value, Cell) else value

    def _download(self) -> Array:
        value = self._readable()
        array: Array = (value.storage if isinstance(value, Cell) else value.data).download()
        return array

    def _cell(self) -> Cell:
        """Make this tensor state, if it is not, and return its cell."""
        if isinstance(self._value, Node):
            if self._trace is not None:
                raise RuntimeError("state must be made from values, not inside a compiled function")
            self._value = Cell.of(self._value.data.download(), self._device)
            Changes.note()
        return self._value

    def _refuse_view(self) -> None:
        if self._is_view:
            raise RuntimeError(
                "a view cannot be written to, since its base would not change. To change the "
                "base, write to it (x[i] = ..., parameter.data.mul_(2)); otherwise, clone the view"
            )

    def _succeeded_by(self, node: Node) -> Node:
        """`node` as this tensor's next value. Under no_grad, the gradient keeps its old way."""
        value = self._value
        node = expand(cast(node, value.dtype), value.shape)
        if isinstance(value, Node) and value.tracked and not grad_enabled.get():
            return custom_vjp(node, [value], lambda gradient, *_: [gradient])
        return node

    def _assign(self, node: Node) -> Self:
        """The in-place update behind `copy_`, `add_` and the like."""
        self._refuse_view()
        if self._is_variable and grad_enabled.get():
            raise RuntimeError("to change a tensor that requires grad in place, use tg.no_grad()")
        node, trace = self._succeeded_by(node), active_trace.get()
        if isinstance(self._value, Cell) or (trace and self._trace is None):
            effects.write({self._cell(): node})
        else:
            self._value = self._result(node, self._device)._value
            if not trace:
                Changes.note()
        return self

    def _move(self, device: Device) -> None:
        """Move state, and its gradient, in place."""
        if device is not self._device:
            refuse_while_tracing("a model is moved", "Move it before the first call.")
            self._cell().move(device)
            if self._gradient:
                self._gradient.move(device)

    def _guard_requires_grad(self, when: Literal["found", "left"]) -> None:
        """A replay sets no flag, so each must be as the trace found it, and as it left it."""
        if (trace := active_trace.get()) and self._trace is None:
            key, wanted = (id(self), when), self._is_variable
            if when == "left" or key not in trace.guards:
                trace.guards[key] = lambda: self._is_variable == wanted

    @property
    def requires_grad(self) -> bool:
        self._guard_requires_grad("found")
        return self._is_variable or (isinstance(self._value, Node) and self._value.tracked)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self._guard_requires_grad("found")
        if isinstance(self._value, Node) and self._value.tracked:
            if not wanted:
                raise RuntimeError("only a leaf can stop requiring grad; use .detach()")
        elif wanted and not self._value.dtype.is_floating_point:
            raise TypeError(f"only floats can require grad, and this is {self._value.dtype}")
        elif wanted != self._is_variable:
            self._is_variable = bool(wanted)
            Changes.note()
        self._guard_requires_grad("left")
