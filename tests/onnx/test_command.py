"""With nothing but an exported run, ONNX Runtime gives what `tilegrad predict` does."""

import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageOps

from tests.cli.test_commands import FORMAT_1, tilegrad

__all__ = ["tilegrad"]

ON_CPU = "--json", "--device", "cpu"  # A GPU would predict in bfloat16.


def exported(tilegrad, run):
    described = tilegrad("export", run, "model.onnx", "--json").json["input"]
    session = onnxruntime.InferenceSession("model.onnx")
    assert f"[{session.get_inputs()[0].shape[0]}" in described
    return session, session.get_modelmeta().custom_metadata_map


def assert_same(probabilities, metadata, predictions):
    classes = json.loads(metadata["classes"])
    assert [classes[row.argmax()] for row in probabilities] == [x["label"] for x in predictions]
    assert probabilities.max(1) == pytest.approx([x["probability"] for x in predictions], abs=1e-5)


def test_pictures(tilegrad):
    session, metadata = exported(tilegrad, FORMAT_1)
    _, channels, height, width = session.get_inputs()[0].shape
    paths, images = sorted(Path("data").glob("*/*"))[::5], []
    for path in paths:
        picture = Image.open(path).convert("RGB" if channels == 3 else "L")
        picture = ImageOps.fit(picture, (width, height), Image.Resampling.BILINEAR)
        images.append(np.float32(picture).reshape(height, width, -1).transpose(2, 0, 1) / 255)
    (probabilities,) = session.run(["probabilities"], {"images": np.stack(images)})
    assert_same(probabilities, metadata, tilegrad("predict", FORMAT_1, *paths, *ON_CPU).json)


@pytest.mark.slow
@pytest.mark.parametrize("label", ["kind", "price"])
def test_tables(label, tilegrad):
    lines = [
        f"{n if n % 7 else ''},{('Red', 'blue')[n % 2]},{'ab'[n > 9]},{n * 30}" for n in range(20)
    ]
    Path("t.csv").write_text("\n".join(["size,colour,kind,price", *lines]))
    options = "--label", label, "--epochs", 1, "--out", "run", "--device", "cpu"
    assert tilegrad("train", "mlp", "--data", "t.csv", *options).status == 0
    session, metadata = exported(tilegrad, "run")

    def feature(row, name):
        column, _, value = name.partition("=")
        return row[column].lower() == value if value else float(row[column] or "nan")

    rows, names = (
        csv.DictReader(Path("t.csv").read_text().splitlines()),
        json.loads(metadata["features"]),
    )
    features = np.float32([[feature(row, name) for name in names] for row in rows])
    (outputs,) = session.run(None, {"features": features})
    predictions = tilegrad("predict", "run", "t.csv", *ON_CPU).json
    if label == "kind":
        assert_same(outputs, metadata, predictions)
    else:
        assert outputs[:, 0] == pytest.approx([x["value"] for x in predictions], abs=0.01)


@pytest.mark.slow
def test_texts_of_any_length(tilegrad):
    Path("t.txt").write_text("good a fine day\nbad a poor night\n" * 5)
    options = "--epochs", 1, "--out", "run", "--device", "cpu"
    assert tilegrad("train", "textcnn", "--data", "t.txt", *options).status == 0
    session, metadata = exported(tilegrad, "run")
    places = {word: place for place, word in enumerate(json.loads(metadata["vocabulary"]))}
    texts = "Fine", "a poor odd day", "night day a a fine poor day"
    tokens = [np.array([places.get(word, 0) for word in text.lower().split()]) for text in texts]
    probabilities = np.concatenate([session.run(None, {"tokens": each})[0] for each in tokens])
    predictions = tilegrad("predict", "run", *texts, *ON_CPU).json
    assert_same(probabilities, metadata, predictions)
