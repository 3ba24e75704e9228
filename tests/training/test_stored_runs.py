"""Runs that users have stored open in every later version. The fixtures are never made again."""

import pytest

import tilegrad as tg
from tests.cli.test_commands import FORMAT_1, tilegrad
from tests.data.made_up import COLOURS

__all__ = ["tilegrad"]
MORE = FORMAT_1.with_name("more-runs-format-1")


def test_a_run_of_format_1_still_opens(tilegrad):
    predicted = tilegrad("predict", FORMAT_1, "data", "--device", "cpu", "--json").json
    assert [each["label"] for each in predicted] == [name for name in COLOURS for _ in range(12)]
    assert all(0.9 < each["probability"] <= 1 for each in predicted)


@pytest.mark.parametrize(
    ("run", "given", "expected"),
    [
        ("table", "rows.csv", [126.5943, 129.1076]),
        ("text", "rows.csv", ["good", 0.650312, "poor", 0.597926]),
        ("cfg", "red.png", ["red", 0.997634]),
    ],
    ids=["table", "text", "cfg"],
)
def test_other_kinds_of_run_still_predict_the_same(tilegrad, run, given, expected):
    options = "--trust-code", "--device", "cpu", "--json"
    predicted = tilegrad("predict", MORE / run, MORE / given, *options).json
    found = [x for each in predicted for name, x in each.items() if name != "input"]
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("mlp", "0 2 4"),
        (
            "resnet9",
            "0 1 3 4 7.body.0 7.body.1 7.body.3 7.body.4 8 9 12 13 "
            "16.body.0 16.body.1 16.body.3 16.body.4 19",
        ),
    ],
    ids=["mlp", "resnet9"],
)
def test_the_layers_keep_their_names(name, layers):
    names = (key for key, _ in tg.models.build(name, (1, 8, 8), 2).named_parameters())
    assert [x.removesuffix(".weight") for x in names if x.endswith("weight")] == layers.split()
