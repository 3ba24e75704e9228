"""What `train`, `eval` and `predict` report, and whether it can be trusted."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.cli.test_commands import FORMAT_1, QUICK, tilegrad
from tilegrad._cli import results
from tilegrad._training.metrics.evaluation import ClassScore
from tilegrad.data._images import stream

__all__ = ["tilegrad"]
CPU = "--device", "cpu"
TRAIN = "train", "--data", "t.csv", "--label", "y", "--epochs", "3", *CPU
NOISE = np.random.default_rng(0).normal(size=100).round(4)


@pytest.fixture
def command(tilegrad, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    return tilegrad


def write_table(name, labels, order=slice(None)):
    rows = [f"{x},{y}" for x, y in zip(NOISE, labels, strict=False)]
    Path(name).write_text("\n".join(["x,y", *rows[order]]))


def test_train_shows_that_a_rare_class_is_never_found(command):
    write_table("t.csv", ["rare"] * 10 + ["usual"] * 90)
    lines = command(*TRAIN, "--lr", "0.01").out.splitlines()
    assert [line.split() for line in lines[1:3]] == [
        ["rare", "1", "0.0%", "-"],
        ["usual", "9", "100.0%", "90.0%"],
    ]
    assert lines[4:6] == [
        "Always guessing 'usual' gives accuracy 90.00%, and the model does no better",
        "The model finds no held-out case of 'rare'",
    ]
    found = command("train", "--resume", "--json").json
    assert found["baseline"] == {"label": "usual", "accuracy": 0.9}
    assert [x["recall"] for x in found["classes"]] == [0, 1]


@pytest.mark.slow
def test_the_baseline_of_values_is_the_training_mean(command):
    write_table("t.csv", [10, 20, 30, 40])
    write_table("v.csv", [22, 29])
    found = command(*TRAIN, "--valid", "v.csv", "--json").json
    assert found["baseline"] == {"rmse": pytest.approx(((3**2 + 4**2) / 2) ** 0.5)}


def test_of_many_classes_the_worst_are_shown(capsys):
    recalls = {"a": 1, "b": None, "c": 0.5, "d": None, "e": 0}
    results.say_classes([ClassScore(name, 2, x, None) for name, x in recalls.items()], most=2)
    assert [line[0] for line in capsys.readouterr().out.splitlines()[2:4]] == ["e", "c"]


@pytest.mark.parametrize("labels", [["a", "b"] * 50, NOISE[::-1]], ids=["classes", "values"])
def test_eval_on_the_training_file_scores_its_held_out_rows(command, labels):
    def evaluate(*options):
        return command("eval", "runs/1", "--data", "copy.csv", *CPU, "--json", *options).json

    write_table("t.csv", labels)
    trained = command(*TRAIN, "--seed", "3", "--json").json
    for order in slice(None), slice(None, None, -1):
        write_table("copy.csv", labels, order)
        scored = evaluate()
        assert (scored["samples"], scored["loss"]) == (10, pytest.approx(trained["loss"]))
        assert scored.get("classes") == trained.get("classes")
    assert evaluate("--all")["samples"] == 100
    write_table("copy.csv", np.roll(labels, 1))
    assert evaluate()["samples"] == 100


@pytest.mark.parametrize("most_kept", [0, 1 << 20], ids=["streamed", "in memory"])
@pytest.mark.slow
def test_eval_on_the_training_folder_scores_its_held_out_pictures(command, most_kept, monkeypatch):
    monkeypatch.setattr(stream, "MOST_BYTES_KEPT", most_kept)
    trained = command("train", *QUICK, "--json").json
    scored = command("eval", "runs/1", "--data", "data", *CPU, "--json").json
    assert (scored["samples"], scored["loss"]) == (3, pytest.approx(trained["loss"], abs=1e-6))


@pytest.mark.slow
def test_eval_warns_of_other_data_that_holds_the_training_rows(command):
    write_table("t.csv", "ab" * 10)
    write_table("v.csv", "ba" * 10)
    assert command(*TRAIN, "--valid", "v.csv").status == 0
    write_table("longer.csv", "ab" * 15)
    for name in "t.csv", "longer.csv":
        assert "was trained on" in command("eval", "runs/1", "--data", name, *CPU).err
    assert command("eval", "runs/1", "--data", "v.csv", *CPU).err == ""

    description = json.loads((path := Path("runs/1/run.json")).read_text())
    description["data"]["held_out"] = "AAAA"
    path.write_text(json.dumps(description))
    assert command("eval", "runs/1", "--data", "t.csv").refuses("run.json is damaged")


def read_csv(name):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_predict_writes_the_inputs_columns_and_every_probability(command):
    write_table("t.csv", "abc" * 10)
    assert command(*TRAIN).status == 0
    Path("new.csv").write_text('id;x;note\n007;-0.5;"Zoë, ""Z"""\n008;2;=1+1\n', "utf-8")
    Path("more.csv").write_text("prediction,x\nmine,1\n")
    predict = "predict", "runs/1", "new.csv", "more.csv", "--out", "out.csv", *CPU, "--json"
    predicted = command(*predict).json
    header, *rows = read_csv("out.csv")
    assert header[:5] == ["id", "x", "note", "prediction", "_prediction"]
    assert header[5:] == [f"_probability_{name}" for name in "abc"]
    assert [row[:4] for row in rows] == [
        ["007", "-0.5", 'Zoë, "Z"', ""],
        ["008", "2", "'=1+1", ""],
        ["", "1", "", "mine"],
    ]
    for row, record in zip(rows, predicted, strict=True):
        shares = dict(zip("abc", map(float, row[5:]), strict=True))
        assert (row[4], sum(shares.values())) == (record["label"], pytest.approx(1, abs=1e-5))
        assert shares[row[4]] == pytest.approx(record["probability"], abs=1e-5)

    assert command(*predict).refuses("out.csv already exists", "--overwrite")
    assert command(*predict, "--overwrite").status == 0
    assert command(*predict, "--out", "out.xlsx").refuses("end it in .csv")
    assert command(*predict, "--out", "nowhere/out.csv").refuses("create the folder nowhere")


@pytest.mark.slow
def test_predict_writes_values_and_pictures_too(command):
    assert command("predict", FORMAT_1, "data/red/0.png", "--out", "a.csv", *CPU).out == ""
    assert [row[:2] for row in read_csv("a.csv")] == [
        ["input", "prediction"],
        [str(Path("data/red/0.png")), "red"],
    ]
    stored = FORMAT_1.with_name("more-runs-format-1")
    options = "--out", "b.csv", "--trust-code", *CPU
    assert command("predict", stored / "table", stored / "rows.csv", *options).status == 0
    values = [float(row[-1]) for row in read_csv("b.csv")[1:]]
    assert values == pytest.approx([126.5943, 129.1076], abs=1e-3)


@pytest.mark.slow
def test_the_confusion_matrix_colours_and_numbers_agree():
    plots = pytest.importorskip("tilegrad._training.metrics.plots")
    labels, predictions = (
        np.repeat([0, 0, 1, 1], [999, 1, 3, 1]),
        np.repeat([0, 1, 0, 1], [999, 1, 3, 1]),
    )
    axes = plots.confusion_figure(["usual", "rare"], labels, predictions).axes[0]
    assert axes.images[0].get_array().tolist() == [[0.999, 0.001], [0.75, 0.25]]
    assert [each.get_text() for each in axes.texts] == [">99%", "<1%", "75%", "25%"]
    assert [each.get_text() for each in axes.get_yticklabels()] == ["usual (1,000)", "rare (4)"]
