"""Softmax and its variants."""

from tilegrad._graph.dtypes import DType
from tilegrad._tensor.factories import empty_like, zeros_like
from tilegrad._tensor.ragged import Batch, Ragged
from tilegrad._tensor.tensor import Tensor, checked_tensor
from tilegrad.nn._module import Layer


def _class_axis(input: Tensor | Ragged, dim: int | None) -> int:
    """`dim` or, if that is None, the axis that PyTorch picks for the input's rank."""
    if dim is not None:
        return dim
    if isinstance(input, Ragged):
        return -1
    return 0 if checked_tensor(input).ndim in (0, 1, 3) else 1


def softmax(input: Batch, dim: int | None = None, *, dtype: DType | None = None) -> Batch:
    return input.softmax(_class_axis(input, dim), dtype)


def log_softmax(input: Batch, dim: int | None = None, *, dtype: DType | None = None) -> Batch:
    return input.log_softmax(_class_axis(input, dim), dtype)


def softmin(input: Tensor, dim: int | None = None, *, dtype: DType | None = None) -> Tensor:
    return softmax(-checked_tensor(input), dim, dtype=dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, *, dim: int = -1) -> Tensor:
    """A Gumbel-softmax sample. With `hard` it is one-hot, with the soft sample's gradient."""
    noise = empty_like(logits, dtype=DType.float32).exponential_().clamp_min(2.0**-126)
    soft = ((logits - noise.log()) / tau).softmax(dim).to(logits.dtype)
    if not hard:
        return soft
    return zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1) + (soft - soft.detach())


class _AlongDimension(Layer):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim


class Softmax(_AlongDimension):
    def forward(self, input: Batch) -> Batch:
        return softmax(input, self.dim)


class LogSoftmax(_AlongDimension):
    def forward(self, input: Batch) -> Batch:
        return log_softmax(input, self.dim)


class Softmin(_AlongDimension):
    def forward(self, input: Tensor) -> Tensor:
        return softmin(input, self.dim)


class Softmax2d(Layer):
    def forward(self, input: Tensor) -> Tensor:
        if checked_tensor(input).ndim not in (3, 4):
            raise ValueError(f"Softmax2d takes 3 or 4 dimensions, not shape {list(input.shape)}")
        return input.softmax(-3)
