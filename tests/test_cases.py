"""Inputs that other libraries have got wrong. Each stands for a kind of fault."""

import functools
import math

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.engine.harness import dirty_memory
from tilegrad import nn, optim
from tilegrad._backends import registry
from tilegrad._backends.host import usable_cores
from tilegrad._backends.interface import DeviceError

NAN, INF = math.nan, math.inf


@pytest.fixture
def tensor(device):
    """Makes float32 tensors. All memory that the test gets is dirty, with guard bands."""

    def make(values, **options):
        return tg.tensor(np.asarray(values, np.float32), device=device, **options)

    with dirty_memory(registry.device(device)):
        yield make


def test_a_pointwise_convolution_heeds_its_stride(tensor):
    x = tensor(np.arange(16).reshape(1, 1, 4, 4))
    assert F.conv2d(x, tensor([[[[1]]]]), stride=2).tolist() == [[[[0, 2], [8, 10]]]]


def test_height_and_width_have_their_own_padding(tensor):
    y = F.conv2d(tensor(np.ones((1, 1, 2, 3))), tensor(np.ones((1, 1, 1, 3))), padding=(0, 1))
    assert y.tolist() == [[[[2, 3, 2], [2, 3, 2]]]]


def test_a_dilated_kernel_wider_than_the_image_is_refused(tensor):
    x, weight = tensor(np.ones((1, 1, 4, 4))), tensor(np.ones((1, 1, 3, 3)))
    with pytest.raises(ValueError, match=r"3x3 kernel.*4x4 input"):
        F.conv2d(x, weight, stride=2, dilation=2)


@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize(("winograd", "tolerance"), [(False, 0), (True, 5e-5)])
def test_a_convolution_over_more_window_elements_than_32_bits_count(device, winograd, tolerance):
    """The 1.6 GB of images are made on the device. Two filters keep the arithmetic short."""
    samples = (np.arange(128) % 7).astype(np.float32).reshape(128, 1, 1, 1)
    plane = np.random.default_rng(0).integers(0, 3, (1, 1, 224, 224)).astype(np.float32)
    weight = tg.ones(2, 64, 3, 3, device=device)

    @tg.compile(winograd=winograd)
    def convolve(samples, plane):
        return F.conv2d((samples + plane).expand(128, 64, 224, 224), weight)

    try:
        y = convolve(samples, plane).numpy()
    except DeviceError as refusal:
        assert "use a smaller batch" in str(refusal)
    else:
        sums = np.lib.stride_tricks.sliding_window_view(plane, (3, 3), (2, 3)).sum((4, 5))
        assert y.shape == (128, 2, 222, 222)
        expected = 64 * (9 * samples + sums)
        assert np.abs(y - expected).max() <= tolerance * expected.max()


def test_a_tensor_too_large_to_index_is_refused(device):
    weight = tg.ones(1024, 1, 1, 1, device=device)
    convolve = tg.compile(lambda x: F.conv2d(x.expand(128, 1, 224, 224), weight).sum())
    with pytest.raises(ValueError, match=r"\[128, 1024, 224, 224\].*smaller batch"):
        convolve.plan(np.ones((), np.float32))


def test_unfold_is_not_bound_by_a_work_group(tensor):
    x = np.random.default_rng(0).integers(1, 99, (32, 112, 112))
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1)])
    expected = np.lib.stride_tricks.sliding_window_view(padded, (112, 112), (1, 2))
    y = F.unfold(tensor(x[None]), 3, padding=1)
    np.testing.assert_array_equal(y.numpy(), expected.reshape(1, 288, 12544))


def test_fold_adds_every_window_that_covers_a_pixel(tensor):
    y = F.fold(tensor(np.ones((64, 12, 45))), (4, 8), 2, padding=1)
    np.testing.assert_array_equal(y.numpy(), np.full((64, 3, 4, 8), 4))


def test_the_gradients_from_two_consumers_add(tensor):
    x = tensor([1, 2], requires_grad=True)
    (x * 3 + x * x).sum().backward()
    assert x.grad.tolist() == [5, 7]


def test_padding_never_wins_a_max_pool(tensor):
    y = F.max_pool2d(tensor(-np.ones((1, 1, 2, 2))), 2, padding=1)
    assert y.tolist() == [[[[-1, -1], [-1, -1]]]]


