"""Optimizers that scale each element's step by its past squared gradients."""

from tilegrad._graph.node import Node
from tilegrad._graph.ops import apply
from tilegrad.optim._fused import FusedOptimizer, Numbers, State, unless_zero
from tilegrad.optim._groups import require_range
from tilegrad.optim._optimizer import Parameters, Settings


class Adagrad(FusedOptimizer):
    """Divides the gradient by the root of the sum of all its squares so far."""

    _hints = ("foreach", "differentiable", "fused")

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        numbers = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        numbers["initial_accumulator_value"] = initial_accumulator_value
        require_range(**numbers)
        super().__init__(params, numbers | {"maximize": maximize}, hints)

    def _numbers(self, group: Settings) -> dict[str, float]:
        terms = unless_zero(lr_decay=group["lr_decay"], weight_decay=group["weight_decay"])
        return {"lr": group["lr"], "eps": group["eps"], **terms}

    def _state_names(self, group: Settings) -> tuple[str, ...]:
        return "step", "sum"

    def _initial(self, name: str) -> float:
        return float(self.defaults["initial_accumulator_value"])

    @staticmethod
    def _updated(
        value: Node, gradient: Node, state: State, numbers: Numbers, flags: Settings
    ) -> Node:
        step, lr = state.count_step(), numbers["lr"]
        if "lr_decay" in numbers:
            lr = lr / (1 + (step - 1) * numbers["lr_decay"])
        before = state["sum"]
        total = state.store("sum", before + gradient * gradient)
        return value - gradient / (apply("sqrt", total) + numbers["eps"]) * lr


class Adadelta(FusedOptimizer):
    """Scales the gradient by the root mean square of past steps over that of past gradients."""

    _hints = ("foreach", "differentiable", "capturable")

    def __init__(
        self,
        params: Parameters,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        numbers = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        require_range(**numbers)
        if rho > 1:
            raise ValueError(f"rho must lie between 0 and 1, not {rho}")
        super().__init__(params, numbers | {"maximize": maximize}, hints)

    def _numbers(self, group: Settings) -> dict[str, float]:
        numbers = {name: group[name] for name in ("lr", "rho", "eps")}
        decay = unless_zero(weight_decay=group["weight_decay"])
        return {**numbers, "1-rho": 1 - group["rho"], **decay}

    def _state_names(self, group: Settings) -> tuple[str, ...]:
        return "step", "square_avg", "acc_delta"

    @staticmethod
    def _updated(
        value: Node, gradient: Node, state: State, numbers: Numbers, flags: Settings
    ) -> Node:
        state.count_step()
        rho, weight, eps = numbers["rho"], numbers["1-rho"], numbers["eps"]
        square = state.square_average("square_avg", gradient, rho, weight)
        ratio = apply("sqrt", state["acc_delta"] + eps) / apply("sqrt", square + eps)
        delta = ratio * gradient
        state.square_average("acc_delta", delta, rho, weight)
        return value - delta * numbers["lr"]


class RMSprop(FusedOptimizer):
    """Divides the gradient by its running root mean square or, if `centered`, its deviation."""

    _flags = ("maximize", "centered")
    _hints = ("foreach", "differentiable", "capturable")

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        numbers = {"lr": lr, "alpha": alpha, "eps": eps}
        numbers |= {"weight_decay": weight_decay, "momentum": momentum}
        require_range(**numbers)
        super().__init__(params, numbers | {"centered": centered, "maximize": maximize}, hints)

    def _numbers(self, group: Settings) -> dict[str, float]:
        numbers = {name: group[name] for name in ("lr", "alpha", "eps")}
        terms = unless_zero(momentum=group["momentum"], weight_decay=group["weight_decay"])
        return {**numbers, "1-alpha": 1 - group["alpha"], **terms}

    def _state_names(self, group: Settings) -> tuple[str, ...]:
        optional = {"momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return "step", "square_avg", *(name for name, is_used in optional.items() if is_used)

    @staticmethod
    def _updated(
        value: Node, gradient: Node, state: State, numbers: Numbers, flags: Settings
    ) -> Node:
        state.count_step()
        square = state.square_average("square_avg", gradient, numbers["alpha"], numbers["1-alpha"])
        if flags["centered"]:
            mean = state.average("grad_avg", gradient, numbers["1-alpha"])
            square = square - mean * mean
        direction = gradient / (apply("sqrt", square) + numbers["eps"])
        if "momentum" in numbers:
            direction = state["momentum_buffer"] * numbers["momentum"] + direction
            state.store("momentum_buffer", direction)
        return value - direction * numbers["lr"]
