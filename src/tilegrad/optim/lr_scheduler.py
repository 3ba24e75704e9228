"""Learning-rate schedules. Step them between the calls of a compiled function."""

import copy
import types
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, final

from tilegrad.optim._cycles import CosineAnnealingWarmRestarts, CyclicLR
from tilegrad.optim._one_cycle import OneCycleLR
from tilegrad.optim._optimizer import Optimizer
from tilegrad.optim._plateau import ReduceLROnPlateau
from tilegrad.optim._scheduler import LRScheduler, cosine, per_group
from tilegrad.optim._sequence import ChainedScheduler, SequentialLR

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


class _WithClosedForm(LRScheduler):
    """It scales the current rates, but takes over from another schedule with its initial ones."""

    def _take_over(self) -> None:
        self._set_rates(self.base_lrs)
        self._restart()


@final
class StepLR(_WithClosedForm):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        if step_size < 1:
            raise ValueError(f"step_size must be at least 1, not {step_size}")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return self._scaled(self.gamma if due else 1)


@final
class MultiStepLR(_WithClosedForm):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = dict(Counter(milestones)), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma ** self.milestones.get(self.last_epoch, 0))


@final
class ExponentialLR(_WithClosedForm):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma if self._step_count > 1 else 1)


@final
class LinearLR(_WithClosedForm):
    """Scales the rate by a factor that moves evenly between two values."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError("start_factor and end_factor lie from 0 to 1, and the first is not 0")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._scaled(self.start_factor)
        if self._step_count == 1 or self.last_epoch > self.total_iters:
            return self._scaled(1)
        slope = (self.end_factor - self.start_factor) / self.total_iters
        return self._scaled(1 + slope / (self.start_factor + slope * (self.last_epoch - 1)))


@final
class CosineAnnealingLR(_WithClosedForm):
    """Lowers the rate to `eta_min` along half a cosine of `T_max` steps."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if T_max <= 0:
            raise ValueError(f"T_max must be positive, not {T_max}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        rates, floor = self._scaled(1), self.eta_min
        if self._step_count == 1:
            return rates
        before, now = (cosine(step / self.T_max) for step in (self.last_epoch - 1, self.last_epoch))
        if (self.last_epoch - 1) % (2 * self.T_max) == self.T_max:  # `before` is zero.
            pairs = zip(rates, self.base_lrs, strict=True)
            return [lr + (base - floor) * now for lr, base in pairs]
        return [floor + (lr - floor) * now / before for lr in rates]


@final
class ConstantLR(_WithClosedForm):
    """Scales the rate by `factor` for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 < factor <= 1:
            raise ValueError(f"factor must be above 0 and at most 1, not {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._scaled(self.factor)
        return self._scaled(1 / self.factor if self.last_epoch == self.total_iters else 1)

    def _take_over(self) -> None:
        super()._take_over()
        if not self.total_iters:
            self._set_rates(self.base_lrs)


@final
class PolynomialLR(_WithClosedForm):
    """Lowers the rate to zero in `total_iters` steps, as a `power` of the share that is left."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        left = self.total_iters - self.last_epoch
        stays = self._step_count == 1 or left < 0
        return self._scaled(1 if stays else (left / (left + 1)) ** self.power)


class _ByFunctions(LRScheduler):
    """A schedule with a function of the step for each group."""

    _UNSAVED = (*LRScheduler._UNSAVED, "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = per_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        """It holds the attributes of callable objects, and None for plain functions."""
        attributes = [
            None if isinstance(each, types.FunctionType) else getattr(each, "__dict__", None)
            for each in self.lr_lambdas
        ]
        return {**super().state_dict(), "lr_lambdas": copy.deepcopy(attributes)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict({k: x for k, x in state_dict.items() if k not in self._UNSAVED})
        for function, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            if attributes:
                vars(function).update(copy.deepcopy(attributes))


@final
class LambdaLR(_ByFunctions):
    """Sets the rate to the initial one times `lr_lambda(step)`."""

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * factor(self.last_epoch) for base, factor in pairs]


@final
class MultiplicativeLR(_ByFunctions):
    """Multiplies the rate by `lr_lambda(step)` at every step."""

    def get_lr(self) -> list[float]:
        if self._step_count == 1:
            return self._scaled(1)
        pairs = zip(self._scaled(1), self.lr_lambdas, strict=True)
        return [lr * factor(self.last_epoch) for lr, factor in pairs]

    def _take_over(self) -> None:
        """As in PyTorch, it goes on from the current rates, times `lr_lambda(0)`."""
        self.last_epoch = -1
        self.step()
