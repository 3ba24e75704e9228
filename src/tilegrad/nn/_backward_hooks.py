"""Hooks on the gradients of a module's inputs and outputs."""

from collections.abc import Callable, Sequence
from typing import Any

from tilegrad._tensor.tensor import Tensor
from tilegrad.autograd import Function

Gradients = tuple[Tensor | None, ...]


class _Intercept(Function):
    """Its arguments as they are. Their gradients pass through `intercept` together.

    Those that are missing are zeros if it `fills` them in.
    """

    @staticmethod
    def forward(
        ctx: Any, intercept: Callable[[Gradients], Gradients], fills: bool, *things: Any
    ) -> Any:
        ctx.intercept = intercept
        ctx.set_materialize_grads(fills)
        ctx.mark_non_differentiable(*(x for x in things if not _requires_grad(x)))
        return things

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, None, *ctx.intercept(gradients)


def _requires_grad(thing: object) -> bool:
    return isinstance(thing, Tensor) and thing.requires_grad


def _replaced(gradients: Gradients, changed: Sequence[Tensor | None] | None) -> Gradients:
    if changed is not None and len(changed) != len(gradients):
        raise RuntimeError(
            f"a backward hook got {len(gradients)} gradients, and returned {len(changed)}"
        )
    return gradients if changed is None else tuple(changed)


class BackwardHooks:
    """Those of one call of a module."""

    def __init__(
        self,
        module: object,
        pre_hooks: Sequence[Callable[..., Any]],
        hooks: Sequence[Callable[..., Any]],
    ) -> None:
        self._module, self._pre_hooks, self._hooks = module, pre_hooks, hooks
        self._of_outputs: Gradients | None = None
        self._untracked_inputs: int | None = None

    def on_inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not any(map(_requires_grad, args)):
            self._untracked_inputs = len(args)
            return args
        return tuple(_Intercept.apply(self._after, True, *args))

    def on_output(self, output: Any) -> Any:
        if isinstance(output, tuple):
            things = _Intercept.apply(self._before, False, *output)
            return getattr(type(output), "_make", tuple)(things)
        return _Intercept.apply(self._before, False, output)[0]

    def _before(self, gradients: Gradients) -> Gradients:
        for hook in self._pre_hooks:
            gradients = _replaced(gradients, hook(self._module, gradients))
        self._of_outputs = gradients
        count = self._untracked_inputs
        if count is not None and any(each is not None for each in self._after((None,) * count)):
            raise RuntimeError("a backward hook returned a gradient, but no input requires one")
        return gradients

    def _after(self, gradients: Gradients) -> Gradients:
        of_outputs, self._of_outputs = self._of_outputs, None
        for hook in self._hooks if of_outputs is not None else ():
            gradients = _replaced(gradients, hook(self._module, gradients, of_outputs))
        return gradients
