"""How a module's attributes become its parameters, buffers and children."""

import weakref
from typing import TYPE_CHECKING, Any

from tilegrad._graph.node import Node
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell, Changes
from tilegrad._runtime.trace import active_trace, refuse_while_tracing
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.surroundings import Tracked
from tilegrad.nn._hooks import Hooked
from tilegrad.nn._parameter import Parameter

if TYPE_CHECKING:
    from tilegrad.nn._module import Module

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_loans: weakref.WeakKeyDictionary[Cell, list[weakref.ref[Tensor]]] = weakref.WeakKeyDictionary()


def _lent(buffer: Tensor | None) -> Tensor | None:
    """In a trace, a handle that follows a buffer only until the attribute is assigned."""
    trace = active_trace.get()
    if trace is None or buffer is None or buffer._is_variable:
        return buffer
    cell = buffer._cell()
    trace.pin(cell.device)
    handle = Tensor._holding(cell, trace)
    _loans.setdefault(cell, []).append(weakref.ref(handle))
    return handle


def _rebind(cell: Cell, value: Node) -> None:
    """Assignment in a trace must write the cell, but names for the old tensor keep its value."""
    for loan in _loans.pop(cell, ()):
        if (handle := loan()) is not None:
            handle._value = effects.read(cell)
    effects.write({cell: value})


class Members(Hooked, Tracked):
    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, "Module | None"]
    _unsaved_buffers: set[str]

    def __init__(self) -> None:
        vars(self).update({name: {} for name in _REGISTRIES}, _unsaved_buffers=set())
        super().__init__()

    def _join_trace(self) -> None:
        """Make the active trace depend on this module's attributes."""
        if trace := active_trace.get():
            trace.watched[id(self)] = self

    def __getattr__(self, name: str) -> Any:
        for registry in _REGISTRIES:
            if name in vars(self).get(registry, ()):
                self._join_trace()
                member = vars(self)[registry][name]
                return _lent(member) if registry == "_buffers" else member
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if isinstance(value, Parameter) or name in own.get("_parameters", ()):
            self._register_member("_parameters", name, value, Parameter)
        elif isinstance(value, Members) or name in own.get("_modules", ()):
            self._register_member("_modules", name, value, Members)
        elif name in own.get("_buffers", ()):
            self._set_buffer(name, value)
        else:
            object.__setattr__(self, name, value)
            Changes.note()

    def __delattr__(self, name: str) -> None:
        if not hasattr(self, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        for names in vars(self), self._parameters, self._buffers, self._modules:
            names.pop(name, None)
        self._unsaved_buffers.discard(name)
        Changes.note()

    def _register_member(self, registry: str, name: str, value: object, kind: type) -> None:
        own = vars(self)
        if registry not in own:
            raise AttributeError(f"call super().__init__() before assigning {name!r}")
        if not (value is None or isinstance(value, kind)):
            wanted = "Module" if kind is Members else kind.__name__
            raise TypeError(f"{name!r} must be a {wanted} or None, not {type(value)}")
        if not name or "." in name or hasattr(type(self), name):
            raise KeyError(f"{name!r} is empty, has a dot or names a method; choose another name")
        for names in own, *(own[other] for other in _REGISTRIES if other != registry):
            names.pop(name, None)
        own[registry][name] = value
        Changes.note()

    def _set_buffer(self, name: str, value: Tensor | None) -> None:
        old = self._buffers[name]
        if value is not None and old is not None and value._value is old._value:
            return
        if active_trace.get() is None:
            self.register_buffer(name, value, name not in self._unsaved_buffers)
        elif old is None or value is None or (old.shape, old.dtype) != (value.shape, value.dtype):
            refuse_while_tracing(f"the buffer {name!r} changes shape or type", "Keep them fixed.")
        else:
            _rebind(old._cell(), value._read())

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register_member("_parameters", name, param, Parameter)

    def add_module(self, name: str, module: "Module | None") -> None:
        self._register_member("_modules", name, module, Members)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """State that is not learned. It moves with the module and, if `persistent`, is saved."""
        if isinstance(tensor, Tensor) and not isinstance(tensor._value, Cell):
            tensor = Tensor._holding(Cell.of(tensor._download(), tensor._device))
        self._register_member("_buffers", name, tensor, Tensor)
        (self._unsaved_buffers.discard if persistent else self._unsaved_buffers.add)(name)
