"""Muon: momentum, made nearly orthogonal by Newton and Schulz's iteration (Jordan et al., 2024)."""

import math
from typing import Any

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, widen
from tilegrad._graph.precision import BFLOAT16
from tilegrad._tensor.operations.reductions import vector_norm
from tilegrad._tensor.tensor import Tensor
from tilegrad.optim._fused import FusedOptimizer, Numbers, State
from tilegrad.optim._groups import require_range
from tilegrad.optim._optimizer import Parameters, Settings

MAX_STEPS = 99


def _bfloat16(x: Node) -> Node:
    return cast(x, DType.bfloat16)


def _product(a: Node, b: Node) -> Node:
    return ops.bmm(a, b, BFLOAT16, DType.float32)


def _orthogonalised(update: Node, numbers: Numbers) -> Node:
    """Each step maps the singular values s to a s + b s^3 + c s^5, rounded to bfloat16."""
    is_tall = update.shape[0] > update.shape[1]
    x = _bfloat16(ops.transposed(update) if is_tall else update)
    size = widen(_bfloat16(vector_norm(x, 2, [0, 1])))
    x = _bfloat16(widen(x) / ops.apply("maximum", size, numbers["eps"]))
    for step in range(sum(name.startswith("a:") for name in numbers)):
        a, b, c = (numbers[f"{name}:{step}"] for name in "abc")
        gram = _bfloat16(_product(x, ops.transposed(x)))
        factor = _bfloat16(widen(gram) * b + _product(gram, gram) * c)
        x = _bfloat16(widen(x) * a + _product(factor, x))
    return ops.transposed(x) if is_tall else x


class Muon(FusedOptimizer):
    """For the matrices of hidden layers. Give the other parameters to another optimizer."""

    _flags = ("nesterov",)
    _hints = ()

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        numbers = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "eps": eps}
        require_range(**numbers)
        iteration = {"ns_coefficients": tuple(ns_coefficients), "ns_steps": ns_steps}
        others = {"nesterov": nesterov, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(params, {**numbers, **iteration, **others}, {})

    def _checked(self, group: dict[str, Any]) -> dict[str, Any]:
        for each in group["params"]:
            if isinstance(each, Tensor) and each.ndim != 2:
                raise ValueError(
                    f"Muon takes only matrices, not a parameter of shape {list(each.shape)}; "
                    "give the others to AdamW"
                )
        self._numbers(group)  # For its checks.
        return super()._checked(group)

    def _numbers(self, group: Settings) -> dict[str, float]:
        if (adjustment := group["adjust_lr_fn"]) not in (None, "original", "match_rms_adamw"):
            raise ValueError(f"adjust_lr_fn is 'original' or 'match_rms_adamw', not {adjustment!r}")
        if len(group["ns_coefficients"]) != 3 or not 0 <= group["ns_steps"] <= MAX_STEPS:
            raise ValueError(f"Muon takes three ns_coefficients, and 0 to {MAX_STEPS} ns_steps")
        return {
            "rms_lr" if adjustment == "match_rms_adamw" else "lr": group["lr"],
            "shrink": 1 - group["lr"] * group["weight_decay"],
            "1-momentum": 1 - group["momentum"],
            "eps": group["eps"],
            **{
                f"{name}:{step}": value
                for step in range(group["ns_steps"])
                for name, value in zip("abc", group["ns_coefficients"], strict=True)
            },
        }

    def _state_names(self, group: Settings) -> tuple[str, ...]:
        return ("momentum_buffer",)

    @staticmethod
    def _updated(
        value: Node, gradient: Node, state: State, numbers: Numbers, flags: Settings
    ) -> Node:
        update = state.average("momentum_buffer", gradient, numbers["1-momentum"])
        if flags["nesterov"]:
            update = update + (gradient - update) * numbers["1-momentum"]
        rows, columns = value.shape
        if "rms_lr" in numbers:
            rate = numbers["rms_lr"] * (0.2 * math.sqrt(max(rows, columns)))
        else:
            rate = numbers["lr"] * math.sqrt(max(1, rows / max(columns, 1)))
        shrunk = value * numbers["shrink"]
        return shrunk - cast(_orthogonalised(update, numbers), value.dtype) * rate
