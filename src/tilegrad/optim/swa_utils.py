"""Averages of a model's weights over training: equal (SWA), or exponential (EMA)."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilegrad._graph.dtypes import DType
from tilegrad._tensor import factories
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._layers.batch_norm import _BatchNorm
from tilegrad.nn._module import Module
from tilegrad.optim._optimizer import Optimizer
from tilegrad.optim._scheduler import LRScheduler, cosine, per_group

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

Average = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From an average, a new value and how many were averaged so far, to the next average."""
MultiAverage = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], None]
"""The same for lists, whose averages it changes in place."""


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be from 0 to 1, not {decay}")
    return lambda average, value, count: average * decay + value * (1 - decay)


def get_swa_avg_fn() -> Average:
    return lambda average, value, count: average + (value - average) / (count + 1)


def _for_lists(averaged: Average) -> MultiAverage:
    def update(averages: Sequence[Tensor], values: Sequence[Tensor], count: Tensor) -> None:
        with no_grad():
            for average, value in zip(averages, values, strict=True):
                average.copy_(averaged(average, value, count))

    return update


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:
    return _for_lists(get_ema_avg_fn(decay))


def get_swa_multi_avg_fn() -> MultiAverage:
    return _for_lists(get_swa_avg_fn())


class AveragedModel(Module):
    """A copy of `model`, as `module`, that holds the average of the weights it has been given.

    Buffers are averaged too with `use_buffers`, and otherwise copied.
    """

    def __init__(
        self,
        model: Module,
        device: str | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("give either avg_fn or multi_avg_fn, and not both")
        self.module = copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", factories.zeros((), dtype=DType.int64, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def update_parameters(self, model: Module) -> None:
        """Add the model's weights to the average. The first call copies them."""
        weights = list(zip(self.module.parameters(), model.parameters(), strict=True))
        buffers = list(zip(self.module.buffers(), model.buffers(), strict=True))
        pairs: list[tuple[Tensor, Tensor]] = [*weights, *buffers]
        averaged = len(pairs) if self.use_buffers else len(weights)
        if self.n_averaged.item() == 0:
            averaged = 0
        groups: dict[tuple[str, DType], list[tuple[Tensor, Tensor]]] = {}
        for own, given in pairs[:averaged]:
            pair = own.detach(), given.detach().to(own.device)
            groups.setdefault((own.device, own.dtype), []).append(pair)
        update = self.multi_avg_fn or _for_lists(self.avg_fn or get_swa_avg_fn())
        with no_grad():
            for (device, _), group in groups.items():
                averages, values = map(list, zip(*group, strict=True))
                update(averages, values, self.n_averaged.to(device))
            for own, given in pairs[averaged:]:
                own.copy_(given)
            self.n_averaged.add_(1)


def update_bn(loader: Iterable[Any], model: Module, device: str | None = None) -> None:
    """Recompute the batch norms' running statistics over `loader`.

    A batch is the model's input, or a list or tuple that starts with it.
    """
    momenta = {x: x.momentum for x in model.modules() if isinstance(x, _BatchNorm)}
    if not momenta:
        return
    was_training = model.training
    try:
        for layer in momenta:
            layer.reset_running_stats()
            layer.momentum = None
        model.train()
        with no_grad():
            for batch in loader:
                input = batch[0] if isinstance(batch, list | tuple) else batch
                model(input if device is None else input.to(device))
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Moves the rate to `swa_lr` in `anneal_epochs` steps, and holds it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy is 'cos' or 'linear', not {anneal_strategy!r}")
        if anneal_epochs < 0:
            raise ValueError(f"anneal_epochs must be at least 0, not {anneal_epochs}")
        rates = per_group("swa_lr", swa_lr, optimizer)
        for group, lr in zip(optimizer.param_groups, rates, strict=True):
            group["swa_lr"] = lr
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _left(self, step: int) -> float:
        """The share of the way that is still to go."""
        progress = min(max(step, 0) / self.anneal_epochs, 1) if self.anneal_epochs else 1
        return cosine(progress) if self._anneal_strategy == "cos" else 1 - progress

    def get_lr(self) -> list[float]:
        before, now = self._left(self._step_count - 2), self._left(self._step_count - 1)
        share = now / before if before else 0
        return [x["swa_lr"] + (x["lr"] - x["swa_lr"]) * share for x in self.optimizer.param_groups]
