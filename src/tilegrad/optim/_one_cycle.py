"""Smith's one-cycle schedule, for the rate and the momentum."""

from collections.abc import Sequence
from typing import Any, Literal, final

from tilegrad.optim._optimizer import Optimizer
from tilegrad.optim._scheduler import (
    LRScheduler,
    check_has_momentum,
    cosine,
    per_group,
    set_momentum,
)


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
        if cycle_momentum:
            check_has_momentum(optimizer)
        self.total_steps, self._anneal_func_type = total_steps, anneal_strategy
        self.cycle_momentum, self.use_beta1 = cycle_momentum, "betas" in optimizer.defaults
        self._schedule_phases = _phases(pct_start * total_steps, total_steps, three_phase)

        peaks = per_group("max_lr", max_lr, optimizer)
        lows = per_group("base_momentum", base_momentum, optimizer)
        highs = per_group("max_momentum", max_momentum, optimizer)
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
                set_momentum(group, momentum)

    def _annealed(self, what: str) -> list[float]:
        begin = 0.0
        for phase in self._schedule_phases:
            if self.last_epoch <= phase["end_step"] or phase is self._schedule_phases[-1]:
                break
            begin = phase["end_step"]
        length = phase["end_step"] - begin
        progress = (self.last_epoch - begin) / length if length else 1
        left = cosine(progress) if self._anneal_func_type == "cos" else 1 - progress
        start, end = phase[f"start_{what}"], phase[f"end_{what}"]
        return [x[end] + (x[start] - x[end]) * left for x in self.optimizer.param_groups]


def _phases(rise: float, total: int, three_phase: bool) -> list[dict[str, Any]]:
    """Each phase's last step, and the names of the group's settings that it moves between."""
    first, peak = ("initial_lr", "max_momentum"), ("max_lr", "base_momentum")
    stops = [(rise - 1, peak)]
    if three_phase:
        stops.append((2 * rise - 2, first))
    stops.append((total - 1, ("min_lr", "max_momentum")))
    phases, start = [], first
    for step, end in stops:
        rates = {"start_lr": start[0], "end_lr": end[0]}
        momenta = {"start_momentum": start[1], "end_momentum": end[1]}
        phases.append({"end_step": step, **rates, **momenta})
        start = end
    return phases
