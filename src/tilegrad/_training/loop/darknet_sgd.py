"""Darknet's update of a classifier or a detector."""

import math
from typing import Any

import numpy as np

import tilegrad.nn.functional as F
from tilegrad import nn, optim
from tilegrad._graph.dtypes import DType
from tilegrad._tensor.factories import zeros_like
from tilegrad._tensor.functions import stack
from tilegrad._tensor.tensor import Tensor, new_state
from tilegrad._training.data_parallel import Sharding
from tilegrad._training.placement import Placement
from tilegrad.darknet import _losses
from tilegrad.darknet._layers.plain import Cost
from tilegrad.darknet._losses.region import EARLY_IMAGES
from tilegrad.darknet._network import Network
from tilegrad.darknet._recipe import CfgRecipe
from tilegrad.darknet._schedule import schedule
from tilegrad.distributed import average_gradients


def _freeze_periods(network: Network) -> list[tuple[nn.Parameter, float]]:
    """Each trainable parameter, and the number of the cfg's updates for which it is frozen.

    `stopbackward=N` freezes its layer and all before it for N updates, or for good if N is 1.
    """
    periods: list[tuple[nn.Parameter, float]] = []
    period = 0.0
    for layer in reversed(list(network.layers)):
        if stop := layer.section.integer("stopbackward", 0, least=0):
            if not periods:
                raise layer.section.error("leaves nothing to train; move it up", "stopbackward")
            period = max(period, math.inf if stop == 1 else stop)
        periods[:0] = [(each, period) for each in layer.parameters() if each.requires_grad]
    return periods


def _optimizer(periods: list[tuple[nn.Parameter, float]], recipe: CfgRecipe) -> optim.SGD:
    """SGD with momentum, and weight decay for matrices and kernels only."""
    groups: list[dict[str, Any]] = []
    for is_late in False, True:
        learned = [x for x, period in periods if period < math.inf and (period > 0) == is_late]
        groups += [
            {"params": [x for x in learned if x.ndim > 1], "weight_decay": recipe.weight_decay},
            {"params": [x for x in learned if x.ndim == 1]},
        ]
    return optim.SGD([x for x in groups if x["params"]], recipe.lr, momentum=recipe.momentum)


def _gain(network: Network) -> float:
    """The factor on a classifier's loss that gives Darknet's gradient.

    That leaves out the softmax's temperature, and a trailing [cost] adds the gradient once more.
    """
    softmax, last = network.softmax, network.layers[-1]
    assert softmax is not None
    return softmax.temperature * (1 + last.scale if isinstance(last, Cost) else 1)


class DarknetSGD:
    """Gradients and updates. Compile `learn` into a step, and call `finish` after each batch."""

    def __init__(
        self,
        network: Network,
        recipe: CfgRecipe,
        placement: Placement,
        sharding: Sharding | None = None,
    ) -> None:
        self._network, self._recipe, self._schedule = network, recipe, schedule(network.net)
        self._sharding = sharding or Sharding(placement.device)
        self._losses = tuple(map(_losses.loss_of, network.heads))
        self._is_early = new_state(placement.device, (), DType.bool)
        self._periods = _freeze_periods(network)
        self._thaws = sorted({period for _, period in self._periods})
        self._phase: tuple[int, bool] | None = None
        self.optimizer = optimizer = _optimizer(self._periods, recipe)

        def apply_sums() -> None:
            average_gradients(network.parameters())
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

        self._apply_sums = placement.compile(apply_sums)
        optimizer.zero_grad()
        self.seek(0)

    def seek(self, updates: int) -> None:
        """Set the learning rate, and all else that changes, for after this many updates."""
        self.updates, recipe = updates, self._recipe
        rate = recipe.lr * self._schedule((updates + 1) * recipe.pace)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        is_early = (updates + 1) * recipe.batch_size < EARLY_IMAGES
        phase = sum(thaw <= updates * recipe.pace for thaw in self._thaws), is_early
        if phase != self._phase:
            self._phase = phase
            self._is_early._load(np.array(is_early))
            for parameter, period in self._periods:
                parameter.requires_grad = learns = period <= updates * recipe.pace
                if recipe.subdivisions > 1:  # With sums always there, all passes share a program.
                    parameter.grad = zeros_like(parameter) if learns else None

    def _classify(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self._network.logits(inputs)
        loss = F.cross_entropy(logits, labels, label_smoothing=self._recipe.label_smoothing)
        return loss * _gain(self._network), loss, logits

    def _detect(self, inputs: Tensor, truths: Tensor) -> tuple[Tensor, Tensor, None]:
        """An objective whose gradient is minus the deltas, and a mean loss for reports only."""
        products, squares, network = [], [], self._network
        for head, loss, raw in zip(network.heads, self._losses, network(inputs), strict=True):
            deltas = _losses.deltas(head, loss, raw, truths, inputs.shape[2:], self._is_early)
            products.append((raw.float() * deltas).sum())
            squares.append(_losses.reported(head, loss, deltas))
        return -stack(products).sum() / len(inputs), stack(squares).mean() / len(inputs), None

    def learn(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        """One pass. Returns its mean loss and, for a classifier, its logits."""
        forward = self._detect if self._losses else self._classify
        objective, loss, logits = forward(inputs, targets)
        self._sharding.weighted(objective, len(targets), self._recipe.batch_size).backward()
        if self._recipe.subdivisions == 1:
            average_gradients(self._network.parameters())
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss, logits

    def finish(self) -> None:
        if self._recipe.subdivisions > 1:
            self._apply_sums()
        self.seek(self.updates + 1)
