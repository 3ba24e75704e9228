"""Normalisation by the root mean square."""

from collections.abc import Sequence

from tilegrad._graph.dtypes import DType
from tilegrad._tensor.ragged import Batch, Ragged
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn import init
from tilegrad.nn._module import Layer
from tilegrad.nn._parameter import Parameter, for_weight

_MACHINE_EPSILON = {4: 2.0**-23, 8: 2.0**-52}
"""By the bytes in a float."""


def _as_shape(sizes: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, sizes)) if isinstance(sizes, Sequence) else (int(sizes),)


def rms_norm(
    input: Batch,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Batch:
    """Divide by the root mean square of the trailing dimensions, which are `normalized_shape`.

    It computes in float32 at least, and returns the input's type. `eps` defaults to the machine
    epsilon of the type that it computes in.
    """
    shape = _as_shape(normalized_shape)
    if isinstance(input, Ragged):
        return input._with(rms_norm(input._ending_in(shape, "RMS norm"), shape, weight, eps))
    if not input.is_floating_point():
        raise TypeError(f"RMS norm takes floats, not {input.dtype}; use .float()")
    if not shape or input.shape[-len(shape) :] != shape:
        raise ValueError(
            f"RMS norm over {list(shape)} needs an input that ends in those sizes, unlike "
            f"{list(input.shape)}; change normalized_shape"
        )
    if weight is not None and weight.shape != shape:
        raise ValueError(
            f"RMS norm over {list(shape)} needs a weight of that shape, not {list(weight.shape)}"
        )
    x = input.float() if input.element_size() < 4 else input
    mean_square = (x * x).mean(tuple(range(-len(shape), 0)), keepdim=True)
    y = x * (mean_square + (_MACHINE_EPSILON[x.element_size()] if eps is None else eps)).rsqrt()
    return (y if weight is None else y * weight).to(input.dtype)


class RMSNorm(Layer):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = _as_shape(normalized_shape), eps
        self.elementwise_affine = elementwise_affine
        self.register_parameter("weight", None)
        if elementwise_affine:
            self.weight = Parameter._filled(1, self.normalized_shape, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            init.ones_(self.weight)

    def forward(self, x: Batch) -> Batch:
        weight = self.weight
        return rms_norm(for_weight(x, weight), self.normalized_shape, weight, self.eps)
