"""Learning-rate schedules. Step them between the calls of a compiled function."""

import copy
import math
import types
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar, final

from tilegrad._runtime.trace import refuse_while_tracing
from tilegrad._trace.surroundings import Opaque
from tilegrad.optim._optimizer import Optimizer

__all__ = ["CosineAnnealingLR", "LRScheduler", "LambdaLR", "MultiStepLR", "OneCycleLR", "StepLR"]

_T = TypeVar("_T")


def _per_group(name: str, value: _T | Sequence[_T], optimizer: Optimizer) -> list[_T]:
    count = len(optimizer.param_groups)
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} values for {count} parameter groups")
    return list(value)


class LRScheduler(Opaque, ABC):
    """The base of all schedules. A subclass gives each group's rate at `last_epoch`."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"a scheduler needs an optimizer, not {type(optimizer).__name__}")
        for group in optimizer.param_groups:
            if last_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            elif "initial_lr" not in group:
                raise KeyError("to resume at last_epoch, load the optimizer's state_dict first")
        self.optimizer = optimizer
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch, self._step_count = last_epoch, 0
        self.step()

    @abstractmethod
    def get_lr(self) -> list[float]: ...

    def step(self) -> None:
        refuse_while_tracing("a scheduler steps", "Call its step() after the function returns.")
        self._step_count += 1
        self.last_epoch += 1
        self._last_lr = list(self.get_lr())
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr

    def get_last_lr(self) -> list[float]:
        refuse_while_tracing("a scheduler's rate is read", "Read it outside.")
        return list(self._last_lr)

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy({name: x for name, x in vars(self).items() if name != "optimizer"})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The rates in use are the optimizer's: load its state too."""
        vars(self).update(copy.deepcopy(dict(state_dict)))

    def _scaled(self, factor: float) -> list[float]:
        """Scaling the present rates lets schedules be chained."""
        return [group["lr"] * factor for group in self.optimizer.param_groups]


@final
class StepLR(LRScheduler):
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
class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = dict(Counter(map(int, milestones))), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma ** self.milestones.get(self.last_epoch, 0))


@final
class CosineAnnealingLR(LRScheduler):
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
        before, now = (
            _cosine(step / self.T_max) for step in (self.last_epoch - 1, self.last_epoch)
        )
        if (self.last_epoch - 1) % (2 * self.T_max) == self.T_max:  # No ratio leads up from zero.
            pairs = zip(rates, self.base_lrs, strict=True)
            return [lr + (base - floor) * now for lr, base in pairs]
        return [floor + (lr - floor) * now / before for lr in rates]


def _cosine(progress: float) -> float:
    """Falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


@final
class LambdaLR(LRScheduler):
    """Sets the rate to the initial one times `lr_lambda(step)`."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = _per_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * factor(self.last_epoch) for base, factor in pairs]

    def state_dict(self) -> dict[str, Any]:
        """Of callable objects it holds the attributes, and of functions nothing."""
        state = {name: x for name, x in vars(self).items() if name != "optimizer"}
        state["lr_lambdas"] = [
            None if isinstance(each, types.FunctionType) else getattr(each, "__dict__", None)
            for each in self.lr_lambdas
        ]
        return copy.deepcopy(state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        functions = self.lr_lambdas
        super().load_state_dict(state_dict)
        self.lr_lambdas = functions
        for function, attributes in zip(functions, state_dict["lr_lambdas"], strict=True):
            if attributes:
                vars(function).update(copy.deepcopy(attributes))


@final
class OneCycleLR(LRScheduler):
    """Raises the rate to `max_lr` and lowers it far below its start. Momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            total_steps = max(epochs or 0, 0) * (steps_per_epoch or 0)
        if total_steps < 1:
            raise ValueError("give a positive total_steps, or epochs and steps_per_epoch")
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must lie between 0 and 1, not {pct_start}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}")
        if cycle_momentum and not {"momentum", "betas"} & optimizer.defaults.keys():
            raise ValueError(
                f"{type(optimizer).__name__} has no momentum; give cycle_momentum=False"
            )
        self.total_steps, self._anneal_func_type = total_steps, anneal_strategy
        self.cycle_momentum, self.use_beta1 = cycle_momentum, "betas" in optimizer.defaults
        self._schedule_phases = _phases(pct_start * total_steps, total_steps, three_phase)

        peaks = _per_group("max_lr", max_lr, optimizer)
        lows = _per_group("base_momentum", base_momentum, optimizer)
        highs = _per_group("max_momentum", max_momentum, optimizer)
        if last_epoch == -1:
            for group, peak, low, high in zip(
                optimizer.param_groups, peaks, lows, highs, strict=True
            ):
                first = peak / div_factor
                group.update(initial_lr=first, max_lr=peak, min_lr=first / final_div_factor)
                if cycle_momentum:
                    group.update(max_momentum=high, base_momentum=low)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(
                f"the schedule has {self.total_steps} steps and was stepped {self.last_epoch} "
                "times; raise total_steps"
            )
        return self._annealed("lr")

    def step(self) -> None:
        super().step()
        if self.cycle_momentum:
            groups = self.optimizer.param_groups
            for group, momentum in zip(groups, self._annealed("momentum"), strict=True):
                if self.use_beta1:
                    group["betas"] = momentum, group["betas"][1]
                else:
                    group["momentum"] = momentum

    def _annealed(self, what: str) -> list[float]:
        begin = 0.0
        for phase in self._schedule_phases:
            if self.last_epoch <= phase["end_step"] or phase is self._schedule_phases[-1]:
                break
            begin = phase["end_step"]
        length = phase["end_step"] - begin
        progress = (self.last_epoch - begin) / length if length else 1
        left = _cosine(progress) if self._anneal_func_type == "cos" else 1 - progress
        start, end = phase[f"start_{what}"], phase[f"end_{what}"]
        return [x[end] + (x[start] - x[end]) * left for x in self.optimizer.param_groups]


def _phases(rise: float, total: int, three_phase: bool) -> list[dict[str, Any]]:
    """Each phase's last step, and the names of the group's settings that it moves between."""
    first, peak = ("initial_lr", "max_momentum"), ("max_lr", "base_momentum")
    stops = [(rise - 1, peak), *[(2 * rise - 2, first)] * three_phase]
    stops.append((total - 1, ("min_lr", "max_momentum")))
    phases, start = [], first
    for step, end in stops:
        rates = {"start_lr": start[0], "end_lr": end[0]}
        momenta = {"start_momentum": start[1], "end_momentum": end[1]}
        phases.append({"end_step": step, **rates, **momenta})
        start = end
    return phases
