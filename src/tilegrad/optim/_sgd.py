"""Stochastic gradient descent."""

from typing import final

from tilegrad._graph.node import Node
from tilegrad.optim._groups import require_range
from tilegrad.optim._optimizer import Numbers, Optimizer, Parameters, Settings, unless_zero
from tilegrad.optim._state import Update


@final
class SGD(Optimizer):
    """velocity = momentum * velocity + (1 - dampening) * gradient; parameter -= lr * velocity"""

    _switches = ("maximize", "nesterov")
    _hints = ("foreach", "differentiable", "fused")

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        require_range(**numbers)
        if nesterov and (not momentum or dampening):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")
        others = {"dampening": dampening, "nesterov": nesterov, "maximize": maximize}
        super().__init__(params, numbers | others, hints)

    def _numbers(self, group: Settings) -> dict[str, float]:
        terms = unless_zero(momentum=group["momentum"], weight_decay=group["weight_decay"])
        if group["momentum"] and group["dampening"]:
            terms["undamped"] = 1 - group["dampening"]
        return {"lr": group["lr"], **terms}

    def _updated(
        self, value: Node, gradient: Node, state: Update, numbers: Numbers, group: Settings
    ) -> Node:
        if "momentum" in numbers:
            damped = "undamped" in numbers and state.has("momentum_buffer")  # Not the first step.
            push = gradient * numbers["undamped"] if damped else gradient
            velocity = state.read("momentum_buffer") * numbers["momentum"] + push
            state.store("momentum_buffer", velocity)
            gradient = gradient + velocity * numbers["momentum"] if group["nesterov"] else velocity
        return value - gradient * numbers["lr"]
