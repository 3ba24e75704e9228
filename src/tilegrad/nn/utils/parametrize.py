"""Parameters and buffers that are computed from others whenever they are read."""

import functools
from typing import Any, TypeVar

from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.tensor import Tensor, checked_tensor
from tilegrad.nn._containers import ModuleDict, ModuleList
from tilegrad.nn._module import Module
from tilegrad.nn._parameter import Parameter

__all__ = ["is_parametrized", "register_parametrization", "remove_parametrizations"]

M = TypeVar("M", bound=Module)


def _inverted(parametrization: Module, value: Any) -> Any:
    with no_grad():
        if hasattr(parametrization, "right_inverse"):
            return parametrization.right_inverse(value)
    return value


class ParametrizationList(ModuleList):
    """Its modules are applied in turn to `original`, or to `original0`, `original1` and so on."""

    def __init__(self, first: Module, tensor: Tensor) -> None:
        super().__init__([first])
        parts = _inverted(first, tensor)
        if isinstance(parts, Tensor):
            tensor.data = parts  # The parameter stays the one that an optimizer may hold.
            originals = {"original": tensor}
        else:
            originals = {
                f"original{n}": Parameter(x.detach(), tensor.requires_grad)
                if isinstance(tensor, Parameter)
                else x
                for n, x in enumerate(parts)
            }
        self._names = tuple(originals)
        for name, original in originals.items():
            _register(self, name, original)

    def forward(self) -> Tensor:
        first, *others = self
        value = first(*[getattr(self, name) for name in self._names])
        for parametrization in others:
            value = parametrization(value)
        return checked_tensor(value)

    def right_inverse(self, value: Any) -> None:
        """Set the originals so that they give `value`."""
        for parametrization in reversed(list(self)):
            if not hasattr(parametrization, "right_inverse"):
                raise RuntimeError(
                    f"to assign, give {type(parametrization).__name__} a right_inverse"
                )
            value = _inverted(parametrization, value)
        with no_grad():
            parts = [value] if isinstance(value, Tensor) else value
            for name, part in zip(self._names, parts, strict=True):
                getattr(self, name).copy_(part)


def _register(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def _computed(name: str) -> property:
    return property(
        lambda self: self.parametrizations[name](),
        lambda self, value: self.parametrizations[name].right_inverse(value),
    )


@functools.lru_cache(maxsize=128)
def _class_with(plain: type, names: tuple[str, ...]) -> type:
    members = {"_plain_class": plain, **{name: _computed(name) for name in names}}
    return type(f"Parametrized{plain.__name__}", (plain,), members) if names else plain


def _update_class(module: Module) -> None:
    """Give the module a property for each of its parametrized names."""
    plain = vars(type(module)).get("_plain_class", type(module))
    module.__class__ = _class_with(plain, tuple(module.parametrizations))


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    known = module._modules.get("parametrizations")
    return isinstance(known, ModuleDict) and (tensor_name is None or tensor_name in known)


def register_parametrization(
    module: M, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> M:
    """From now on, `module`.`tensor_name` is `parametrization` of what it was.

    Unless `unsafe`, that must keep the tensor's shape and type.
    """
    parametrization.train(module.training)
    is_first = not is_parametrized(module, tensor_name)
    if is_first and tensor_name not in module._parameters | module._buffers:
        raise ValueError(f"{type(module).__name__} has no parameter or buffer {tensor_name!r}")
    before = checked_tensor(getattr(module, tensor_name))
    shape, dtype = before.shape, before.dtype
    chain = ParametrizationList(parametrization, before) if is_first else None
    if not unsafe:
        after = parametrization(before) if chain is None else chain()
        if (after.shape, after.dtype) != (shape, dtype):
            raise ValueError(
                f"the parametrization turns {list(shape)} {dtype} into {list(after.shape)} "
                f"{after.dtype}; if that is meant, give unsafe=True"
            )
    if chain is None:
        module.parametrizations[tensor_name].append(parametrization)
        return module
    delattr(module, tensor_name)
    if not is_parametrized(module):
        module.add_module("parametrizations", ModuleDict())
    module.parametrizations[tensor_name] = chain
    _update_class(module)
    return module


def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    """Make it a plain tensor again: with its present value, or else with the original's."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{tensor_name!r} of this {type(module).__name__} is not parametrized")
    chain = module.parametrizations[tensor_name]
    if hasattr(chain, "original"):
        tensor = chain.original
        if leave_parametrized:
            tensor.data = chain().detach()
    elif leave_parametrized:
        value = chain().detach()
        is_learned = isinstance(chain.original0, Parameter)
        tensor = Parameter(value, chain.original0.requires_grad) if is_learned else value
    else:
        raise ValueError(f"{tensor_name!r} has several originals, so leave_parametrized must hold")
    del module.parametrizations[tensor_name]
    _update_class(module)
    if not module.parametrizations:
        del module.parametrizations
    _register(module, tensor_name, tensor)
    return module
