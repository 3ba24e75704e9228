"""Layers in three dimensions, and pooling's indices, beside PyTorch's."""

import re

import numpy as np
import onnxruntime
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.beside_pytorch import compare, compare_layer, eagerly, evaluate, normal, table, torch
from tilegrad import nn

ARRAYS = {
    "volumes": normal(2, 6, 5, 4, 7),
    "images": normal(2, 3, 7, 6),
    "sequences": normal(3, 2, 9),
    "widening": normal(8, 6, 3, 2, 3),
    "narrowing": normal(2, 6, 3, 3, 3),
    "grouped": normal(4, 3, 2, 3, 1),
    "depthwise": normal(6, 1, 3, 3, 3),
    "temporal": normal(4, 6, 3, 1, 1),
    "spatial": normal(4, 6, 1, 3, 3),
    "upward": normal(6, 2, 3, 2, 2),
    "bias": normal(8),
}


def unpooled(F, dimensions, x, *window):
    """Overlapping windows that share a winner bring it different values."""
    y, indices = getattr(F, f"max_pool{dimensions}d")(x, *window, return_indices=True)
    return getattr(F, f"max_unpool{dimensions}d")(y.cumsum(-1), indices, *window, x.shape)


@pytest.mark.oclgrind
@table("""
    F.conv3d(volumes, widening, bias, (2, 1, 2), (1, 0, 2))
    F.conv3d(volumes, narrowing, bias[:2], padding=1)
    F.conv_transpose3d(volumes, upward, bias[:2], 2, (1, 0, 1), (1, 0, 0))
    *F.max_pool3d(volumes.relu(), (3, 2, 2), 2, (1, 0, 1), 1, True, True)
    F.avg_pool3d(volumes, (2, 3, 3), 2, 1, True, False)
""")
def test_windows(expression, device):
    compare(expression, ARRAYS, device)


@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@table("""
    F.conv3d(volumes[0], grouped, bias[:4], padding='same', dilation=(3, 1, 1), groups=2)
    F.conv3d(volumes, grouped, None, 2, (3, 1, 0), (2, 1, 1), 2)
    F.conv3d(volumes, depthwise, bias[:6], (2, 1, 2), 1, groups=6)
    F.conv3d(volumes, temporal, bias[:4], (2, 1, 1), (1, 0, 0)), F.conv3d(volumes, spatial)
    F.conv_transpose3d(volumes[0], upward, None, (1, 2, 3), 1, 0, 3, (2, 1, 1))
    F.conv_transpose3d(volumes[:, :4], temporal, None, (2, 1, 1), (1, 0, 0), (1, 0, 0))
    F.max_pool3d(volumes, 2), F.max_pool3d(volumes[0], (1, 2, 2), dilation=(1, 1, 2))
    F.avg_pool3d(volumes, 3, 2, 1), F.avg_pool3d(volumes, (1, 2, 2), divisor_override=3)
    *F.max_pool2d(images.relu(), 3, 2, 1, 2, True, True)
    *F.max_pool1d(sequences, 2, 1, 0, 1, False, True)
    F.adaptive_avg_pool3d(volumes, 1), F.adaptive_avg_pool3d(volumes, (2, None, 3))
    F.adaptive_avg_pool3d(volumes, (1, 2, None)), F.adaptive_max_pool3d(volumes, 1)
    *F.adaptive_max_pool3d(volumes.relu(), (2, 3, 4), True)
    *F.adaptive_max_pool2d(images, (1, 2), True)
    unpooled(F, 2, images, 3, 2, 1)
    unpooled(F, 1, sequences, 2, 2, 0), unpooled(F, 3, volumes, (3, 2, 2), (1, 2, 1), (1, 0, 0))
    F.pad(volumes, (1, 0, 2, 1, 3, -1), 'reflect'), F.pad(volumes, (0, 1, 1, 0, 2, 2), 'circular')
    F.interpolate(volumes, scale_factor=(2, 1.5, 0.6)), F.interpolate(volumes, 3, mode='area')
    F.interpolate(volumes, (7, 3, 9), mode='trilinear'), F.interpolate(sequences, 4, mode='area')
    F.interpolate(images, (11, 4), mode='bicubic'), F.interpolate(images, 5, None, 'bicubic', True)
    F.interpolate(images, scale_factor=(1.05, 2), mode='bicubic')
    F.interpolate(volumes.detach(), scale_factor=(1.1, 2.1, 1.5))
    F.interpolate(images, (3, 8), mode='bicubic', antialias=True)
    F.interpolate(images, scale_factor=0.4, mode='bilinear', antialias=True)
    F.instance_norm(volumes, weight=bias[:6]), F.group_norm(volumes, 2, bias[:6], bias[2:])
""")
def test_more_windows_and_sizes(expression, device):
    compare(expression, ARRAYS, device, eagerly, unpooled=unpooled)


