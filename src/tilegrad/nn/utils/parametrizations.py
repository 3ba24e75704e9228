"""Weight and spectral normalisation, as parametrizations."""

from typing import TypeVar

from tilegrad._tensor.tensor import Tensor, checked_tensor
from tilegrad.nn._module import Module
from tilegrad.nn.utils import _norms
from tilegrad.nn.utils.parametrize import register_parametrization

__all__ = ["spectral_norm", "weight_norm"]

M = TypeVar("M", bound=Module)
FIRST_ITERATIONS = 15


class _WeightNorm(Module):
    def __init__(self, dim: int | None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, magnitude: Tensor, direction: Tensor) -> Tensor:
        return _norms.weight_from_norm(magnitude, direction, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return _norms.norm_except_dim(weight, self.dim), weight


class _SpectralNorm(Module):
    def __init__(self, weight: Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        super().__init__()
        _norms.check_iterations(n_power_iterations)
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        if weight.ndim > 1:
            matrix = _norms.as_matrix(weight, dim)
            left, right = _norms.random_vectors(matrix, eps)
            _norms.power_iteration(matrix, left, right, FIRST_ITERATIONS, eps)
            self.register_buffer("_u", left)
            self.register_buffer("_v", right)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return _norms.unit(weight, self.eps)
        matrix = _norms.as_matrix(weight, self.dim)
        if self.training:
            _norms.power_iteration(matrix, self._u, self._v, self.n_power_iterations, self.eps)
        return weight / _norms.largest_singular_value(matrix, self._u, self._v)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Learn a parameter as its magnitudes, `original0`, and its directions, `original1`."""
    return register_parametrization(module, name, _WeightNorm(dim), unsafe=True)


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Divide a parameter by its largest singular value. In training, each read refines it."""
    weight, dim = checked_tensor(getattr(module, name)), _norms.output_axis(module, dim)
    return register_parametrization(
        module, name, _SpectralNorm(weight, n_power_iterations, dim, eps)
    )
