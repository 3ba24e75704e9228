"""Darknet's layers and its update, against what Darknet computes."""

import math
import re

import numpy as np
import pytest

import tilegrad as tg
from tests.darknet.files import infer, layers_cfg, material, weights_bytes, write_cfg
from tilegrad._training.loop.darknet_sgd import DarknetSGD
from tilegrad._training.placement import Placement
from tilegrad.darknet import _recipe
from tilegrad.darknet._cfg import parse
from tilegrad.darknet._files import describe
from tilegrad.darknet._layers.activations import ACTIVATIONS
from tilegrad.darknet._schedule import schedule

CASES = (
    *("avgpool_softmax", "connected", "conv_bn_leaky", "conv_default_activation", "reorg"),
    *("maxpool_2_1", "maxpool_2_2", "maxpool_3_2", "maxpool_5_1", "route", "route_groups"),
    *("shortcut_larger_source", "shortcut_unequal_channels"),
)
X = np.random.default_rng(0).normal(size=(2, 4, 6, 6)).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.oclgrind
@pytest.mark.parametrize("name", CASES)
def test_a_layer_gives_darknets_output(name, device, tmp_path):
    weights, case = material(f"cases/{name}.weights"), np.load(material(f"cases/{name}.npz"))
    model = tg.darknet.load(material(f"cases/{name}.cfg"), weights)
    output = infer(model, case["input"], device).numpy()
    np.testing.assert_allclose(output, case["expected"], rtol=1e-4, atol=2e-5, strict=True)
    tg.darknet.save(model, tmp_path / "again.weights")
    assert (tmp_path / "again.weights").read_bytes() == weights.read_bytes()


def spread(x):
    result = np.zeros((2, 4, 12, 12), np.float32)
    result[..., ::2, ::2] = x
    return result


def doubled(x):
    return x.repeat(2, 2).repeat(2, 3)


def in_two_groups(x):
    powers = np.exp(x.reshape(2, 2, -1) / 2)
    return (powers / powers.sum(2, keepdims=True)).reshape(2, -1)


def local_means():
    """Of windows of 4 at a stride of 2, with one pixel of padding before and two after."""
    padded = np.pad(X, [(0, 0), (0, 0), (1, 2), (1, 2)], constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (4, 4), (2, 3))
    return np.nanmean(windows[:, :, ::2, ::2], (4, 5))