@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
@table("""
    nn.Conv3d(6, 4, (3, 2, 3), padding=1, padding_mode='replicate', groups=2), volumes
    nn.ConvTranspose3d(6, 2, 2, 2), volumes
    nn.Sequential(nn.BatchNorm3d(6), nn.MaxPool3d(2), nn.AvgPool3d(2, 1, 1)), volumes
    nn.InstanceNorm3d(6, 0.1, 0.3, True, True), volumes
    nn.InstanceNorm2d(3, track_running_stats=True), sequences
    nn.InstanceNorm1d(2, momentum=None, affine=True, track_running_stats=True), sequences
    nn.Sequential(nn.AdaptiveAvgPool3d(3), nn.AdaptiveMaxPool3d(2)), volumes
    nn.ConstantPad3d(1, 2.5), volumes
    nn.Sequential(nn.ReplicationPad3d(1), nn.ReflectionPad3d((1, 0, 0, 1, 2, 0))), volumes
    nn.Sequential(nn.CircularPad1d(2), nn.ZeroPad1d((0, 1)), nn.ReflectionPad1d(1)), sequences
    nn.Sequential(nn.UpsamplingBilinear2d(5), nn.Unfold(2), nn.Fold(5, 2)), images
""")
def test_layers(expression, device):
    compare_layer(expression, ARRAYS, device)


@pytest.mark.exhaustive
@table("""
    F.conv3d(volumes, narrowing, None, 1, 1)
    F.max_pool3d(F.instance_norm(F.conv_transpose3d(volumes, upward, None, 2)), 2)
""")
def test_a_gradient_can_be_differentiated(expression, device):
    slope = f"T.autograd.grad({expression}.sin().sum(), volumes, create_graph=True)"
    compare(f"*{slope}", ARRAYS, device, eagerly)


@pytest.mark.slow
def test_a_network_over_volumes_exports_for_any_batch(tmp_path):
    layers = nn.Conv3d(6, 4, 3, padding=1), nn.BatchNorm3d(4), nn.MaxPool3d(2, 1)
    model = nn.Sequential(*layers, nn.ConvTranspose3d(4, 2, 3, 2), nn.AvgPool3d(2)).eval()
    tg.onnx.export(model, tg.tensor(ARRAYS["volumes"]), tmp_path / "volumes.onnx")
    session, x = onnxruntime.InferenceSession(tmp_path / "volumes.onnx"), normal(3, 6, 5, 4, 7)
    (theirs,) = session.run(None, {session.get_inputs()[0].name: x})
    np.testing.assert_allclose(theirs, model(tg.tensor(x)).numpy(), atol=1e-6)


def test_a_transposed_layer_takes_the_size_of_its_output():
    layer, x = nn.ConvTranspose3d(1, 2, 3, 2, 1), tg.ones(1, 1, 2, 3, 4)
    assert layer(x, output_size=(1, 2, 4, 5, 8)).shape == (1, 2, 4, 5, 8)
    with pytest.raises(ValueError, match=r"\[3, 5, 7\]"):
        layer(x, output_size=(5, 5, 8))


