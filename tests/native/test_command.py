"""`tilegrad export --native` gives a library that agrees with the run that it came from."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import tilegrad as tg
from tests.cli.test_commands import FORMAT_1, tilegrad
from tests.darknet.files import CLASSIFIER, DETECTOR, random_values, weights_bytes, write_cfg
from tests.native.libraries import BAD_VALUE, Failure, Session, assert_same_bits, needs
from tilegrad.darknet._detection import decoded

__all__ = ["tilegrad"]

pytestmark = needs("cc")
ON_CPU = "--json", "--device", "cpu"


def exported(tilegrad, *arguments):
    assert tilegrad("export", *arguments, "out", "--native", "--json").json["file"] == "out"
    return Session(Path("out").absolute())


def pictures(paths):
    fitted = (ImageOps.fit(Image.open(x).convert("RGB"), (6, 6), Image.BILINEAR) for x in paths)
    return np.float32(list(fitted)).transpose(0, 3, 1, 2) / 255


def cfg_with_weights(text):
    cfg = write_cfg(".", text, "net.cfg")
    Path("net.weights").write_bytes(weights_bytes(random_values(cfg)))
    return cfg, "--weights", "net.weights"


@pytest.mark.slow
def test_a_run_predicts_with_its_normalisation_and_goes_on_learning(tilegrad):
    session = exported(tilegrad, FORMAT_1, "--train", "--batch-size", 4, "--freeze", "backbone")
    assert "class 1: green" in Path("out/tilegrad_out.h").read_text()
    paths = sorted(Path("data").glob("*/*"))[::9]
    for path, expected in zip(
        paths, tilegrad("predict", FORMAT_1, *paths, *ON_CPU).json, strict=True
    ):
        ((found,),) = session.call("predict", pictures([path]))
        assert ["blue", "green", "red"][found.argmax()] == expected["label"]
        assert found.max() == pytest.approx(expected["probability"], abs=1e-5)

    images, labels = pictures(paths), np.array([1, 1, 2, 0])  # Each gets another class.
    session.set_learning_rate(0.02)
    losses = [session.call("train", images, labels)[0] for _ in range(50)]
    assert losses[0] > 5
    assert losses[-1] < 0.1
    before, after = tg.load(FORMAT_1 / "model.safetensors"), session.state()["model"]
    assert [name for name in before if not tg.equal(before[name], after[name])] == [
        "9.weight",
        "9.bias",
    ]
    with pytest.raises(Failure, match="3 classes take labels 0 to 2") as failure:
        session.call("train", images, np.array([0, 0, 0, -100]))
    assert failure.value.status == BAD_VALUE
    session.load(FORMAT_1 / "model.safetensors")
    assert_same_bits(session.state()["model"], before)


@pytest.mark.exhaustive
def test_a_table_is_given_and_answered_in_its_own_units(tilegrad):
    lines = [f"{n if n % 7 else ''},{('Red', 'blue')[n % 2]},{1000 + n * 30}" for n in range(20)]
    Path("t.csv").write_text("\n".join(["size,colour,price", *lines]))
    options = "--label", "price", "--epochs", 1, "--out", "run", "--device", "cpu"
    assert tilegrad("train", "mlp", "--data", "t.csv", *options).status == 0
    session = exported(tilegrad, "run", "--train", "--batch-size", 20)
    assert '["size", "colour=blue", "colour=red"]' in Path("out/tilegrad_out.h").read_text()
    rows = list(csv.reader(lines))
    features = np.float32([[x[0] or "nan", x[1] == "blue", x[1] == "Red"] for x in rows])
    prices = np.float32([x[2] for x in rows])

    def predicted():
        return np.float32([session.call("predict", row)[0].item() for row in features])

    expected = [each["value"] for each in tilegrad("predict", "run", "t.csv", *ON_CPU).json]
    np.testing.assert_allclose(before := predicted(), expected, rtol=1e-5)
    for _ in range(60):
        session.call("train", features, prices)
    assert np.abs(predicted() - prices).mean() < np.abs(before - prices).mean() / 2


@pytest.mark.slow
def test_a_detector_gives_its_candidates(tilegrad):
    arguments = cfg_with_weights(DETECTOR)
    session = exported(tilegrad, *arguments, "--batch-size", 2)
    network = tg.darknet.load("net.cfg", "net.weights").eval()
    images = tg.rand(2, *network.shape)
    with tg.no_grad():
        assert_same_bits(session.call("predict", images), [decoded(network, images)])
    assert "leave out --train" in tilegrad("export", *arguments, "b", "--native", "--train").err


@pytest.mark.slow
def test_frozen_batch_norms_keep_their_statistics(tilegrad):
    session = exported(tilegrad, *cfg_with_weights(CLASSIFIER), "--train", "--freeze", "backbone")
    before = session.state()["model"]
    session.call("train", tg.rand(8, 3, 6, 6), np.arange(8) % 3)
    changed = [x for x, now in session.state()["model"].items() if not tg.equal(now, before[x])]
    assert {name.split(".")[1] for name in changed} == {"2"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out"], "or add --native"),
        (["out.onnx", "--train"], "--train is for a C library"),
        (["out.onnx", "--native"], "give a folder's name"),
        (["out", "--native", "--freeze", "0"], "add --train"),
        (["out", "--native", "--train", "--freeze", "0,3,7,9"], "no parameter to train"),
        (["out", "--native", "--target", "ios"], "no target is called 'ios'"),
        (["out", "--native", "--device", "cuda"], "'cpu' or 'opencl'"),
        (["out", "--native", "--memory-limit", "1KiB"], "raise the limit to"),
        (["data", "--native"], "--overwrite"),
    ],
)
def test_mistakes_get_one_message(arguments, message, tilegrad):
    outcome = tilegrad("export", FORMAT_1, *arguments)
    assert (outcome.status, message in " ".join(outcome.err.split())) == (2, True), outcome.err
    assert [path.name for path in Path().iterdir()] == ["data"]
