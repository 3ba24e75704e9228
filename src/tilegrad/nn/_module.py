"""Module: a tree of layers, with their parameters and buffers."""

import functools
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph.dtypes import Array, DType
from tilegrad._runtime.tape import before_a_model, thread
from tilegrad._tensor import factories, hints, host
from tilegrad._tensor.autograd.hooks import Hooks, RemovableHandle
from tilegrad._tensor.devices import cuda_name
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.tensor import Tensor, destination
from tilegrad._trace.compiled import Compiled, Settings, settings_for
from tilegrad.nn._compiled_module import compiled_module
from tilegrad.nn._hooks import add_hook, call_with_hooks
from tilegrad.nn._parameter import Buffer, Parameter, state_dtype

_REGISTRIES = "_parameters", "_buffers", "_modules"
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_EXTRA = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


@dataclass(frozen=True)
class _Conversion:
    """What `to` does to each tensor. `dtype` is for floats only."""

    device: Device | None
    dtype: DType | None

    def destination(self, tensor: Tensor) -> tuple[Device, DType]:
        dtype = self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype
        return self.device or tensor._device, dtype

    def __call__(self, tensor: Tensor) -> Tensor:
        device, dtype = self.destination(tensor)
        return tensor.to(device.name, dtype)


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module:
    """Subclass it, assign parameters and modules as attributes, and define `forward`."""

    training: bool
    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    _modules: dict[str, "Module | None"]
    _non_persistent_buffers_set: set[str]
    _forward_pre_hooks: Hooks
    _forward_hooks: Hooks
    _backward_pre_hooks: Hooks
    _backward_hooks: Hooks
    _compiled_call: Compiled | None = None

    def __init__(self) -> None:
        empty: dict[str, Any] = {x: {} for x in (*_REGISTRIES, *_HOOKS)}
        vars(self).update(empty, _non_persistent_buffers_set=set(), training=True)

    # Calling

    def _undefined_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} cannot be called: define its forward()")

    forward: Callable[..., Any] = _undefined_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._compiled_call is not None:
            return self._compiled_call(*args, **kwargs)
        return self._call_impl(*args, **kwargs)

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        if not thread.in_model:
            before_a_model()
            thread.in_model = True
            try:
                return Module._call_impl(self, *args, **kwargs)
            finally:
                thread.in_model = False
        has_backward_hooks = self._backward_hooks or self._backward_pre_hooks
        if self._forward_pre_hooks or self._forward_hooks or has_backward_hooks:
            return call_with_hooks(self, args, kwargs)
        return self.forward(*args, **kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)` may return new arguments.

        If `with_kwargs`, it is `hook(module, args, kwargs)`, and may return a new (args, kwargs).
        """
        return add_hook(self._forward_pre_hooks, hook, prepend=prepend, with_kwargs=with_kwargs)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args, output)` may return a new output.

        If `with_kwargs`, it is `hook(module, args, kwargs, output)`.
        """
        return add_hook(self._forward_hooks, hook, prepend=prepend, with_kwargs=with_kwargs)

    def register_full_backward_pre_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """`hook(module, grad_output)` may return a new `grad_output`."""
        return add_hook(self._backward_pre_hooks, hook, prepend=prepend)

    def register_full_backward_hook(
        self, hook: Callable[..., Any], prepend: bool = False
    ) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` may return a new `grad_input`."""
        return add_hook(self._backward_hooks, hook, prepend=prepend)

    def register_backward_hook(self, hook: Callable[..., Any]) -> NoReturn:
        raise NotImplementedError(
            "this kind of hook sees the gradients of PyTorch's own last kernel in a module; "
            "use register_full_backward_hook"
        )

    def compile(self, *, disable: bool = False, **options: Any) -> None:
        """Compile this module's calls from now on. It takes the options of `tg.compile`."""
        settings = settings_for(**options)
        self._compiled_call = None if disable else Compiled(self._call_impl, settings)

    def _compiled_twin(self, settings: Settings) -> Self:
        """What `tg.compile` returns for this module."""
        return compiled_module(self, settings)

    # Attributes

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        for registry in _REGISTRIES:
            if name in own.get(registry, ()):
                return own[registry][name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if isinstance(value, Parameter) or name in own.get("_parameters", ()):
            self._register("_parameters", name, value, Parameter)
        elif isinstance(value, Module) or name in own.get("_modules", ()):
            self._register("_modules", name, value, Module)
        elif isinstance(value, Buffer):
            own.pop(name, None)
            self.register_buffer(name, value.detach(), value.persistent)
        elif name in own.get("_buffers", ()):
            self._register("_buffers", name, value, Tensor)
        else:
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        if not hasattr(self, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        for names in vars(self), self._parameters, self._buffers, self._modules:
            names.pop(name, None)
        self._non_persistent_buffers_set.discard(name)

    def _register(self, registry: str, name: str, value: object, kind: type) -> None:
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

    def _refuse_taken(self, name: str, registry: str) -> None:
        if name not in vars(self).get(registry, ()) and hasattr(self, name):
            raise KeyError(f"the attribute {name!r} exists already; choose another name")

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._refuse_taken(name, "_parameters")
        self._register("_parameters", name, param, Parameter)

    def add_module(self, name: str, module: "Module | None") -> None:
        self._refuse_taken(name, "_modules")
        self._register("_modules", name, module, Module)

    def register_module(self, name: str, module: "Module | None") -> None:
        self.add_module(name, module)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """State that is not learned. It moves with the module and, if `persistent`, is saved."""
        self._refuse_taken(name, "_buffers")
        self._register("_buffers", name, tensor, Tensor)
        if tensor is not None and not thread.in_model:
            host.keep_as_state(tensor)
        if persistent:
            self._non_persistent_buffers_set.discard(name)
        else:
            self._non_persistent_buffers_set.add(name)

    # The tree

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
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
                yield path, module
                children = reversed(module._modules.items())
                waiting += [(_joined(path, name), m) for name, m in children if m is not None]

    def modules(self) -> Iterator["Module"]:
        return (module for _, module in self.named_modules())

    def get_submodule(self, target: str) -> "Module":
        """The module with the dotted name `target`."""
        found = dict(self.named_modules(remove_duplicate=False))
        if target not in found:
            raise AttributeError(f"{type(self).__name__} has no module {target!r}")
        return found[target]

    def set_submodule(self, target: str, module: "Module", strict: bool = False) -> None:
        """Put `module` at the dotted name `target`. If `strict`, one must be there already."""
        if strict:
            self.get_submodule(target)
        path, _, name = target.rpartition(".")
        self.get_submodule(path).add_module(name, module)

    def _member(self, registry: str, target: str) -> Any:
        path, _, name = target.rpartition(".")
        if (member := vars(self.get_submodule(path))[registry].get(name)) is None:
            raise AttributeError(f"{target!r} is none of {type(self).__name__}'s {registry[1:]}")
        return member

    def get_parameter(self, target: str) -> Parameter:
        parameter: Parameter = self._member("_parameters", target)
        return parameter

    def get_buffer(self, target: str) -> Tensor:
        buffer: Tensor = self._member("_buffers", target)
        return buffer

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

    # Modes and devices

    def train(self, mode: bool = True) -> Self:
        if not isinstance(mode, bool):
            raise TypeError(f"train() takes True or False, not {mode!r}")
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
        memory_format: hints.memory_format | None = None,
    ) -> Self:
        """Move all state, and convert its floats, in place, so that an optimizer stays valid."""
        hints.check_format(memory_format)
        target, dtype = destination(targets, device, dtype)
        self._apply(_Conversion(target, dtype and state_dtype(dtype)))
        if memory_format is not None:
            self._apply(lambda x: x.to(memory_format=memory_format) if x.ndim in (4, 5) else x)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Replace each parameter's and buffer's data with `fn` of it. Subclasses may extend it."""
        if recurse:
            for child in self.children():
                child._apply(fn)
        for state in *self.parameters(recurse=False), *self.buffers(recurse=False):
            if isinstance(fn, _Conversion):
                host.move_in_place(Tensor, state, *fn.destination(state))
                continue
            with no_grad():
                for each in [state] if state.grad is None else [state, state.grad]:
                    each.data = fn(each)
            host.keep_as_state(state)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: str | int | None = None) -> Self:
        return self.to(cuda_name(device))

    def float(self) -> Self:
        return self.to(DType.float32)

    def double(self) -> Self:
        return self.to(DType.float64)

    def half(self) -> Self:
        return self.to(DType.float16)

    def bfloat16(self) -> Self:
        return self.to(DType.bfloat16)

    # Saving and loading

    def _state_hooks(self, name: str) -> Hooks:
        """The hooks of this kind. Their dict is made on first use, since few modules have any."""
        hooks: Hooks = vars(self).setdefault(name, {})
        return hooks

    def _call_state_hooks(self, name: str, *arguments: Any) -> None:
        for hook in list(vars(self).get(name, {}).values()):
            if hook(self, *arguments) is not None and name.endswith("post_hooks"):
                raise RuntimeError("this hook must change its arguments in place, and return None")

    def register_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(module, prefix, keep_vars)`"""
        return RemovableHandle(self._state_hooks("_state_dict_pre_hooks"), hook)

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(module, state_dict, prefix, metadata)` may change the state in place."""
        return RemovableHandle(self._state_hooks("_state_dict_post_hooks"), hook)

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook` gets the module, and the arguments of `_load_from_state_dict`."""
        return RemovableHandle(self._state_hooks("_load_state_dict_pre_hooks"), hook)

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(module, incompatible_keys)` may change those in place."""
        return RemovableHandle(self._state_hooks("_load_state_dict_post_hooks"), hook)

    def _own_state(self) -> dict[str, Tensor]:
        members = *self._parameters.items(), *self._buffers.items()
        unsaved = self._non_persistent_buffers_set
        return {name: x for name, x in members if x is not None and name not in unsaved}

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for name, state in self._own_state().items():
            destination[prefix + name] = state if keep_vars else state.detach()
        if hasattr(type(self), "get_extra_state"):
            destination[prefix + _EXTRA] = self.get_extra_state()

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Parameters and persistent buffers, not copied: they follow later training."""
        destination = {} if destination is None else destination
        self._call_state_hooks("_state_dict_pre_hooks", prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(
                    destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars
                )
        self._call_state_hooks("_state_dict_post_hooks", destination, prefix, {})
        return destination

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own state, and add any problems to the three lists.

        If the metadata has a list `deferred`, the loads are appended to it instead of being run.
        """
        own: dict[str, Any] = self._own_state()
        loads: list[Callable[[], object]] = []
        for name, state in own.items():
            if (key := prefix + name) not in state_dict:
                if name != "num_batches_tracked":  # PyTorch's older files lack it.
                    missing_keys.append(key)
                continue
            given = state_dict[key]
            array: Array | Tensor
            load: Callable[[], object]
            if local_metadata.get("assign_to_params_buffers"):
                array = factories.as_tensor(given)
                load = functools.partial(self._assign_state, name, array)
            else:
                array = given._values() if isinstance(given, Tensor) else np.asarray(given)
                load = functools.partial(state._load, array)
            if array.shape == state.shape:
                loads.append(load)
            else:
                error_msgs.append(
                    f"{key} has shape {list(array.shape)}, and the model needs {list(state.shape)}"
                )
        if hasattr(type(self), "set_extra_state"):
            own[_EXTRA] = None
            if prefix + _EXTRA in state_dict:
                loads.append(functools.partial(self.set_extra_state, state_dict[prefix + _EXTRA]))
            else:
                missing_keys.append(prefix + _EXTRA)
        for key in (key for key in state_dict if key.startswith(prefix)):
            name, dot, _ = key.removeprefix(prefix).partition(".")
            is_known = self._modules.get(name) is not None if dot else name in own
            if not is_known:
                unexpected_keys.append(key)
        if "deferred" in local_metadata:
            local_metadata["deferred"] += loads
        else:
            for load in loads:
                load()

    def _assign_state(self, name: str, tensor: Tensor) -> None:
        if (own := self._parameters.get(name)) is not None:
            tensor = tensor if isinstance(tensor, Parameter) else Parameter(tensor, False)
            tensor.requires_grad = own.requires_grad
        setattr(self, name, tensor)

    def _load_tree(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        self._call_state_hooks("_load_state_dict_pre_hooks", state, prefix, *arguments)
        self._load_from_state_dict(state, prefix, *arguments)
        for name, child in self._modules.items():
            if child is not None:
                start = f"{prefix}{name}."
                own = {key: value for key, value in state.items() if key.startswith(start)}
                child._load_tree(own, start, *arguments)
        _, _, missing, unexpected, _ = arguments
        self._call_state_hooks("_load_state_dict_post_hooks", IncompatibleKeys(missing, unexpected))

    def load_state_dict(
        self, state_dict: Mapping[str, Tensor | Array], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy tensors or NumPy arrays into the module or, with `assign`, make them its state.

        After an error nothing has changed, unless a module overrides `_load_from_state_dict` or has
        a load post-hook: those must see each value loaded at once.
        """
        built_in = Module._load_from_state_dict
        can_defer = all(
            type(each)._load_from_state_dict is built_in
            and not vars(each).get("_load_state_dict_post_hooks")
            for each in self.modules()
        )
        metadata: dict[str, Any] = {"deferred": []} if can_defer else {}
        metadata["assign_to_params_buffers"] = assign
        keys, problems = IncompatibleKeys([], []), list[str]()
        state = {str(key): value for key, value in state_dict.items()}
        self._load_tree(state, "", metadata, True, *keys, problems)
        for kind, names in zip(("missing", "unexpected"), keys, strict=True):
            if strict and names:
                problems.append(f"{kind} keys (strict=False skips them): {names}")
        if problems:
            raise RuntimeError(f"cannot load into {type(self).__name__}: {'; '.join(problems)}")
        for load in metadata.get("deferred", ()):
            load()
        return keys

    # Description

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
        names = [name for name in names if not isinstance(getattr(self, name), Tensor)]
        settings = [f"{name}={getattr(self, name)!r}" for name in names]
        if "bias" in self._parameters:
            settings.append(f"bias={self.bias is not None}")
        return ", ".join(settings)
