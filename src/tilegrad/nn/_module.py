"""Module: a tree of layers, with their parameters and buffers."""

import textwrap
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell, Changes
from tilegrad._runtime.storage import Array
from tilegrad._runtime.trace import active_trace, refuse_while_tracing
from tilegrad._tensor.tensor import Tensor, destination
from tilegrad._trace.surroundings import Tracked
from tilegrad.nn._hooks import Hooked
from tilegrad.nn._parameter import Parameter, check_state_dtype

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_loans: weakref.WeakKeyDictionary[Cell, list[weakref.ref[Tensor]]] = weakref.WeakKeyDictionary()


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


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


class Module(Hooked, Tracked):
    """Subclass it, assign parameters and modules as attributes, and define `forward`."""

    training: bool
    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, "Module | None"]
    _unsaved_buffers: set[str]

    def __init__(self) -> None:
        vars(self).update({name: {} for name in _REGISTRIES}, training=True, _unsaved_buffers=set())
        super().__init__()

    def _undefined_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} cannot be called: define its forward()")

    forward: Callable[..., Any] = _undefined_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._join_trace()
        return self._forward_between_hooks(args, kwargs)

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
        elif isinstance(value, Module) or name in own.get("_modules", ()):
            self._register_member("_modules", name, value, Module)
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
            raise TypeError(f"{name!r} must be a {kind.__name__} or None, not {type(value)}")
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
        self._register_member("_modules", name, module, Module)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """State that is not learned. It moves with the module and, if `persistent`, is saved."""
        if isinstance(tensor, Tensor) and not isinstance(tensor._value, Cell):
            tensor = Tensor._holding(Cell.of(tensor._download(), tensor._device))
        self._register_member("_buffers", name, tensor, Tensor)
        (self._unsaved_buffers.discard if persistent else self._unsaved_buffers.add)(name)

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        self._join_trace()
        seen = set()
        for name, child in self._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                yield name, child

    def children(self) -> Iterator["Module"]:
        return (child for _, child in self.named_children())

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, "Module"]]:
        seen, waiting = set(), [(prefix, self)]
        while waiting:
            path, module = waiting.pop()
            if not (remove_duplicate and id(module) in seen):
                seen.add(id(module))
                module._join_trace()
                yield path, module
                children = reversed(module._modules.items())
                waiting += [(_joined(path, name), m) for name, m in children if m is not None]

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def get_submodule(self, target: str) -> "Module":
        """By its dotted name."""
        found = dict(self.named_modules(remove_duplicate=False))
        if target not in found:
            raise AttributeError(f"{type(self).__name__} has no module {target!r}")
        return found[target]

    def _named_members(
        self, registry: str, prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        seen = set()
        for path, module in self.named_modules(prefix=prefix, remove_duplicate=remove_duplicate):
            for name, member in vars(module)[registry].items():
                if member is not None and not (remove_duplicate and id(member) in seen):
                    seen.add(id(member))
                    yield _joined(path, name), member
            if not recurse:
                return

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        return self._named_members("_parameters", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named_members("_buffers", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[["Module"], object]) -> Self:
        """Call `fn` on every module of the tree, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise TypeError(f"train() takes True or False, not {mode!r}")
        if self.training != mode:
            self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()

    def to(
        self,
        *targets: str | DType | Tensor | None,
        device: str | None = None,
        dtype: DType | None = None,
        non_blocking: bool = False,
    ) -> Self:
        """Move all state in place, so that an optimizer made earlier stays valid."""
        target, dtype = destination(targets, device, dtype)
        check_state_dtype(dtype)
        if target is not None:
            for state in *self.parameters(), *self.buffers():
                state._move(target)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: int = 0) -> Self:
        return self.to(f"cuda:{device}")

    def float(self) -> Self:
        """Weights are float32 already."""
        return self

    def _named_state(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        for path, module in self.named_modules(remove_duplicate=False):
            for name, state in *module._parameters.items(), *module._buffers.items():
                if state is not None and name not in module._unsaved_buffers:
                    yield prefix + _joined(path, name), state

    def state_dict(self, *, prefix: str = "") -> dict[str, Tensor]:
        """A snapshot of parameters and persistent buffers: later training does not change it."""
        return {name: state.detach() for name, state in self._named_state(prefix)}

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor | Array], strict: bool = True
    ) -> IncompatibleKeys:
        """Copy tensors or NumPy arrays into the module. After an error, nothing has changed."""
        refuse_while_tracing("weights are loaded", "Load them before the call.")
        own = dict(self._named_state())
        arrays = {name: np.asarray(state_dict[name]) for name in own if name in state_dict}
        # Files from before batch norm counted its batches lack that key, and PyTorch allows it.
        missing = [n for n in own if n not in arrays and not n.endswith("num_batches_tracked")]
        unexpected = [name for name in state_dict if name not in own]
        problems = [
            f"{name} has shape {list(array.shape)}, and the model needs {list(own[name].shape)}"
            for name, array in arrays.items()
            if array.shape != own[name].shape
        ]
        for kind, names in ("missing", missing), ("unexpected", unexpected):
            if strict and names:
                problems.append(f"{kind} keys (strict=False skips them): {names}")
        if problems:
            raise RuntimeError(f"cannot load into {type(self).__name__}: {'; '.join(problems)}")
        for name, array in arrays.items():
            own[name]._load(array)
        return IncompatibleKeys(missing, unexpected)

    def extra_repr(self) -> str:
        """The settings that `repr` shows between the brackets."""
        return ""

    def __repr__(self) -> str:
        settings = self.extra_repr()
        lines = [f"({name}): {child!r}" for name, child in self._modules.items()]
        if not lines:
            return f"{type(self).__name__}({settings})"
        body = textwrap.indent("\n".join([*settings.splitlines(), *lines]), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


class Layer(Module):
    """A built-in module, which shows its settings."""

    def extra_repr(self) -> str:
        names = [name for name in vars(self) if name != "training" and not name.startswith("_")]
        settings = [f"{name}={getattr(self, name)!r}" for name in names]
        if "bias" in self._parameters:
            settings.append(f"bias={self.bias is not None}")
        return ", ".join(settings)
