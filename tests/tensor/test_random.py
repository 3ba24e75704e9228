"""Random draws have PyTorch's shapes, types and moments, with and without a generator."""

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import evaluate, table, torch

DRAWS = table("""
    T.rand(20000, generator=g, device=x.device)
    T.randn_like(x, generator=g)
    T.rand_like(x, generator=g, dtype=T.float16)
    T.randint(-2, 3, (20000,), generator=g, dtype=T.int32)
    T.randint_like(x, 3, generator=g)
    T.normal(1, 0.5, (20000,), generator=g)
    T.normal(x, x[:1], generator=g)
    T.bernoulli(x, generator=g)
    x.bernoulli(0.9, generator=g)
    x.bool().bernoulli_(generator=g)
    x.long().bernoulli_(x[0], generator=g)
    x.uniform_(1, 3, generator=g)
    x.normal_(1, 0.5, generator=g)
    x.exponential_(2, generator=g)
    T.multinomial(x[0, :3].cumsum(0), 20000, True, generator=g)
    x.view(-1, 4).cumsum(1).multinomial(2, generator=g)
    nn.init.kaiming_normal_(x, generator=g)
    nn.init.xavier_normal_(x, generator=g)
    nn.init.xavier_uniform_(x, generator=g)
    nn.init.trunc_normal_(x, generator=g)
    nn.init.orthogonal_(x, generator=g)
""")


def drawn(expression, library, generator, device="cpu"):
    x = library.full((100, 200), 0.25, device=device)
    return evaluate(expression, library, x=x, g=generator).cpu().numpy()


@DRAWS
@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
def test_draws_are_like_pytorchs(expression, device):
    tg.manual_seed(0)
    theirs = drawn(expression, torch, torch.Generator())
    for generator in None, tg.Generator():
        ours = drawn(expression, tg, generator, device)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        moments = [[x.astype(float).mean(), x.astype(float).std()] for x in (ours, theirs)]
        np.testing.assert_allclose(*moments, atol=0.06 * moments[1][1])


@DRAWS
@pytest.mark.slow
def test_a_generator_alone_decides_its_draws(expression):
    generator, results = tg.Generator().manual_seed(5), []
    for seed in range(2):
        tg.manual_seed(seed)
        results.append(drawn(expression, tg, generator.manual_seed(5)))
    assert (results[0] == results[1]).all()
    assert (results[0] != drawn(expression, tg, generator)).any()


def test_a_compiled_function_goes_on_through_its_generator():
    first, second = tg.Generator(), tg.Generator()
    noise = tg.compile(lambda: tg.randn((), generator=first))
    assert [noise().item() for _ in range(4)] == tg.randn(4, generator=second).tolist()


def test_the_seed_gives_a_generator():
    assert tg.manual_seed(7).initial_seed() == 7


def test_certain_coins_and_impossible_ones():
    assert tg.tensor([0.0, 1]).bernoulli().tolist() == [0, 1]
    with pytest.raises(IndexError, match="from 0 to 1"):
        tg.tensor([0, np.nan]).bernoulli().tolist()
    with pytest.raises(ValueError, match="from 0 to 1"):
        tg.ones(2).bernoulli_(2)
    with pytest.raises(TypeError, match=r"tg\.Generator"):
        tg.rand(2, generator=np.random.default_rng())


@pytest.mark.parametrize("dtype", [each.value for each in tg.dtype if each is not tg.bool])
def test_the_limits_of_types_are_pytorchs(dtype):
    name = "finfo" if "float" in dtype else "iinfo"
    ours, theirs = (getattr(T, name)(getattr(T, dtype)) for T in (tg, torch))
    assert vars(ours) == {field: getattr(theirs, field) for field in vars(ours)}
