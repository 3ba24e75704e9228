"""A module's forward and backward hooks: adding them, and calling the module with them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilegrad._runtime.tape import thread
from tilegrad._tensor.autograd.hooks import Hooks, RemovableHandle
from tilegrad._tensor.tensor import Tensor
from tilegrad.autograd import Function

Gradients = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class _WithKeywords:
    """A forward hook that is also given the call's keyword arguments."""

    hook: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.hook(*arguments)


def add_hook(
    hooks: Hooks, hook: Any, *, prepend: bool, with_kwargs: bool = False
) -> RemovableHandle:
    earlier = list(hooks)
    handle = RemovableHandle(hooks, _WithKeywords(hook) if with_kwargs else hook)
    if prepend:
        for key in earlier:
            hooks[key] = hooks.pop(key)
    return handle


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`module.forward(*args, **kwargs)`, between the module's hooks."""
    has_backward_hooks = module._backward_hooks or module._backward_pre_hooks
    for hook in list(module._forward_pre_hooks.values()):
        if isinstance(hook, _WithKeywords):
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    backward = None
    if has_backward_hooks and thread.grad_enabled:
        hooks = list(module._backward_pre_hooks.values()), list(module._backward_hooks.values())
        backward = _BackwardHooks(module, *hooks)
        args = backward.on_inputs(args)
    output = module.forward(*args, **kwargs)
    for hook in list(module._forward_hooks.values()):
        if isinstance(hook, _WithKeywords):
            changed = hook(module, args, kwargs, output)
        else:
            changed = hook(module, args, output)
        output = output if changed is None else changed
    return output if backward is None else backward.on_output(output)


class _Intercept(Function):
    """The identity, whose gradients all pass through one call of `intercept`.

    With `materialize`, missing gradients are zeros instead of None.
    """

    @staticmethod
    def forward(
        ctx: Any, intercept: Callable[[Gradients], Gradients], materialize: bool, *values: Any
    ) -> Any:
        ctx.intercept = intercept
        ctx.set_materialize_grads(materialize)
        ctx.mark_non_differentiable(*(x for x in values if not _requires_grad(x)))
        return values

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, None, *ctx.intercept(gradients)


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _replaced(gradients: Gradients, changed: Sequence[Tensor | None] | None) -> Gradients:
    if changed is not None and len(changed) != len(gradients):
        raise RuntimeError(
            f"a backward hook got {len(gradients)} gradients, and returned {len(changed)}"
        )
    return gradients if changed is None else tuple(changed)


class _BackwardHooks:
    """Runs the backward hooks for one call of a module."""

    def __init__(
        self,
        module: object,
        pre_hooks: Sequence[Callable[..., Any]],
        hooks: Sequence[Callable[..., Any]],
    ) -> None:
        self._module, self._pre_hooks, self._hooks = module, pre_hooks, hooks
        self._output_gradients: Gradients | None = None
        self._untracked_inputs: int | None = None

    def on_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not any(map(_requires_grad, args)):
            self._untracked_inputs = len(args)
            return args
        return tuple(_Intercept.apply(self._on_input_gradients, True, *args))

    def on_output(self, output: Any) -> Any:
        if isinstance(output, tuple):
            values = _Intercept.apply(self._on_output_gradients, False, *output)
            return getattr(type(output), "_make", tuple)(values)
        return _Intercept.apply(self._on_output_gradients, False, output)[0]

    def _on_output_gradients(self, gradients: Gradients) -> Gradients:
        for hook in self._pre_hooks:
            gradients = _replaced(gradients, hook(self._module, gradients))
        self._output_gradients = gradients
        count = self._untracked_inputs
        if count is not None:  # No gradient will reach the inputs, so their hooks run now.
            returned = self._on_input_gradients((None,) * count)
            if any(each is not None for each in returned):
                raise RuntimeError("a backward hook returned a gradient, but no input requires one")
        return gradients

    def _on_input_gradients(self, gradients: Gradients) -> Gradients:
        output_gradients, self._output_gradients = self._output_gradients, None
        if output_gradients is None:
            return gradients
        for hook in self._hooks:
            gradients = _replaced(gradients, hook(self._module, gradients, output_gradients))
        return gradients
