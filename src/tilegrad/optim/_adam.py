"""Adam (Kingma and Ba, 2015), and AdamW (Loshchilov and Hutter, 2019)."""

import math

from tilegrad._graph.node import Node
from tilegrad._graph.ops import apply
from tilegrad.optim._fused import FusedOptimizer, Numbers, State, unless_zero
from tilegrad.optim._groups import require_range
from tilegrad.optim._optimizer import Parameters, Settings


class Adam(FusedOptimizer):
    """Steps by the gradient's running mean over the root of its running mean square."""

    _flags = ("maximize", "amsgrad", "decoupled_weight_decay")

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **hints: bool | None,
    ) -> None:
        numbers = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        require_range(**numbers)
        require_range(1, beta1=betas[0], beta2=betas[1])
        others = {
            "betas": betas,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, {**numbers, **others}, hints)

    def _numbers(self, group: Settings) -> dict[str, float]:
        (beta1, beta2), lr, decay = group["betas"], group["lr"], group["weight_decay"]
        numbers = {
            "lr": lr,
            "eps": group["eps"],
            "1-beta1": 1 - beta1,
            "1-beta2": 1 - beta2,
            "beta2": beta2,
            "log_beta1": math.log(beta1) if beta1 else -math.inf,
            "log_beta2": math.log(beta2) if beta2 else -math.inf,
        }
        if decay and group["decoupled_weight_decay"]:
            return numbers | {"shrink": 1 - lr * decay}
        return numbers | unless_zero(weight_decay=decay)

    def _state_names(self, group: Settings) -> tuple[str, ...]:
        return "step", "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])

    @staticmethod
    def _updated(
        value: Node, gradient: Node, state: State, numbers: Numbers, flags: Settings
    ) -> Node:
        step = state.count_step()
        mean = state.average("exp_avg", gradient, numbers["1-beta1"])
        square = state.square_average("exp_avg_sq", gradient, numbers["beta2"], numbers["1-beta2"])
        if flags["amsgrad"]:
            square = apply("maximum", state["max_exp_avg_sq"], square)
            state.store("max_exp_avg_sq", square)
        # 1 - beta ** step, which float32 would lose to cancellation if it were written so.
        correction1 = -apply("expm1", step * numbers["log_beta1"])
        correction2 = -apply("expm1", step * numbers["log_beta2"])
        denominator = apply("sqrt", square) * (1 / apply("sqrt", correction2)) + numbers["eps"]
        if "shrink" in numbers:
            value = value * numbers["shrink"]
        return value - mean / denominator * (numbers["lr"] / correction1)


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters directly, and stays out of the averages."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **hints: bool | None,
    ) -> None:
        others: Settings = {"maximize": maximize, "decoupled_weight_decay": True, **hints}
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **others)

    def _numbers(self, group: Settings) -> dict[str, float]:
        return super()._numbers({**group, "decoupled_weight_decay": True})
