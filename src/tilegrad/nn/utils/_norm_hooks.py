"""PyTorch's older weight and spectral normalisation, which set the weight before each call."""

from dataclasses import dataclass
from typing import ClassVar, TypeVar

from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._module import Module
from tilegrad.nn._parameter import Parameter
from tilegrad.nn.utils import _norms

M = TypeVar("M", bound=Module)


@dataclass
class _Hook:
    """`suffixes` name the parameters and buffers that the weight is computed from."""

    name: str
    suffixes: ClassVar[tuple[str, ...]]

    def parts(self, module: Module) -> list[Tensor]:
        return [getattr(module, f"{self.name}_{suffix}") for suffix in self.suffixes]

    def weight(self, module: Module) -> Tensor:
        raise NotImplementedError

    def __call__(self, module: Module, inputs: object) -> None:
        setattr(module, self.name, self.weight(module))


@dataclass
class _WeightNorm(_Hook):
    dim: int | None
    suffixes = "g", "v"

    def weight(self, module: Module) -> Tensor:
        magnitude, direction = self.parts(module)
        return _norms.weight_from_norm(magnitude, direction, self.dim)


@dataclass
class _SpectralNorm(_Hook):
    dim: int
    iterations: int
    eps: float
    suffixes = "orig", "u", "v"

    def weight(self, module: Module) -> Tensor:
        original, left, right = self.parts(module)
        matrix = _norms.as_matrix(original, self.dim)
        return original / _norms.largest_singular_value(matrix, left, right)

    def __call__(self, module: Module, inputs: object) -> None:
        if module.training:
            original, left, right = self.parts(module)
            matrix = _norms.as_matrix(original, self.dim)
            _norms.power_iteration(matrix.T, right, left, self.iterations, self.eps)
        super().__call__(module, inputs)


def _parameter(module: Module, name: str) -> Parameter:
    if (parameter := module._parameters.get(name)) is None:
        raise ValueError(
            f"{type(module).__name__} has no parameter {name!r}; is it normalised already?"
        )
    return parameter


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Replace a parameter by its magnitudes, `name`_g, and its directions, `name`_v."""
    weight, hook = _parameter(module, name).detach(), _WeightNorm(name, dim)
    module.register_parameter(f"{name}_g", Parameter(_norms.norm_except_dim(weight, dim)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    delattr(module, name)
    module.register_forward_pre_hook(hook)
    hook(module, ())
    return module


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Divide a parameter, kept as `name`_orig, by an estimate of its largest singular value."""
    _norms.check_iterations(n_power_iterations)
    weight, dim = _parameter(module, name), _norms.output_axis(module, dim)
    left, right = _norms.random_vectors(_norms.as_matrix(weight, dim), eps)
    delattr(module, name)
    module.register_parameter(f"{name}_orig", weight)
    module.register_buffer(f"{name}_u", left)
    module.register_buffer(f"{name}_v", right)
    setattr(module, name, weight.detach())  # So that initialising it still reaches the parameter.
    module.register_forward_pre_hook(_SpectralNorm(name, dim, n_power_iterations, eps))
    return module


def _remove(module: M, name: str, kind: type[_Hook]) -> M:
    for number, hook in module._forward_pre_hooks.items():
        if isinstance(hook, kind) and hook.name == name:
            setattr(module, name, Parameter(hook.weight(module).detach()))
            for suffix in hook.suffixes:
                delattr(module, f"{name}_{suffix}")
            del module._forward_pre_hooks[number]
            return module
    raise ValueError(f"{name!r} of this {type(module).__name__} is not normalised in that way")


def remove_weight_norm(module: M, name: str = "weight") -> M:
    """Make the weight, as it is now, a plain parameter again."""
    return _remove(module, name, _WeightNorm)


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    """Make the weight, as it is now, a plain parameter again."""
    return _remove(module, name, _SpectralNorm)
