"""How far apart two vectors are."""

from tilegrad._graph.node import broadcast_shapes
from tilegrad._tensor.tensor import Tensor, checked_tensor
from tilegrad.nn._layers.normalization import normalize
from tilegrad.nn._module import Layer


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    shape = broadcast_shapes(x1.shape, x2.shape)
    a, b = (normalize(x.expand(shape), 2, dim, eps) for x in (x1, x2))
    return (a * b).sum(dim)


def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The p-norm of `x1 - x2 + eps`, along the last dimension."""
    return (checked_tensor(x1) - x2 + eps).norm(p, -1, keepdim)


class CosineSimilarity(Layer):
    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__()
        self.dim, self.eps = dim, eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Layer):
    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        super().__init__()
        self.norm, self.eps, self.keepdim = p, eps, keepdim

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)
