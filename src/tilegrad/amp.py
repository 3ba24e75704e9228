"""Mixed precision in plain loops: `autocast`, and the scaling of the loss that float16 needs."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tilegrad._graph.dtypes import DType
from tilegrad._missing import explaining as _explaining
from tilegrad._runtime.tape import needs_python, thread
from tilegrad._tensor.autograd.scaling import Growth, LossScale
from tilegrad._tensor.modes import autocast, is_autocast_enabled, no_grad
from tilegrad._tensor.tensor import Tensor, assign
from tilegrad.optim._fused import FusedOptimizer
from tilegrad.optim._optimizer import Optimizer

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]

_SETTINGS = "growth_factor", "backoff_factor", "growth_interval"
"""The keys of a scaler's state for the fields of `Growth`."""


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: DType | None = None
) -> Callable[..., Any]:
    """Decorates a Function's `forward`, and notes its precision for `custom_bwd`.

    Under autocast, `cast_inputs` converts float arguments to that type, and turns autocast off.
    """
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    def converted(thing: Any) -> Any:
        if type(thing) in (list, tuple):
            return type(thing)(map(converted, thing))
        is_float = isinstance(thing, Tensor) and thing.is_floating_point()
        return thing.to(cast_inputs) if is_float and thing.dtype is not DType.float64 else thing

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any) -> Any:
        keeps_precision = cast_inputs is None or not is_autocast_enabled()
        ctx._autocast = thread.precision.operands, keeps_precision and is_autocast_enabled()
        if keeps_precision:
            return fwd(ctx, *args)
        with autocast(device_type, enabled=False):
            return fwd(ctx, *converted(args))

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Callable[..., Any]:
    """Decorates a Function's `backward`, which then runs in the precision of its `forward`."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *gradients: Any) -> Any:
        with autocast(device_type, *ctx._autocast):
            return bwd(ctx, *gradients)

    return backward


class GradScaler:
    """Scales the loss, skips steps whose gradients overflowed, and keeps the scale just below that.

    Like `autocast` it applies on every device, whichever `device` names. With a built-in optimizer
    no value is read on the host. For any other, `step` reads whether to skip.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not isinstance(device, str):
            raise TypeError(f"GradScaler takes a device's type first, not {device!r}")
        if enabled and not growth_factor > 1 > backoff_factor:
            raise ValueError("growth_factor must be above 1, and backoff_factor below 1")
        self._enabled, self._scale = enabled, LossScale(Tensor, float(init_scale))
        self._growth = Growth(growth_factor, backoff_factor, growth_interval)
        self._overflowed: dict[int, Tensor | None] = {}
        self._stepped: set[int] = set()

    def scale(self, outputs: Any) -> Any:
        """A tensor, or a list or tuple of them, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            return self._scale.scaled(outputs)
        if not isinstance(outputs, list | tuple):
            raise TypeError(f"scale takes tensors, not {type(outputs).__name__}")
        return type(outputs)(map(self.scale, outputs))

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, for example to clip them."""
        if not self._enabled:
            return
        if id(optimizer) in self._overflowed:
            raise RuntimeError("this optimizer's gradients were already unscaled; call update()")
        parameters = (x for group in optimizer.param_groups for x in group["params"])
        gradients = [gradient for x in parameters if (gradient := x.grad) is not None]
        if any(each.dtype is DType.float16 for each in gradients):
            raise ValueError("float16 gradients cannot be unscaled; keep the weights in float32")
        with no_grad():
            self._overflowed[id(optimizer)] = self._scale.check(gradients) if gradients else None
            assign(*((x, self._scale.rescaled(x, is_up=False)) for x in gradients))

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """The optimizer's step on the unscaled gradients, unless one of them is not finite."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("a step with a closure cannot be scaled")
        if id(optimizer) in self._stepped:
            raise RuntimeError("this optimizer has already taken its step; call update()")
        if id(optimizer) not in self._overflowed:
            self.unscale_(optimizer)
        if (overflowed := self._overflowed[id(optimizer)]) is None:
            raise RuntimeError("the optimizer has no gradients; call scale(loss).backward() first")
        self._stepped.add(id(optimizer))
        has_built_in_step = getattr(optimizer.step, "__func__", None) is FusedOptimizer.step
        is_plain_call = not (args or kwargs or any(getattr(optimizer, "_step_hooks", ())))
        if isinstance(optimizer, FusedOptimizer) and has_built_in_step and is_plain_call:
            return optimizer._step_unless(overflowed)
        return None if overflowed.item() else optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End an iteration: lower the scale after an overflow, or raise it after many without."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._scale.load(float(new_scale), self._scale.read()[1])
        elif flags := [each for each in self._overflowed.values() if each is not None]:
            with no_grad():
                self._scale.update(self._scale.either(flags), self._growth)
        else:
            raise RuntimeError("update() follows step() or unscale_()")
        self._overflowed.clear()
        self._stepped.clear()

    def get_scale(self) -> float:
        needs_python("the loss scale is read")
        return self._scale.read()[0] if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._growth.factor

    def get_backoff_factor(self) -> float:
        return self._growth.backoff

    def get_growth_interval(self) -> int:
        return self._growth.interval

    def is_enabled(self) -> bool:
        return self._enabled

    def state_dict(self) -> dict[str, Any]:
        needs_python("the loss scale is read")
        if not self._enabled:
            return {}
        scale, streak = self._scale.read()
        settings = dict(zip(_SETTINGS, self._growth, strict=True))
        return {"scale": scale, **settings, "_growth_tracker": streak}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        needs_python("the loss scale is loaded")
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("the state is empty: it is that of a scaler which was not enabled")
        self._growth = Growth(*(state_dict[name] for name in _SETTINGS))
        self._scale.load(float(state_dict["scale"]), int(state_dict["_growth_tracker"]))


if not TYPE_CHECKING:
    __getattr__ = _explaining(__name__)
