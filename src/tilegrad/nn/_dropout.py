"""Dropout. Its masks depend only on the seed and the element, so all devices draw the same."""

from collections.abc import Sequence

from tilegrad._graph.node import cast, where, widen
from tilegrad._runtime import effects
from tilegrad._tensor.core import floats, read, result
from tilegrad._tensor.ragged import Batch, stepwise
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._module import Layer


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability lies between 0 and 1, unlike {p}")


def _dropped(input: Tensor, p: float, training: bool, mask_shape: Sequence[int]) -> Tensor:
    check_probability(p)
    if not training or p == 0:
        return input
    x = floats(read(input), "dropout")
    kept = effects.draw(mask_shape, input._device) >= p
    return result(cast(where(kept, widen(x) * (1 / (1 - p) if p < 1 else 0), 0), x.dtype), input)


@stepwise
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the others to keep the mean."""
    return _dropped(input, p, training, read(input).shape)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Zero whole channels of [batch, channels, ...]."""
    shape = read(input).shape
    return _dropped(input, p, training, shape[:2] + (1,) * (len(shape) - 2))


class _Dropout(Layer):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        check_probability(p)
        self.p, self.inplace = p, inplace


class Dropout(_Dropout):
    def forward(self, input: Batch) -> Batch:
        return dropout(input, self.p, self.training)


class Dropout2d(_Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout2d(input, self.p, self.training)
