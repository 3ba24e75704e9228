"""Functions whose backward pass is the user's own Python."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from tilegrad._tensor.autograd import custom
from tilegrad._tensor.autograd.custom import FunctionCtx
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.tensor import Tensor

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


class Function:
    """Define the static methods `forward(ctx, ...)` and `backward(ctx, *gradients)`; call `apply`.

    `backward` gets a gradient for each result, and returns one or None for each argument. With a
    static `setup_context(ctx, inputs, output)`, `forward` takes no `ctx`.
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a Function needs a static method forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        raise NotImplementedError("this Function's forward takes the context itself")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError("to be differentiated, a Function needs a static method backward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"call {type(self).__name__}.apply(...), and not an instance")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        has_setup = cls.setup_context is not Function.setup_context
        if has_setup:
            bound = inspect.signature(cls.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        if kwargs:
            raise TypeError(f"{cls.__name__}.apply takes its arguments by position")
        ctx = FunctionCtx(tuple(isinstance(x, Tensor) and x.requires_grad for x in args))
        with no_grad():
            output = cls.forward(*args) if has_setup else cls.forward(ctx, *args)
            if has_setup:
                cls.setup_context(ctx, args, output)
        return custom.attached(Tensor, cls.__name__, cls.backward, ctx, args, output)


class _NoSecondDerivative(Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Any) -> Any:
        return tensors[:count]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError("a function that is marked once_differentiable was differentiated twice")


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a `backward` that cannot be differentiated in its turn. Trying that is then an error."""

    @functools.wraps(backward)
    def guarded(ctx: Any, *gradients: Any) -> Any:
        with no_grad():
            found = backward(ctx, *gradients)
        found = found if isinstance(found, tuple) else (found,)
        return _NoSecondDerivative.apply(len(found), *found, *gradients)

    return guarded