@pytest.mark.oclgrind
@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("[upsample] scale=-3", -3 * doubled(X)),
        ("[dropout] [upsample] [shortcut] from=0", doubled(X) + spread(X)),
        ("[dropout] [dropout] [shortcut] from=0,-1 activation=logistic", sigmoid(3 * X)),
        ("[dropout] [avgpool] [scale_channels] from=0", X * X.mean((2, 3), keepdims=True)),
        (
            "[dropout] [route] layers=0 groups=4 [scale_channels] from=0 scale_wh=1",
            X * X[:, :1],
        ),
        (
            "[dropout] [upsample] stride=1 scale=2 [route] layers=1,0 groups=2 group_id=1",
            np.concatenate([2 * X[:, 2:], X[:, 2:]], 1),
        ),
        ("[maxpool] size=1 stride_x=2 stride_y=3", X[..., ::3, ::2]),
        ("[softmax] groups=2 temperature=2 [cost]", in_two_groups(X)),
        ("[dropout] [upsample] stride=1 scale=2 [sam] from=0", 2 * X * X),
        ("[local_avgpool] size=4 stride=2", local_means()),
        (
            "[reorg3d] stride=2",
            np.concatenate([X[..., row::2, column::2] for row, column in np.ndindex(2, 2)], 1),
        ),
        ("[crop] crop_height=3 crop_width=4 flip=1", 2 * X[..., 1:4, 1:5] - 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_layers_without_weights(layers, expected, device, tmp_path):
    output = infer(tg.darknet.load(layers_cfg(tmp_path, layers)), X, device).numpy()
    np.testing.assert_allclose(output, expected, rtol=1e-5, atol=1e-6, strict=True)


def test_in_training_a_crop_is_any_window_and_may_be_mirrored(tmp_path):
    cfg = layers_cfg(tmp_path, "[crop] crop_height=5 crop_width=4 flip=1 noadjust=1")
    found = tg.darknet.load(cfg)(tg.tensor(X[:1].repeat(200, 0))).numpy()
    windows = [X[0, :, y : y + 5, x : x + 4] for y, x in np.ndindex(2, 3)]
    expected = {each.tobytes() for window in windows for each in (window, window[..., ::-1])}
    assert {each.tobytes() for each in found} == expected


def test_a_shared_convolution_has_no_weights_of_its_own(tmp_path):
    layer = "[conv] activation=linear "
    cfg = layers_cfg(tmp_path, f"{layer}{layer}share_index=0 {layer}share_index=-1", (1, 6, 6))
    (weights := tmp_path / "w").write_bytes(weights_bytes([1, 2]))
    model = tg.darknet.load(cfg, weights)
    assert list(model.state_dict()) == ["layers.0.bias", "layers.0.weight"]
    np.testing.assert_allclose(infer(model, X[:, :1]).numpy(), 8 * X[:, :1] + 7, atol=1e-5)


@pytest.mark.oclgrind
def test_groups_and_dilation_which_multiplies_the_padding(device, tmp_path):
    cfg = layers_cfg(
        tmp_path, "[conv] filters=2 groups=2 size=3 dilation=2 pad=1 activation=linear"
    )
    kernel = np.random.default_rng(1).normal(size=(2, 2, 3, 3))
    (weights := tmp_path / "w").write_bytes(weights_bytes([5, 7, *kernel.flat]))
    padded = np.pad(X, [(0, 0), (0, 0), (2, 2), (2, 2)]).reshape(2, 2, 2, 10, 10)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (5, 5), (3, 4))[..., ::2, ::2]
    expected = np.einsum("ngchwij,gcij->nghw", windows, kernel) + np.reshape([5, 7], (2, 1, 1))
    output = infer(tg.darknet.load(cfg, weights), X, device).numpy()
    np.testing.assert_allclose(output, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "values", "version", "expected"),
    [
        ("[connected] batch_normalize=1 activation=linear", [1, 2, 3, 4, 25], (0, 2, 0), 10.6),
        ("[conv] batch_normalize=1 activation=linear", [1, 3, 4, 25, 2], (0, 2, 0), 10.6),
        ("[batchnorm]", [3, 4, 25], (0, 2, 0), 3.6),
        ("[batchnorm]", [1, 3, 4, 25], (0, 2, 5), 4.6),
    ],
)
def test_the_order_of_batch_norms_arrays(layer, values, version, expected, tmp_path):
    (weights := tmp_path / "w").write_bytes(weights_bytes(values, version))
    model = tg.darknet.load(layers_cfg(tmp_path, layer, (1, 1, 1)), weights)
    assert infer(model, [[10.0]]).item() == pytest.approx(expected)
    tg.darknet.save(model, weights)
    assert weights.read_bytes() == weights_bytes(values, version)


def test_activations():
    x = np.linspace(-7, 7, 29, dtype=np.float32)
    expected = {
        "linear": x,
        "leaky": np.maximum(x, 0.1 * x),
        "relu": x.clip(0),
        "relu6": x.clip(0, 6),
        "logistic": sigmoid(x),
        "tanh": np.tanh(x),
        "mish": x * np.tanh(np.log1p(np.exp(x))),
        "hard_mish": np.select([x > 0, x > -2], [x, x * x / 2 + x]),
        "swish": x * sigmoid(x),
        "gelu": 0.5 * x * (1 + np.tanh(0.797885 * x + 0.035677 * x**3)),
        "elu": np.where(x >= 0, x, np.expm1(x)),
        "selu": 1.0507 * np.where(x >= 0, x, 1.6732 * np.expm1(x)),
        "relie": np.maximum(x, 0.01 * x),
        "ramp": x * (x > 0) + 0.1 * x,
        "loggy": 2 * sigmoid(x) - 1,
        "hardtan": x.clip(-1, 1),
        "lhtan": np.select([x < 0, x > 1], [0.001 * x, 0.001 * (x - 1) + 1], x),
        "plse": np.select([x < -4, x > 4], [0.01 * (x + 4), 0.01 * (x - 4) + 1], x / 8 + 0.5),
    }
    found = tg.compile(lambda x: {name: each(x) for name, each in ACTIVATIONS.items()})(x)
    for name, values in found.items():
        np.testing.assert_allclose(values.numpy(), expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    "name", ["cifar", "darknet", "darknet19", "resnet18", "tiny", "yolov2-tiny", "yolov3-tiny"]
)
def test_public_networks_have_darknets_shapes_and_sizes(name):
    layers = describe(material(f"cfg/{name}.cfg")).layers
    _, *rows, size = material(f"cfg/{name}.txt").read_text().strip().splitlines()
    assert 20 + 4 * sum(layer.weight_count for layer in layers) == int(size.split()[-1])
    rows = [row for row in rows if row.split()[0].isdecimal()]
    for layer, row in zip(layers, rows, strict=True):
        if found := re.search(r"-> *(\d+) x *(\d+) x *(\d+)", row):
            assert layer.shape == tuple(map(int, reversed(found.groups()))), row
        elif found := re.search(r"-> *(\d+)$", row):
            assert math.prod(layer.shape) == int(found[1]), row
        if found := re.search(r"([\d.]+) BFLOPs", row):
            assert f"{layer.operations / 1e9:.3f}" == found[1]