def test_whatever_works_in_two_dimensions_works_in_three():
    for ours, theirs in (nn, torch.nn), (F, torch.nn.functional):
        twins = {name.replace("2d", "3d") for name in ours.__all__}
        assert twins & set(dir(theirs)) <= set(ours.__all__)


@table("""
    nn.Conv3d(4, 400, 3, groups=2).weight
    nn.ConvTranspose3d(100, 8, 3).weight
    nn.init.kaiming_normal_(T.empty(100, 8, 3, 3, 3), mode='fan_out')
""")
def test_initial_weights_have_pytorchs_scale(expression):
    ours, theirs = (evaluate(expression, each).detach().numpy().std() for each in (tg, torch))
    assert ours == pytest.approx(theirs, rel=0.04)


@pytest.mark.parametrize(
    ("drop", "shape", "channels"),
    [
        (nn.Dropout3d(), (8, 9, 2, 3, 2), 72),
        (nn.Dropout3d(), (40, 2, 3, 2), 40),
        (nn.Dropout1d(), (8, 9, 12), 72),
        (nn.Dropout1d(), (40, 12), 40),
    ],
)
def test_whole_channels_are_dropped(drop, shape, channels):
    y = drop(tg.ones(shape)).numpy()
    assert {tuple(each) for each in y.reshape(channels, 12)} == {(0,) * 12, (2,) * 12}
    assert channels == 40 or (y[0] != y[1:]).any()


@pytest.mark.parametrize(("inputs", "outputs", "product"), [(4, 8, "12_to_8"), (8, 4, "8_to_12")])
def test_the_depth_joins_the_side_with_fewer_channels(inputs, outputs, product):
    step = tg.compile(nn.Conv3d(inputs, outputs, 3, padding=1).requires_grad_(False))
    names = [launch.name for launch in step.plan(tg.ones(2, inputs, 4, 5, 5)).launches]
    assert [name for name in names if name.startswith("conv")] == [f"conv_3x3_{product}_at_5"]


def test_an_index_outside_its_window_is_an_error():
    y = F.max_unpool1d(tg.ones(1, 2), tg.tensor([[0, 1]]), 2)
    with pytest.raises(IndexError, match="outside its window"):
        y.numpy()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("nn.Conv3d(1, 1, 3)(T.ones(1, 2, 5, 5))", "along the depth of [2, 5, 5]"),
        ("nn.Conv3d(1, 1, 1)(T.ones(1, 5, 5))", "[channels, depth, height, width]"),
        ("nn.BatchNorm2d(1)(T.ones(2, 1, 2, 2, 2))", "use BatchNorm3d"),
        ("nn.InstanceNorm3d(1)(T.ones(1, 2, 2))", "takes 5 dimensions"),
        ("nn.InstanceNorm1d(1)(T.ones(2, 1, 1))", "more than one value"),
        ("F.interpolate(T.ones(1, 1, 2, 2, 2), 3, mode='bicubic')", "and 2 more dimensions"),
        ("F.interpolate(T.ones(1, 1, 2, 2), 3, antialias=True)", "antialias needs"),
        ("F.max_unpool1d(T.ones(1, 2), T.ones(1, 2), 2)", "int64 indices"),
        (
            "F.max_unpool1d(T.ones(1, 2), T.ones(1, 2).long(), 2, output_size=[9])",
            "of [4], not [9]",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        evaluate(mistake, tg)


def test_alpha_dropout_keeps_the_mean_and_the_variance():
    tg.manual_seed(0)
    y = nn.AlphaDropout(0.3)(tg.randn(40000)).numpy()
    assert (y.mean(), y.std()) == pytest.approx((0, 1), abs=0.02)
    assert np.unique(y, return_counts=True)[1].max() / y.size == pytest.approx(0.3, abs=0.01)
