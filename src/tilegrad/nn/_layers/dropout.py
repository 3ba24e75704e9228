"""Dropout. Its masks depend only on the seed and the element, so all devices draw the same."""

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Operand, Shape, cast, where, widen
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import floats
from tilegrad._tensor.ragged import Batch, stepwise
from tilegrad._tensor.recording import number
from tilegrad._tensor.tensor import Tensor, checked_tensor, record
from tilegrad.nn._layers.activations import SELU_ALPHA, SELU_SCALE
from tilegrad.nn._module import Layer


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability lies between 0 and 1, unlike {p}")


_SELU_FLOOR = -SELU_ALPHA * SELU_SCALE
"""What SELU gives for minus infinity, and alpha dropout for a dropped element."""


def _masked(x: Node, p: Operand, scale: Operand, mask_axes: int | None) -> Node:
    kept = effects.draw(_mask_shape(x, mask_axes)) >= p
    return cast(where(kept, widen(floats(x, "dropout")) * scale, 0), x.dtype)


def _mask_shape(x: Node, mask_axes: int | None) -> Shape:
    sizes = x.shape[:mask_axes]
    return sizes + (1,) * (x.rank - len(sizes))


def _dropout(
    input: Tensor, p: float, training: bool, inplace: bool, mask_axes: int | None = None
) -> Tensor:
    """The mask varies along the first `mask_axes` axes, or along all if that is None."""
    check_probability(p := float(p))
    if not training or p == 0:
        return checked_tensor(input)
    wide = dtypes.accumulator(checked_tensor(input).dtype)
    numbers = number(p, DType.float32), number(1 / (1 - p) if p < 1 else 0.0, wide)
    output = record(_masked, input, *numbers, mask_axes)
    return input._take(output) if inplace else output


@stepwise
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the others to keep the mean."""
    return _dropout(input, p, training, inplace)


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Zero whole channels of [batch, channels, length] or [channels, length]."""
    if (rank := checked_tensor(input).ndim) not in (2, 3):
        raise ValueError(f"dropout1d takes 2 or 3 dimensions, not shape {list(input.shape)}")
    return _dropout(input, p, training, inplace, rank - 1)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Zero whole channels of [batch, channels, ...]."""
    return _dropout(input, p, training, inplace, 2)


def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Zero whole channels of [batch, channels, d, h, w] or, of any other rank, [channels, ...]."""
    return _dropout(input, p, training, inplace, 2 if checked_tensor(input).ndim == 5 else 1)


def _alpha_masked(x: Node, p: float) -> Node:
    scale = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5 if p < 1 else 0.0
    values = where(effects.draw(x.shape) >= p, widen(floats(x, "dropout")), _SELU_FLOOR)
    return cast((values - p * _SELU_FLOOR) * scale, x.dtype)


@stepwise
def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Dropout for SELU, which keeps a mean of zero and a variance of one."""
    check_probability(p := float(p))
    if not training or p == 0:
        return checked_tensor(input)
    output = record(_alpha_masked, input, p)
    return input._take(output) if inplace else output


class _Dropout(Layer):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        check_probability(p)
        self.p, self.inplace = p, inplace


class Dropout(_Dropout):
    def forward(self, input: Batch) -> Batch:
        return dropout(input, self.p, self.training, self.inplace)


class Dropout1d(_Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(_Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(_Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout3d(input, self.p, self.training, self.inplace)


class AlphaDropout(_Dropout):
    def forward(self, input: Batch) -> Batch:
        return alpha_dropout(input, self.p, self.training)