def test_yolov4_tiny_has_two_heads():
    heads = describe(material("cfg/yolov4-tiny.cfg")).heads
    assert [(x.shape, x.stretch) for x in heads] == [((255, 13, 13), 1.05), ((255, 26, 26), 1.05)]


def descend(model, trace, device):
    """The mean loss of each update."""
    placement, recipe = Placement.choose(device, "float32"), _recipe.recipe(model, 12)
    sgd = DarknetSGD(model.to(device).train(), recipe, placement)
    learn, losses = placement.compile(sgd.learn), []
    for inputs, labels in zip(trace["x"], trace["y"].argmax(2), strict=True):
        passes = zip(*(np.split(x, recipe.subdivisions) for x in (inputs, labels)), strict=True)
        losses.append(np.mean([learn(*each)[0].item() for each in passes]))
        sgd.finish()
    return losses


@pytest.mark.oclgrind
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"subdivisions=2": "subdivisions=1"},
        {"rate=0.5": "rate=0.25", "decay=0.01": "decay=0.02", "[softmax]": "[softmax]\n[cost]"},
    ],
    ids=["as it is", "in one pass", "a cost layer doubles the gradient"],
)
def test_three_updates_give_darknets_weights(changes, device, tmp_path):
    text = material("cases/train_sgd.cfg").read_text()
    for old, new in changes.items():
        text = text.replace(old, new)
    model = tg.darknet.load(write_cfg(tmp_path, text), material("cases/train_sgd.weights"))
    trace = np.load(material("cases/train_sgd.npz"))
    np.testing.assert_allclose(descend(model, trace, device), trace["loss"], rtol=1e-5)
    tg.darknet.save(model, tmp_path / "after")
    files = tmp_path / "after", material("cases/train_sgd_after3.weights")
    np.testing.assert_allclose(*(np.fromfile(x, "<f4", offset=20) for x in files), atol=2e-6)


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ("", {1: 1, 99: 1}),
        ("burn_in=10 policy=poly max_batches=20", {5: 0.5**4, 10: 0.5**4, 15: 0.25**4, 20: 0}),
        ("policy=step step=10 scale=.5", {9: 1, 10: 0.5, 25: 0.25}),
        ("policy=steps steps=5,8 scales=10,.01", {4: 1, 5: 10, 8: 0.1}),
        ("policy=steps steps=8,5 scales=10,.01", {5: 1, 8: 0.1}),
        ("policy=exp gamma=.5", {3: 0.125}),
        ("policy=sigmoid gamma=2 step=10", {10: 0.5, 11: sigmoid(-2), 10**6: 0}),
        ("policy=sgdr sgdr_cycle=4 learning_rate_min=0", {2: 0.5, 4: 0, 8: 0.5, 12: 0}),
        ("policy=sgdr sgdr_cycle=4 sgdr_mult=1 learning_rate_min=.0002", {8: 0.2, 10: 0.6}),
    ],
)
def test_rate_policies(settings, factors):
    rate = schedule(parse("\n".join(f"[net] {settings} [softmax]".split()), "a.cfg")[0])
    assert {t: rate(t) for t in factors} == pytest.approx(factors)
