"""Dropout. Its masks depend only on the seed and the element, so all devices draw the same."""

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Operand, cast, where, widen
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import floats
from tilegrad._tensor.ragged import Batch, stepwise
from tilegrad._tensor.recording import number
from tilegrad._tensor.tensor import Tensor, checked_tensor, record
from tilegrad.nn._module import Layer


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability lies between 0 and 1, unlike {p}")


def _masked(x: Node, p: Operand, scale: Operand, by_channel: bool) -> Node:
    shape = x.shape[:2] + (1,) * (x.rank - 2) if by_channel else x.shape
    kept = effects.draw(shape) >= p
    return cast(where(kept, widen(floats(x, "dropout")) * scale, 0), x.dtype)


def _dropped(input: Tensor, p: float, training: bool, inplace: bool, *, by_channel: bool) -> Tensor:
    check_probability(p := float(p))
    if not training or p == 0:
        return checked_tensor(input)
    wide = dtypes.accumulator(checked_tensor(input).dtype)
    numbers = number(p, DType.float32), number(1 / (1 - p) if p < 1 else 0.0, wide)
    output = record(_masked, input, *numbers, by_channel)
    return input._take(output) if inplace else output


@stepwise
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the others to keep the mean."""
    return _dropped(input, p, training, inplace, by_channel=False)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Zero whole channels of [batch, channels, ...]."""
    return _dropped(input, p, training, inplace, by_channel=True)


class _Dropout(Layer):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        check_probability(p)
        self.p, self.inplace = p, inplace


class Dropout(_Dropout):
    def forward(self, input: Batch) -> Batch:
        return dropout(input, self.p, self.training, self.inplace)


class Dropout2d(_Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout2d(input, self.p, self.training, self.inplace)
