"""The built-in models, their recipes, and `tg.fit`."""

import numpy as np
import pytest

import tilegrad as tg
from tests.data.made_up import colour_images
from tilegrad import nn
from tilegrad._errors import InputError
from tilegrad.data._sampler import batch_sizes
from tilegrad.models._catalogue import CATALOGUE, name_for


def small_model():
    tg.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))


TRAIN, VALID = colour_images(42, (8, 8)), colour_images(11, (8, 8))


@pytest.mark.exhaustive_on("opencl")
def test_the_result_describes_the_trained_model(device):
    model = small_model()
    result = tg.fit(model, TRAIN, VALID, epochs=4, lr=0.02, device=device, precision="float32")
    inputs = ((VALID.pixels / 255 - result.mean) / result.std).transpose(0, 3, 1, 2)
    logits = model(tg.tensor(inputs, device=device)).detach().numpy().astype(float)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(VALID)), VALID.labels]
    assert result.loss == pytest.approx(losses.mean(), rel=1e-4)
    assert result.accuracy == (logits.argmax(1) == VALID.labels).mean() == 1
    assert result.device == device


@pytest.mark.parametrize(("keep_last", "epoch"), [(False, 1), (True, 3)])
def test_the_epoch_with_the_lowest_held_out_loss_is_kept(keep_last, epoch):
    """The held-out labels are all wrong, so every epoch makes their loss worse."""
    model, wrong = (
        small_model(),
        tg.data.Images(TRAIN.pixels, (TRAIN.labels + 1) % 3, TRAIN.classes),
    )
    result = tg.fit(model, TRAIN, wrong, epochs=3, device="cpu", keep_last=keep_last)
    inputs = ((wrong.pixels / 255 - result.mean) / result.std).transpose(0, 3, 1, 2)
    loss = nn.functional.cross_entropy(model(tg.tensor(inputs).float()), tg.tensor(wrong.labels))
    assert (result.epoch, result.loss) == (epoch, pytest.approx(loss.item(), rel=1e-4))


@pytest.mark.parametrize("augment", [False, True])
def test_left_and_right_are_told_apart_unless_flips_are_asked_for(augment):
    labels, ramp = np.arange(64) % 2, np.tile(np.linspace(0, 255, 8), (3, 8, 1)).transpose(1, 2, 0)
    pixels = np.array([ramp, ramp[:, ::-1]], np.uint8)[labels]
    arrows = tg.data.Images(pixels, labels, ["right", "left"])
    options = {"epochs": 8, "lr": 0.01, "augment": augment, "device": "cpu", "keep_last": True}

    def trained(**flip):
        tg.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
        return tg.fit(model, arrows, arrows, **options, **flip)

    assert trained().loss < 0.01
    assert trained(flip=True).loss > 0.3


def test_a_seed_fixes_the_weights():
    def weights(seed):
        model = small_model()
        tg.fit(model, TRAIN, VALID, epochs=2, augment=True, device="cpu", seed=seed)
        return model[1].weight.detach().numpy().tobytes()

    assert weights(1) == weights(1) != weights(2)


def test_a_run_compiles_and_runs_its_python_once_for_each_batch_size(python_runs, compilations):
    tg.fit(small_model(), TRAIN, VALID, epochs=3, device="cpu")
    assert (python_runs, len(compilations)) == ([(16,), (10,), (11,)], 3)


@pytest.mark.parametrize(
    ("samples", "sizes"), [(8, [4, 4]), (10, [4, 4, 2]), (9, [4, 5]), (3, [3]), (1, [1])]
)
def test_every_sample_is_in_a_batch_and_none_is_left_alone(samples, sizes):
    assert batch_sizes(samples, 4) == sizes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 1e30}, "diverged.* below 1e\\+30"),
        ({"lr": float("nan")}, "positive number"),
        ({"epochs": 0}, "at least 1"),
        ({"batch_size": 0}, "at least 1"),
        ({"batch_size": 1}, "batches of 1"),
        ({"precision": "half"}, "float32, tf32, bfloat16"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(InputError, match=message):
        tg.fit(small_model(), TRAIN, VALID, device="cpu", **options)


def test_data_that_does_not_suit_the_model():
    with pytest.raises(InputError, match=r"3x8x8 .* against 3x6x6"):
        tg.fit(small_model(), TRAIN, colour_images(3), device="cpu")
    with pytest.raises(TypeError, match=r"tg\.data\.Images, not a tuple"):
        tg.fit(small_model(), (TRAIN.pixels, TRAIN.labels), VALID)
    with pytest.raises(InputError, match="at least 8 pixels"):
        tg.models.build("resnet9", (3, 6, 6), 2)


@pytest.mark.parametrize("name", [name for name, x in CATALOGUE.items() if "images" in x.takes])
def test_models_size_themselves_to_the_data(name):
    model = tg.models.build(name, (3, 9, 19), 5)
    shapes = []
    tg.compile(lambda x: shapes.append(model(x).shape)).plan(np.zeros((2, 3, 9, 19), np.float32))
    assert shapes == [(2, 5)]


def test_resnet18_has_torchvisions_state():
    state = tg.models.build("resnet18", (3, 224, 224), 1000).state_dict()
    learned = [x for key, x in state.items() if key.endswith(("weight", "bias"))]
    assert (len(state), sum(x.numel() for x in learned)) == (122, 11_689_512)
    assert state["conv1.weight"].shape == (64, 3, 7, 7)
    assert state["layer3.0.downsample.0.weight"].shape == (256, 128, 1, 1)
    assert state["layer4.1.bn2.running_var"].shape == (512,)
    assert state["fc.bias"].shape == (1000,)


def test_the_default_model_follows_the_data():
    shapes = (1, 2, 30), (1, 28, 28), (3, 32, 32), (3, 224, 224)
    assert [name_for(shape) for shape in shapes] == ["mlp", "lenet", "resnet9", "resnet18"]


def test_little_data_gets_smaller_batches_and_sgd_a_lower_rate():
    recipe = CATALOGUE["resnet9"].recipe
    assert recipe.adapted(50_000) == recipe
    assert (recipe.adapted(1024).batch_size, recipe.adapted(1024).lr) == (64, 0.05)
    assert recipe.adapted(1024, lr=0.3).lr == 0.3
