"""The schedule that lowers the rate when a metric stops improving."""

import math
from collections.abc import Sequence
from typing import Literal, SupportsFloat, final

from tilegrad.optim._optimizer import Optimizer
from tilegrad.optim._scheduler import LRScheduler, per_group


@final
class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` after more than `patience` steps without progress."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Literal["min", "max"] = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        if factor >= 1 or mode not in ("min", "max") or threshold_mode not in ("rel", "abs"):
            raise ValueError(
                "factor must be below 1, mode 'min' or 'max', and threshold_mode 'rel' or 'abs'"
            )
        self.optimizer, self.mode, self.factor, self.patience = optimizer, mode, factor, patience
        self.threshold, self.threshold_mode, self.eps = threshold, threshold_mode, eps
        self.min_lrs: list[float] = per_group("min_lr", min_lr, optimizer)
        self.default_min_lr = None if isinstance(min_lr, Sequence) else min_lr
        self.cooldown, self.cooldown_counter = cooldown, 0
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = 0
        self._last_lr = self._scaled(1)

    def _improves(self, value: float) -> bool:
        step = self.threshold if self.mode == "max" else -self.threshold
        bar = self.best * (1 + step) if self.threshold_mode == "rel" else self.best + step
        return value > bar if self.mode == "max" else value < bar

    def get_lr(self) -> list[float]:
        """The rates after a reduction. One that would fall by no more than `eps` stays."""
        if self.default_min_lr is not None:  # It also holds for groups that were added since.
            added = len(self.optimizer.param_groups) - len(self.min_lrs)
            self.min_lrs += [self.default_min_lr] * added
        lowered = map(max, self._scaled(self.factor), self.min_lrs)
        pairs = zip(self._scaled(1), lowered, strict=True)
        return [new if old - new > self.eps else old for old, new in pairs]

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._improves(value := float(metrics)):
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
                group["lr"] = lr
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self._last_lr = self._scaled(1)
