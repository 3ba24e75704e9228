"""Less common activations, layers, losses and containers, beside PyTorch's."""

import copy
import re
from collections import OrderedDict

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.beside_pytorch import (
    compare,
    compare_layer,
    eagerly,
    evaluate,
    normal,
    table,
    torch,
    whole,
)
from tilegrad import nn

ARRAYS = {
    "x": np.append(normal(9) * 2, np.float32([0, 0.5, -1, 90, -90])),
    "images": normal(2, 4, 6, 4),
    "a": normal(5, 4),
    "b": normal(5, 4, seed=1),
    "c": normal(5, 4, seed=2),
    "signs": np.array([1, -1, -1, 1, -1]),
    "labels": whole(0, 4, 5),
    "tokens": np.array([1, 0, 4, 4, 0, 0, 2, 3]),
    "offsets": np.array([0, 4, 6, 6, 8]),
    "frames": normal(6, 3, 4),
    "texts": np.array([[1, 1, 2], [3, 2, 0], [2, 2, 2]]),
}


@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
@table("""
    F.selu(x), F.celu(x, 2), F.hardtanh(x, -1, 0.5), F.threshold(x, 0.5, 3), F.relu_(x * 1)
    F.hardshrink(x), F.softshrink(x), F.softsign(x), F.tanhshrink(x), F.glu(a), F.softmin(a, 0)
    F.lp_pool2d(images.relu(), 2, (3, 2), 2, True), F.lp_pool3d(images, 4, 2)
    F.margin_ranking_loss(a[:, 0], b[:, 0], signs, 0.3), F.hinge_embedding_loss(a[:, 0], signs)
    F.cosine_embedding_loss(a, b, signs, -0.2, reduction='none')
    F.triplet_margin_loss(a, b, c, 0.5, 1, swap=True), F.pairwise_distance(a, b[0], 3, 0.1, True)
    F.lp_pool1d(a, inf, 2)  # since 2.13
    F.soft_margin_loss(a, b.detach())
    F.multi_margin_loss(a, labels, 2, 0.5, b[0].detach()), F.multi_margin_loss(a[0], labels[0])
    F.multilabel_soft_margin_loss(a, b.sigmoid(), c[0], reduction='none')
    F.poisson_nll_loss(a.exp(), b.abs() * 2, False, True), F.gaussian_nll_loss(a, b, 2.0)
    F.gaussian_nll_loss(a, b, c[:, 0].abs(), True, 0.5), F.gaussian_nll_loss(a, b, c[:1].exp())
    F.embedding_bag(tokens, a, offsets, mode='max', include_last_offset=True, padding_idx=0)
    F.embedding_bag(tokens, a, offsets[:3], mode='sum', per_sample_weights=x[:8])
    F.ctc_loss(frames.log_softmax(2), texts, T.tensor([6, 4, 5]), T.tensor([3, 2, 0]))
    F.ctc_loss(frames.log_softmax(2), texts, [6, 4, 4], [3, 2, 3], 0, 'none', True)
    F.ctc_loss(frames, texts.flatten()[3:8], [6, 6, 2], [3, 1, 1], 1, 'sum')
    F.ctc_loss(frames[:, 0].log_softmax(1), texts[0], T.tensor(5), T.tensor(3))
""")
@pytest.mark.parametrize("wrap", [eagerly, pytest.param(tg.compile, marks=pytest.mark.exhaustive)])
def test_functions(expression, wrap, device):
    compare(expression, ARRAYS, device, wrap)


@pytest.mark.slow
@pytest.mark.spread(3)
@pytest.mark.exhaustive_on("opencl")
@table("""
    nn.Sequential(nn.SELU(), nn.CELU(2), nn.Hardtanh(-0.5, 2), nn.LogSigmoid(), nn.GLU(1)), a
    nn.Sequential(nn.Softshrink(0.1), nn.Hardshrink(), nn.Threshold(1, -1), nn.Softmin(1)), a
    nn.Sequential(nn.PixelUnshuffle(2), nn.ChannelShuffle(2), nn.Softmax2d()), images
    nn.Sequential(nn.LocalResponseNorm(2, 0.5), nn.LPPool2d(2, 2), nn.Tanhshrink()), images
    nn.Bilinear(4, 4, 3), a, b
    nn.EmbeddingBag(5, 3, padding_idx=-1), tokens, offsets
    nn.EmbeddingBag(5, 3, mode='max'), texts
    nn.PairwiseDistance(1), a, b
    nn.CosineSimilarity(0), a, b
    nn.TripletMarginWithDistanceLoss(distance_function=nn.CosineSimilarity()), a, b, c
    nn.HingeEmbeddingLoss(reduction='sum'), a, labels[:4] * 0 - 1
    nn.MarginRankingLoss(), a, b, signs[:, None]
    nn.MultiMarginLoss(), a, labels
    nn.MultiLabelSoftMarginLoss(), a, b
    nn.PoissonNLLLoss(), a, b
""")
def test_layers(expression, device):
    compare_layer(expression, ARRAYS, device)


