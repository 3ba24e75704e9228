"""Schedules that repeat."""

import math
from collections.abc import Callable, Sequence
from typing import final

from tilegrad.optim._optimizer import Optimizer
from tilegrad.optim._scheduler import (
    LRScheduler,
    check_has_momentum,
    cosine,
    per_group,
    set_momentum,
)


@final
class CosineAnnealingWarmRestarts(LRScheduler):
    """Half cosines down to `eta_min`. The first has `T_0` steps, and each `T_mult` times more."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        if not (isinstance(T_0, int) and isinstance(T_mult, int) and min(T_0, T_mult) >= 1):
            raise ValueError(f"T_0 and T_mult are whole numbers from 1 up, not {T_0} and {T_mult}")
        self.T_0, self.T_i, self.T_mult, self.eta_min = T_0, T_0, T_mult, eta_min
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        share = cosine(self.T_cur / self.T_i)
        return [self.eta_min + (base - self.eta_min) * share for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Go to the next epoch, or to the one given, which may be a fraction."""
        if epoch is None:
            self.T_cur += 1
            if self.T_cur >= self.T_i:  # Like PyTorch, restart only once, even after resuming.
                self.T_cur, self.T_i = self.T_cur % self.T_i, self.T_i * self.T_mult
        elif epoch < 0:
            raise ValueError(f"an epoch cannot be negative, as {epoch} is")
        else:
            self.T_cur = epoch % self.T_0 if self.T_mult == 1 else epoch
            self.T_i, self.last_epoch = self.T_0, math.floor(epoch) - 1
            while self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        super().step()

    def _restart(self) -> None:
        self._step_count = 0
        self.step(0)


@final
class CyclicLR(LRScheduler):
    """The rate goes up and down in straight lines, and the momentum the other way."""

    _UNSAVED = (*LRScheduler._UNSAVED, "_scale_fn")

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | Sequence[float],
        max_lr: float | Sequence[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        if scale_fn is None and mode not in ("triangular", "triangular2", "exp_range"):
            raise ValueError(f"mode is 'triangular', 'triangular2' or 'exp_range', not {mode!r}")
        if cycle_momentum:
            check_has_momentum(optimizer)
        step_size_down = step_size_up if step_size_down is None else step_size_down
        self.total_size = step_size_up + step_size_down
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self.scale_mode, self._scale_fn = mode, gamma, scale_mode, scale_fn
        self.cycle_momentum, self.max_lrs = cycle_momentum, per_group("max_lr", max_lr, optimizer)
        self.base_momentums = per_group("base_momentum", base_momentum, optimizer)
        self.max_momentums = per_group("max_momentum", max_momentum, optimizer)
        lowest = per_group("base_lr", base_lr, optimizer)
        if last_epoch == -1:
            settings = lowest, self.base_momentums, self.max_momentums
            for group, lr, low, high in zip(optimizer.param_groups, *settings, strict=True):
                group["lr"] = lr
                if cycle_momentum:  # As in PyTorch, a OneCycleLR of this optimizer reads these too.
                    group.update(base_momentum=low, max_momentum=high)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = lowest

    def _height(self) -> float:
        """From 0 at the start of a cycle, to at most 1."""
        finished, place = divmod(self.last_epoch / self.total_size, 1)
        up = self.step_ratio
        height = place / up if place <= up else (1 - place) / (1 - up)
        if self._scale_fn is not None:
            by_cycle = self.scale_mode == "cycle"
            return height * self._scale_fn(int(finished) + 1 if by_cycle else self.last_epoch)
        if self.mode == "exp_range":
            return height * self.gamma**self.last_epoch
        return height * math.pow(0.5, finished) if self.mode == "triangular2" else height

    def get_lr(self) -> list[float]:
        height, pairs = self._height(), zip(self.base_lrs, self.max_lrs, strict=True)
        return [low + (high - low) * height for low, high in pairs]

    def step(self) -> None:
        super().step()
        if self.cycle_momentum:
            groups = self.optimizer.param_groups
            for group, low, high in zip(
                groups, self.base_momentums, self.max_momentums, strict=True
            ):
                set_momentum(group, high - (high - low) * self._height())
