"""What all learning-rate schedules share."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from tilegrad._runtime.trace import refuse_while_tracing
from tilegrad._trace.surroundings import Opaque
from tilegrad.optim._optimizer import Optimizer

_T = TypeVar("_T")


def per_group(name: str, value: _T | Sequence[_T], optimizer: Optimizer) -> list[_T]:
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
        refuse_step_while_tracing()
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


def refuse_step_while_tracing() -> None:
    refuse_while_tracing("a scheduler steps", "Call its step() after the function returns.")


def cosine(progress: float) -> float:
    """Falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2
