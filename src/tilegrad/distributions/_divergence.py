"""The Kullback-Leibler divergence between two distributions of one kind."""

import math

from tilegrad._tensor.tensor import Tensor
from tilegrad.distributions._discrete import Bernoulli, Categorical
from tilegrad.distributions._distribution import Distribution, Independent, sum_of_last
from tilegrad.distributions._normal import Normal
from tilegrad.nn.functional import logsigmoid


def _kl_term(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    """One outcome's term. It is 0 where `p` is, and otherwise infinite where `q` is 0."""
    is_left_out = (p == 0) | (q == 0)
    term = p * log_ratio.masked_fill(is_left_out, 0)
    return term.masked_fill((q == 0) & (p != 0), math.inf)


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """KL(p || q), in the shape of their batches."""
    if isinstance(p, Normal) and isinstance(q, Normal):
        ratio = (p.scale / q.scale).square()
        return (ratio + ((p.loc - q.loc) / q.scale).square() - 1 - ratio.log()) * 0.5
    if isinstance(p, Categorical) and isinstance(q, Categorical):
        return _kl_term(p.probs, q.probs, p.logits - q.logits).sum(-1)
    if isinstance(p, Bernoulli) and isinstance(q, Bernoulli):
        ones = _kl_term(p.probs, q.probs, logsigmoid(p.logits) - logsigmoid(q.logits))
        zeros = _kl_term(1 - p.probs, 1 - q.probs, logsigmoid(-p.logits) - logsigmoid(-q.logits))
        return ones + zeros
    if isinstance(p, Independent) and isinstance(q, Independent):
        if (count := p.reinterpreted_batch_ndims) != q.reinterpreted_batch_ndims:
            raise NotImplementedError(f"{p} and {q} have events of different dimensions")
        return sum_of_last(kl_divergence(p.base_dist, q.base_dist), count)
    raise NotImplementedError(
        f"no divergence is known between {type(p).__name__} and {type(q).__name__}; "
        "estimate it from log_prob of samples"
    )
