"""The arithmetic of weight and spectral normalisation, which both of their interfaces share."""

from tilegrad._tensor.arguments import axis_of
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn import init
from tilegrad.nn._layers.normalization import normalize
from tilegrad.nn._module import Module
from tilegrad.nn._windows.transposed import TransposedConvolution


def norm_except_dim(weight: Tensor, dim: int | None) -> Tensor:
    """The norm of each slice along `dim`. As in PyTorch, -1 and None give the whole norm."""
    if dim is None or dim == -1:
        return weight.norm()
    others = [axis for axis in range(weight.ndim) if axis != axis_of(dim, weight.shape)]
    return weight.norm(2, others, keepdim=True) if others else weight.abs()


def weight_from_norm(magnitude: Tensor, direction: Tensor, dim: int | None) -> Tensor:
    return direction * (magnitude / norm_except_dim(direction, dim))


def output_axis(module: Module, dim: int | None) -> int:
    """`dim` or, if that is None, the axis of the layer's output channels."""
    if dim is not None:
        return dim
    return 1 if isinstance(module, TransposedConvolution) else 0


def check_iterations(count: int) -> None:
    if count < 1:
        raise ValueError(f"n_power_iterations must be at least 1, not {count}")


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    """A row for each slice along `dim`."""
    axis = axis_of(dim, weight.shape)
    others = [each for each in range(weight.ndim) if each != axis]
    return weight.permute(axis, *others).reshape(weight.shape[axis], -1)


def unit(vector: Tensor, eps: float) -> Tensor:
    return normalize(vector, dim=0, eps=eps)


def random_vectors(matrix: Tensor, eps: float) -> list[Tensor]:
    """Random guesses of the left and the right singular vector."""
    return [unit(init.normal_(matrix.new_zeros(size)), eps) for size in matrix.shape]


def power_iteration(matrix: Tensor, left: Tensor, right: Tensor, count: int, eps: float) -> None:
    """Improve the singular vectors `left` and `right` in place. It starts from `right`."""
    for _ in range(count):
        left.copy_(unit(matrix.detach() @ right, eps))
        right.copy_(unit(left @ matrix.detach(), eps))


def largest_singular_value(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return (left * (matrix @ right)).sum()
