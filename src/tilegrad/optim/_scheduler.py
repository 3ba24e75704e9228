"""What all learning-rate schedules share."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from tilegrad.optim._optimizer import Optimizer

_T = TypeVar("_T")


def per_group(name: str, value: _T | Sequence[_T], optimizer: Optimizer) -> list[_T]:
    """One value for each parameter group, from a single value or a sequence."""
    count = len(optimizer.param_groups)
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} values for {count} parameter groups")
    return list(value)


def check_has_momentum(optimizer: Optimizer) -> None:
    if optimizer.defaults.keys().isdisjoint(("momentum", "betas")):
        raise ValueError(f"{type(optimizer).__name__} has no momentum; give cycle_momentum=False")


def set_momentum(group: dict[str, Any], momentum: float) -> None:
    """Set a group's momentum, which for Adam is the first beta."""
    if "betas" in group:
        group["betas"] = momentum, *group["betas"][1:]
    else:
        group["momentum"] = momentum


class LRScheduler(ABC):
    """The base of all schedules. A subclass gives each group's rate at `last_epoch`."""

    _UNSAVED: ClassVar[tuple[str, ...]] = "optimizer", "_loaded"
    """The attributes that `state_dict` leaves out."""
    _loaded: Sequence[Mapping[str, Any]] = ()
    """The optimizer's groups, if they had just been loaded when the schedule was made."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"a scheduler needs an optimizer, not {type(optimizer).__name__}")
        for group in optimizer.param_groups:
            if last_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            elif "initial_lr" not in group:
                raise KeyError("to resume at last_epoch, load the optimizer's state_dict first")
        self.optimizer, self._loaded = optimizer, optimizer._loaded
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch, self._step_count = last_epoch, 0
        self.step()

    @abstractmethod
    def get_lr(self) -> list[float]: ...

    def step(self) -> None:
        self._step_count += 1
        self.last_epoch += 1
        self._set_rates(self.get_lr())

    def _set_rates(self, rates: Sequence[float]) -> None:
        self._last_lr = list(rates)
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr

    def get_last_lr(self) -> list[float]:
        return list(self._last_lr)

    def state_dict(self) -> dict[str, Any]:
        own = {name: x for name, x in vars(self).items() if name not in self._UNSAVED}
        return copy.deepcopy(own)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The current rates are part of the optimizer's state, so load that first."""
        vars(self).update(copy.deepcopy(dict(state_dict)))
        if self._loaded is self.optimizer._loaded:  # Making the schedule has overwritten them.
            for group, loaded in zip(self.optimizer.param_groups, self._loaded, strict=False):
                group.update(loaded)

    def _restart(self) -> None:
        """Take the first step again."""
        self.last_epoch, self._step_count = -1, 0
        self.step()

    def _take_over(self) -> None:
        """Follow another schedule, at a milestone of a SequentialLR."""
        self._restart()

    def _scaled(self, factor: float) -> list[float]:
        """The current rates times `factor`. Schedules that build on them can be chained."""
        return [group["lr"] * factor for group in self.optimizer.param_groups]


def cosine(progress: float) -> float:
    """Falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2
