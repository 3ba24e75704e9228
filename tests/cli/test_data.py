"""The command on tables and text, and what it leaves for people to look at."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import tilegrad as tg
from tests.cli.test_commands import QUICK, in_a_process, tilegrad
from tests.data.made_up import TABLES, write_classes
from tilegrad._training.metrics import plots
from tilegrad._training.storage import reports
from tilegrad.data._images import stream
from tilegrad.data._tables import matrix

__all__ = ["tilegrad"]
CPU = "--device", "cpu"


@pytest.fixture
def table(tilegrad):
    """The price follows from the size."""
    sizes = np.linspace(1, 9, 32)
    rows = [f"{x:.2f};{'ab'[n % 2]};{1000 + 50 * x:.1f}" for n, x in enumerate(sizes)]
    Path("t.csv").write_text("\n".join(["size;shop;price", *rows]).replace(".", ","))
    return "--data", "t.csv", "--valid", "t.csv", *CPU


def test_a_table_with_values(tilegrad, table):
    trained = tilegrad("train", *table, "--label", "price", "--json").json
    assert "accuracy" not in trained
    assert trained["rmse"] < 10
    scored = tilegrad("eval", "runs/1", "--data", "t.csv", *CPU, "--json").json
    assert scored["rmse"] == pytest.approx(trained["rmse"], rel=1e-3)

    Path("new.csv").write_text("Orders\nshop,size\nb,2.5\nnew,8\n")
    assert tilegrad("predict", "runs/1", "new.csv", *CPU, "--json").json == [
        {"input": "new.csv:3", "value": pytest.approx(1125, abs=15)},
        {"input": "new.csv:4", "value": pytest.approx(1400, abs=40)},
    ]
    Path("new.csv").write_text("shop,size\nb,2\nb,3e38\n")
    weights = "runs/1/model.safetensors"
    tg.save({key: x * 9 for key, x in tg.load(weights).items()}, weights)
    assert tilegrad("predict", "runs/1", "new.csv", *CPU).refuses("new.csv:3 is not finite")
    Path("new.csv").write_text("shop\nb\n")
    assert tilegrad("predict", "runs/1", "new.csv").refuses("no column 'size'")
    assert tilegrad("eval", "runs/1", "--data", "data").refuses("holds images")
    leak = tilegrad("train", *table, "--label", "shop", "--weights", "runs/1")
    assert leak.refuses("read 'shop' as an input")
    assert "valid_rmse" in Path("runs/1/metrics.csv").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", ["--label", "'size', 'shop', 'price'"]),
        ("lenet --label shop", ["lenet takes images, not a table"]),
        ("textcnn --label shop", ["textcnn takes text, not a table"]),
        ("--label shop --augment", ["leave out --augment"]),
        ("--label shop --fine-labels", ["lines of text"]),
        ("--label shop --data data", ["the data is images"]),
        ("--label shop --valid data", ["holds images"]),
        ("--label shop --ignore colour", ["no column 'colour'"]),
        ("--ignore shop --data data", ["--ignore and --categorical are for a table"]),
        ("--label shop --encoding utf-99", ["no encoding is called 'utf-99'"]),
        ("--label shop --vectors nowhere", ["no file nowhere"]),
    ],
)
def test_mistakes(tilegrad, table, arguments, words):
    assert tilegrad("train", *table, *arguments.split()).refuses(*words)


@pytest.mark.slow
def test_sales_follow_the_date_into_new_days_and_into_onnx(tilegrad):
    options = *CPU, "--json"
    trained = tilegrad("train", "--data", TABLES / "dates.csv", "--label", "sales", *options)
    assert trained.json["rmse"] < 10
    assert "'date'   dates, as days, weekday\n" in trained.err
    predicted = tilegrad("predict", "runs/1", TABLES / "dates_new.csv", *options).json
    values = [each["value"] for each in predicted]
    # Sales are 100, and 1 more each day, and 80 more at a weekend.
    assert values == pytest.approx([400, 481, 405, 488], abs=10)

    assert tilegrad("export", "runs/1", "sales.onnx").status == 0
    session = onnxruntime.InferenceSession("sales.onnx")
    names = json.loads(session.get_modelmeta().custom_metadata_map["features"])
    saturday = {"date:days": 19_294, "date:weekday=6": 1, "store=A": 1}
    row = np.array([[saturday.get(name, 0) for name in names]], np.float32)
    assert session.run(None, {"features": row})[0].item() == pytest.approx(values[1], rel=1e-4)


@pytest.mark.slow
def test_a_table_without_a_header_in_another_encoding(tilegrad):
    rows = [f"{n % 7 * 3},{'男女'[n % 2]},{10 + n % 2},{n % 5 / 2}" for n in range(40)]
    Path("t.csv").write_text("\n".join(rows), "gbk")
    common = "--encoding", "gbk", *CPU, "--json"
    columns = "--label", "2", "--ignore", "1", "--categorical", "3"
    trained = tilegrad("train", "--data", "t.csv", *columns, *common)
    listed = trained.err.partition("Columns:")[2].partition("Model:")[0]
    assert [line.strip() for line in listed.strip().splitlines()] == [
        "'1'  left out: --ignore",
        "'2'  the label, 2 classes",
        "'3'  categories, 2 that recur",
        "'4'  numbers",
    ]
    assert tilegrad("eval", "runs/1", "--data", "t.csv", *common).json["accuracy"] == 1
    assert (
        "rows of 3 inputs"
        in tilegrad("summary", "mlp", "--data", "t.csv", *columns, *common[:4]).out
    )
    Path("new.csv").write_text("0,11,1.5\n0,10,1.5\n0,12,1.5\n")
    predicted = tilegrad("predict", "runs/1", "new.csv", *common)
    assert [each["label"] for each in predicted.json[:2]] == ["女", "男"]
    assert "in 1 of 3 rows, '3' has a value that was unseen" in predicted.err


@pytest.mark.slow
def test_a_table_of_pictures(tilegrad):
    rows = [f"{path},{path.parent.name}" for path in sorted(Path("data").glob("*/*.png"))]
    Path("t.csv").write_text("\n".join(["file,colour", *rows]))
    common = *CPU, "--json"
    trained = tilegrad("train", "mlp", "--data", "t.csv", "--label", "colour", *common)
    assert "'file'    pictures" in trained.err
    assert tilegrad("eval", "runs/1", "--data", "t.csv", "--all", *common).json["accuracy"] == 1
    predicted = tilegrad("predict", "runs/1", "t.csv", *common).json
    assert [f"{each['input']},{each['label']}" for each in predicted] == rows


@pytest.mark.slow
def test_expanding_categories_by_the_batch_changes_no_bit(tilegrad, monkeypatch):
    Path("t.csv").write_text("y,c\n" + "".join(f"{n % 2},c{n % 10}\n" for n in range(40)))
    arguments = "train", "--data", "t.csv", "--label", "y", "--epochs", "2", *CPU
    assert tilegrad(*arguments).status == 0
    monkeypatch.setattr(matrix, "MOST_BYTES_KEPT", 0)
    assert tilegrad(*arguments).status == 0
    kept, expanded = (tg.load(f"runs/{number}/model.safetensors") for number in (1, 2))
    assert all(tg.equal(kept[key], expanded[key]) for key in kept)


@pytest.mark.slow
def test_sentences(tilegrad):
    Path("t.txt").write_text("GOOD:x so fine\nBAD:x so dull\nGOOD:y great\nBAD:y poor stuff\n")
    Path("v.txt").write_text("fine 1 0 0\ndull -1 0 0\nso 0 0 7\nother 1 1 1\n")
    common, data = (*CPU, "--json"), ("--data", "t.txt", "--valid", "t.txt")
    options = "--vectors", "v.txt", "--freeze", "embed", "--epochs", "40"
    trained = tilegrad("train", *data, *options, *common)
    assert trained.json["accuracy"] == 1
    assert "3 of the 6 words" in trained.err
    embedding = tg.load("runs/1/model.safetensors")["embed.weight"]
    assert embedding[:3].tolist() == [[0, 0, 0], [0, 0, 7], [-1, 0, 0]]

    assert tilegrad("predict", "runs/1", "new.txt").refuses("no file new.txt")
    Path("new.txt").write_text("So FINE\n\nso dull, I say\n")
    predicted = tilegrad("predict", "runs/1", "new.txt", "unheard " * 300, "", *common).json
    assert [(x["input"], x["label"]) for x in predicted[:2]] == [
        ("So FINE", "GOOD"),
        ("so dull, I say", "BAD"),
    ]
    assert predicted[2]["probability"] == pytest.approx(predicted[3]["probability"])


@pytest.mark.slow
def test_text_and_numbers_in_one_table(tilegrad):
    reviews = "this one is very good indeed", "this one is very poor indeed"
    rows = [f"{n % 2},{reviews[n // 2]},{n}" for n in range(4)]
    Path("t.csv").write_text("\n".join(["odd,review,kind", *rows]))
    data = "--data", "t.csv", "--valid", "t.csv", "--label", "kind", "--classify"
    assert tilegrad("train", "textcnn", *data, "--epochs", "40", *CPU).status == 0
    predicted = tilegrad("predict", "runs/1", "t.csv", *CPU, "--json").json
    assert [each["label"] for each in predicted] == list("0123")


def test_summaries_of_other_data(tilegrad, table):
    assert (
        "rows of 3 inputs with values"
        in tilegrad("summary", "mlp", "--data", "t.csv", "--label", "price", *CPU).out
    )
    text = tilegrad("summary", "textcnn", *CPU, "--json").json
    assert text["parameters"] == 20_000 * 128 + 12 * 128 * 128 + 3 * 128 + 385 * 6


def test_metrics_pictures_and_results_by_class(tilegrad):
    trained = tilegrad("train", *QUICK, "--json").json
    with Path("runs/1/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["epoch"] for row in rows] == ["1", "2", "3"]
    assert min(float(row["valid_loss"]) for row in rows) == pytest.approx(trained["loss"])
    assert all(Image.open(f"runs/1/{name}.png").width > 400 for name in ("curves", "confusion"))

    write_classes(Path("new"), 1, {"blue": (30, 40, 220)})
    write_classes(Path("new"), 2, {"red": (30, 40, 220)})
    assert tilegrad("eval", "runs/1", "--data", "new", *CPU, "--json").json["classes"] == [
        {"label": "blue", "samples": 1, "recall": 1, "precision": 1 / 3},
        {"label": "green", "samples": 0, "recall": None, "precision": None},
        {"label": "red", "samples": 2, "recall": 0, "precision": None},
    ]
    shown = tilegrad("eval", "runs/1", "--data", "new", *CPU).out
    assert shown.splitlines()[1].split() == ["blue", "1", "100.0%", "33.3%"]


def test_without_matplotlib_there_are_no_pictures(tilegrad, monkeypatch):
    monkeypatch.setattr(reports, "find_spec", lambda name: None)
    assert tilegrad("train", *QUICK).status == 0
    assert [path.name for path in Path("runs/1").glob("*.[cp]??")] == ["metrics.csv"]


def test_names_stay_text_in_a_picture_of_many_classes():
    classes, labels = [f"$\\nonsense{{{n}$\n" for n in range(90)], np.arange(90)
    assert plots.confusion(classes, labels, labels[::-1]).startswith(b"\x89PNG")


@pytest.mark.slow
def test_streaming_changes_no_bit(tilegrad, monkeypatch):
    write_classes(Path("large"), 12, size=(9, 9))
    arguments = "train", "mlp", "--data", "large", "--augment", "--epochs", "2", *CPU
    assert "streamed" not in tilegrad(*arguments).err
    monkeypatch.setattr(stream, "MOST_BYTES_KEPT", 0)
    assert "streamed" in tilegrad(*arguments).err
    kept, streamed = (tg.load(f"runs/{number}/model.safetensors") for number in (1, 2))
    assert all(tg.equal(kept[key], streamed[key]) for key in kept)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "least"),
    [
        ("mlp --data {}/penguins/penguins.csv --label species", 0.95),
        pytest.param(
            "textcnn --data {0}/trec/train_5500.label --valid {0}/trec/TREC_10.label",
            0.89,
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["penguins", "TREC"],
)
def test_real_data(arguments, least, tmp_path):
    if not (folder := Path(os.environ.get("TILEGRAD_TEST_DATA", ""), "data")).is_dir():
        pytest.skip("needs TILEGRAD_TEST_DATA")
    arguments = [each.format(folder) for each in arguments.split()]
    assert in_a_process("train", *arguments, "--out", tmp_path)["accuracy"] >= least