def holder(library):
    layers = library.nn
    root = layers.Module()
    root.listed = layers.ParameterList(
        [library.ones(1), layers.Parameter(library.zeros(2)), "text"]
    )
    root.listed += [library.ones(3)]
    root.keyed = layers.ParameterDict({"b": library.ones(1), "a": library.ones(2)})
    root.keyed.update(OrderedDict(d=library.ones(1), c=library.ones(1)))
    root.kept, root.scratch = (layers.Buffer(library.ones(2), persistent=x) for x in (True, False))
    root.register_module(
        "both", layers.Sequential(layers.ReLU()) + layers.Sequential(layers.PReLU())
    )
    return root


@table("""
    list(root.state_dict()), [name for name, _ in root.named_buffers()], list(root.keyed)
    len(root.listed), root.listed[-1].tolist(), len(root.listed[1:]), root.listed[2]
    root.keyed.pop('a').requires_grad, 'a' in root.keyed, root.keyed.get('z', 1), len(root.keyed)
    root.get_parameter('both.1.weight').tolist(), root.get_buffer('kept').requires_grad
    type(root.both.pop(0)).__name__, list(copy(root).state_dict()), type(root.both).__name__
    nn.utils.vector_to_parameters(T.arange(12.0), root.parameters()), root.keyed['a'].tolist()
    nn.utils.parameters_to_vector(root.parameters()).tolist(), nn.init.calculate_gain('conv3d')
    nn.modules.utils._pair(3), nn.modules.utils._triple([1, 2]), nn.GRU(1, 1, 2)._all_weights
    isinstance(nn.InstanceNorm2d(1), nn.modules.batchnorm._BatchNorm)
""")
def test_containers_and_helpers(expression):
    ours, theirs = (
        evaluate(expression, x, root=holder(x), copy=copy.deepcopy) for x in (tg, torch)
    )
    assert ours == theirs


def test_gumbel_softmax_draws_classes_by_their_chances():
    tg.manual_seed(0)
    logits = tg.tensor([0.1, 0.3, 0.6]).log().repeat(10000, 1).requires_grad_()
    hot = F.gumbel_softmax(logits, 0.5, hard=True)
    hot[:, 0].sum().backward()
    assert set(hot.numpy().flat) == {0, 1}
    np.testing.assert_allclose(hot.numpy().mean(0), [0.1, 0.3, 0.6], atol=0.02)
    assert np.sign(logits.grad.numpy().sum(0)).tolist() == [1, -1, -1]


@pytest.mark.slow
def test_a_text_that_cannot_fit_its_frames_has_an_infinite_loss():
    assert nn.CTCLoss()(tg.zeros(2, 1, 2), tg.tensor([[1, 1]]), [2], [2]).item() == np.inf


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_last_offset_that_leaves_tokens_out_is_an_error(mode):
    layer = nn.EmbeddingBag(3, 2, mode=mode, include_last_offset=True)
    with pytest.raises(IndexError, match="last offset must be the tokens' count, 3"):
        layer(tg.tensor([0, 1, 2]), tg.tensor([0, 1, 2])).numpy()


def test_offsets_that_fall_are_an_error():
    bags = nn.EmbeddingBag(3, 2)(tg.tensor([0, 1, 2]), tg.tensor([0, 9, 1]))
    with pytest.raises(IndexError, match="never fall"):
        bags.numpy()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("F.glu(T.ones(2, 3))", "must be even"),
        ("nn.Bilinear(2, 3, 1)(T.ones(4, 3), T.ones(4, 2))", "not [4, 3] and [4, 2]"),
        ("nn.EmbeddingBag(3, 2)(T.tensor([1]))", "vector of offsets"),
        ("F.ctc_loss(T.ones(4, 1, 3), T.tensor([[1]]), [5], [1])", "from 0 to 4, not [5]"),
        ("F.ctc_loss(T.ones(4, 2, 3), T.tensor([1, 2, 1]), [4, 4], [1, 1])", "their 2 labels"),
        ("F.margin_ranking_loss(T.ones(2, 1), T.ones(2, 1), T.ones(2))", "[2, 1], [2, 1], [2]"),
        ("F.gaussian_nll_loss(T.ones(2, 3), T.ones(2, 3), T.ones(3))", "not [3]"),
        ("F.pixel_unshuffle(T.ones(1, 3, 4), 2)", "must divide"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        evaluate(mistake, tg)


@table("""
    F.pixel_shuffle(x, 1)
    F.pixel_shuffle(x, 2)
    F.pixel_unshuffle(x, 1)
    F.channel_shuffle(x, 1)
""")
def test_a_shuffle_copies_even_if_it_moves_nothing(expression):
    x = tg.zeros(2, 4, 1, 1)
    evaluate(expression, tg, x=x).add_(1)
    assert not x.any()
