"""Schedules that take turns, such as a warm-up and then a decay, or that act together."""

import bisect
import copy
from collections.abc import Mapping, Sequence
from typing import Any, final

from tilegrad.optim._optimizer import Optimizer
from tilegrad.optim._plateau import ReduceLROnPlateau
from tilegrad.optim._scheduler import LRScheduler


@final
class SequentialLR(LRScheduler):
    """At each of the `milestones` the next schedule starts, as a rule from its initial rates."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        if len(schedulers) != len(milestones) + 1:
            raise ValueError(
                f"{len(schedulers)} schedulers need one milestone fewer, not {len(milestones)}"
            )
        for each in schedulers:
            if each.optimizer is not optimizer or isinstance(
                each, ReduceLROnPlateau | SequentialLR | ChainedScheduler
            ):
                raise ValueError(
                    "the schedulers must have this optimizer, and not be ReduceLROnPlateau, "
                    "SequentialLR or ChainedScheduler"
                )
        self.optimizer, self.last_epoch = optimizer, -1
        self._schedulers, self._milestones = list(schedulers), list(milestones)
        self.step()

    def get_lr(self) -> list[float]:
        return self._scaled(1)

    def step(self) -> None:
        self.last_epoch += 1
        current = self._schedulers[bisect.bisect(self._milestones, self.last_epoch)]
        if self.last_epoch == 0:
            for group in self.optimizer.param_groups:
                group["lr"] = group["initial_lr"]
            current._restart()
        elif self.last_epoch in self._milestones:
            current._take_over()
        else:
            current.step()
        self._last_lr = current.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        own = {name: vars(self)[name] for name in ("last_epoch", "_milestones", "_last_lr")}
        return {
            **copy.deepcopy(own),
            "_schedulers": [each.state_dict() for each in self._schedulers],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(
            {name: x for name, x in state_dict.items() if name != "_schedulers"}
        )
        for each, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            each.load_state_dict(state)


@final
class ChainedScheduler(LRScheduler):
    """Each step is a step of all the schedules, in their order."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        if not schedulers:
            raise ValueError("ChainedScheduler needs at least one scheduler")
        self.optimizer, self._schedulers = optimizer or schedulers[0].optimizer, list(schedulers)
        for each in schedulers:
            if each.optimizer is not self.optimizer or isinstance(each, ReduceLROnPlateau):
                raise ValueError(
                    "the schedulers must have one optimizer, and not be ReduceLROnPlateau"
                )
        self._last_lr = self.get_lr()

    def get_lr(self) -> list[float]:
        return self._scaled(1)

    def step(self) -> None:
        for each in self._schedulers:
            each.step()
        self._last_lr = self.get_lr()

    def state_dict(self) -> dict[str, Any]:
        states = [each.state_dict() for each in self._schedulers]
        return {"_last_lr": list(self._last_lr), "_schedulers": states}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._last_lr = list(state_dict["_last_lr"])
        for each, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            each.load_state_dict(state)