def test_max_pool_of_nan_and_infinity_keeps_the_gradient_in_the_window(tensor):
    x = tensor([[[[NAN, NAN, 0, NAN, -INF, -INF]]]], requires_grad=True)
    y = F.max_pool2d(x, (1, 2))
    y.backward(tensor([[[[1, 2, 3]]]]))
    np.testing.assert_array_equal(y.numpy().ravel(), [NAN, NAN, -INF])
    windows = x.grad.numpy().reshape(3, 2)
    assert windows[0].sum() == 1
    assert windows[1:].tolist() == [[0, 2], [3, 0]]


def test_padding_takes_no_gradient_from_a_window_of_minus_infinity(tensor):
    x = tensor(np.full((1, 1, 2, 2), -INF), requires_grad=True)
    F.max_pool2d(x, 2, padding=1).backward(tensor([[[[1, 2], [3, 4]]]]))
    assert x.grad.tolist() == [[[[1, 2], [3, 4]]]]


def test_max_pool_overwrites_a_reused_gradient_buffer(tensor):
    x = tensor([[[[1, 2], [3, 4]]]], requires_grad=True)
    (x * 9).sum().backward()
    x.grad = None
    F.max_pool2d(x, 2).sum().backward()
    assert x.grad.tolist() == [[[[0, 0], [0, 1]]]]


def test_ties_share_the_gradient_of_amax(tensor):
    x = tensor([1, 1, 0], requires_grad=True)
    x.amax().backward()
    assert x.grad.tolist() == [0.5, 0.5, 0]


def test_batch_norm_adds_epsilon_under_the_root(tensor):
    y = F.batch_norm(tensor([[0.001]]), tensor([0]), tensor([1e-6]), eps=1e-5)
    assert y.item() == pytest.approx(0.001 / math.sqrt(1.1e-5), rel=16 * 2**-24)


def test_batch_norm_refuses_to_train_on_one_value_per_channel(tensor, device):
    norm = nn.BatchNorm2d(2).to(device)
    with pytest.raises(ValueError, match="per channel"):
        norm(tensor(np.full((1, 2, 1, 1), 5)))
    assert (norm.running_mean.tolist(), norm.running_var.tolist()) == ([0, 0], [1, 1])


def test_a_split_sum_is_activated_only_when_it_is_whole(tensor):
    weight = tensor([[1] * 2048 + [-1] * 2048])
    dense = tg.compile(lambda x: F.relu(F.linear(x, weight)))
    assert dense(tensor(np.ones((1, 4096)))).tolist() == [[0]]


def test_a_forward_pass_leaves_the_weights_unchanged(tensor, device):
    layer = nn.Linear(17, 16).to(device)
    before = [each.tolist() for each in layer.parameters()]
    tg.compile(layer)(tensor(np.ones((3, 17))))
    assert [each.tolist() for each in layer.parameters()] == before


@pytest.mark.parametrize("batch", [1, 7])
def test_any_number_of_threads_gives_the_same_bits(batch, request):
    request.addfinalizer(functools.partial(tg.set_num_threads, usable_cores()))
    images = np.random.default_rng(0).normal(size=(batch, 3, 40, 40)).astype(np.float32)

    def train(threads):
        tg.set_num_threads(threads)
        tg.manual_seed(0)
        model = nn.Sequential(
            *(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Dropout(0.2)),
            *(nn.Conv2d(32, 16, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16 * 18 * 18, 10)),
        )
        optimizer = optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

        @tg.compile
        def step(x):
            optimizer.zero_grad()
            F.cross_entropy(model(x), tg.arange(batch)).backward()
            optimizer.step()

        for _ in range(3):
            step(images)
        return [each.numpy().tobytes() for each in model.state_dict().values()]

    assert train(1) == train(2) == train(3)


def test_an_infinite_logit_that_agrees_with_its_target_costs_nothing():
    logits, targets = tg.tensor([-np.inf, np.inf, 0], requires_grad=True), tg.tensor([0.0, 1, 1])
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([0, 0, np.log(2)])
    assert logits.grad.tolist() == [0, 0, -0.5]
