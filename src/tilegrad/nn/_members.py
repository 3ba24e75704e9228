"""How a module's attributes become its parameters, buffers and children."""

from typing import TYPE_CHECKING, Any

from tilegrad._graph.node import Node
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell, Changes
from tilegrad._runtime.trace import active_trace, refuse_while_tracing
from tilegrad._tensor import handles
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.surroundings import Tracked
from tilegrad.nn._hooks import Hooked
from tilegrad.nn._parameter import Parameter

if TYPE_CHECKING:
    from tilegrad.nn._module import Module

_REGISTRIES = ("_parameters", "_buffers", "_modules")


def _traced(buffer: Tensor | None) -> Any:
    """Assignment in a trace must write the cell, so names for the old tensor get a handle."""
    if buffer is None or buffer._is_variable:
        return buffer
    return handles.lend(Tensor, buffer._cell(), "buffer")


def _refuse_history(name: str, tensor: Tensor | None) -> None:
    if isinstance(tensor, Tensor) and isinstance(tensor._value, Node) and tensor.requires_grad:
        raise ValueError(
            f"no gradient can flow through the buffer {name!r}; give it the value's .detach(), "
            "or keep the value in a plain attribute"
        )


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
                return _traced(member) if registry == "_buffers" and active_trace.get() else member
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
            _refuse_history(name, value)
            handles.recall(old._cell())
            effects.write({old._cell(): value._read()})

    def _refuse_taken(self, name: str, registry: str) -> None:
        if name not in vars(self).get(registry, ()) and hasattr(self, name):
            raise KeyError(f"the attribute {name!r} exists already; choose another name")

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._refuse_taken(name, "_parameters")
        self._register_member("_parameters", name, param, Parameter)

    def add_module(self, name: str, module: "Module | None") -> None:
        self._refuse_taken(name, "_modules")
        self._register_member("_modules", name, module, Members)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """State that is not learned. It moves with the module and, if `persistent`, is saved."""
        self._refuse_taken(name, "_buffers")
        _refuse_history(name, tensor)
        if isinstance(tensor, Tensor) and not isinstance(tensor._value, Cell):
            tensor = Tensor._holding(Cell.of(tensor._download(), tensor._device))
        self._register_member("_buffers", name, tensor, Tensor)
        (self._unsaved_buffers.discard if persistent else self._unsaved_buffers.add)(name)
