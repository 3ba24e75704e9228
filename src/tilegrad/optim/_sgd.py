"""Stochastic gradient descent."""

from tilegrad._graph.node import Node
from tilegrad.optim._fused import FusedOptimizer, Numbers, Rule, State, unless_zero
from tilegrad.optim._groups import require_range
from tilegrad.optim._optimizer import Parameters, Settings


class SGD(FusedOptimizer):
    """velocity = momentum * velocity + (1 - dampening) * gradient; parameter -= lr * velocity"""

    _flags = ("maximize", "nesterov")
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
            terms["1-dampening"] = 1 - group["dampening"]
        return {"lr": group["lr"], **terms}

    def _state_names(self, group: Settings) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def _first_rule(self, rule: Rule) -> Rule:
        """As in PyTorch, the first step takes the whole gradient as its velocity."""
        if "1-dampening" not in rule.numbers:
            return rule
        return rule._replace(flags=(*rule.flags, ("first", True)))

    @staticmethod
    def _updated(
        value: Node, gradient: Node, state: State, numbers: Numbers, flags: Settings
    ) -> Node:
        if "momentum" in numbers:
            damped = "1-dampening" in numbers and "first" not in flags
            push = gradient * numbers["1-dampening"] if damped else gradient
            velocity = state["momentum_buffer"] * numbers["momentum"] + push
            state.store("momentum_buffer", velocity)
            gradient = gradient + velocity * numbers["momentum"] if flags["nesterov"] else velocity
        return value - gradient * numbers["lr"]
