"""Module: a tree of layers, with their parameters and buffers."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from tilegrad._graph.dtypes import Array, DType
from tilegrad._runtime.trace import refuse_while_tracing
from tilegrad._tensor.devices import cuda_name
from tilegrad._tensor.tensor import Tensor, destination
from tilegrad.nn._members import Members
from tilegrad.nn._parameter import Parameter, check_state_dtype


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class Module(Members):
    """Subclass it, assign parameters and modules as attributes, and define `forward`."""

    training: bool

    def __init__(self) -> None:
        super().__init__()
        vars(self)["training"] = True

    def _undefined_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} cannot be called: define its forward()")

    forward: Callable[..., Any] = _undefined_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._join_trace()
        return self._forward_between_hooks(args, kwargs)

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

    def cuda(self, device: str | int | None = None) -> Self:
        return self.to(cuda_name(device))

    def float(self) -> Self:
        """Weights are float32 already."""
        return self

    def _named_state(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        for path, module in self.named_modules(remove_duplicate=False):
            if hasattr(module, "get_extra_state") or (
                module is not self and type(module).state_dict is not Module.state_dict
            ):
                raise NotImplementedError(
                    f"{type(module).__name__}'s own state_dict or get_extra_state would not be "
                    "called; keep its state in buffers"
                )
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
