"""What each column of a table is taken for: dates, identifiers, codes and the class NA."""

import json
import tracemalloc
from dataclasses import asdict
from datetime import date, datetime, timedelta

import numpy as np
import pytest

from tests.data.made_up import TABLES
from tilegrad import data
from tilegrad._errors import InputError
from tilegrad.data._sources import ReadOptions, load_held_out, read
from tilegrad.data._tables import matrix
from tilegrad.data._tables.encoding import Encoding
from tilegrad.data._tables.formats import table_files

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(leaving out the columns|occur only once)"),
]
DAYS = [date(2023, 1, 2) + timedelta(17 * n) for n in range(30)]


@pytest.fixture
def write(tmp_path):
    def write(name="t.csv", **columns):
        rows = zip(*columns.values(), strict=True)
        lines = ["\t".join(map(str, row)) for row in (columns, *rows)]
        (path := tmp_path / name).write_text("\n".join(lines), "utf-8")
        return path

    return write


@pytest.fixture
def load(write):
    def load(name, values, **options):
        count = len(values)
        path = write(**{name: values}, x=np.arange(count) % 5 / 2, y=np.arange(count) % 2)
        return data.load(path, valid=path, label="y", **options)[0]

    return load


def days_of(rows):
    days = rows._encoding.features[0].days
    return rows.features[:, 0].astype(float) * days.std + days.mean


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%Y年%m月%d日", "%d.%m.%Y", "%d.%m.%y", "%d/%m/%Y"),
        *("%m/%d/%Y", "%m/%d/%y", "%d-%m-%Y", "%d %b %Y", "%d-%b-%y", "%B %d, %Y"),
        *("%a, %dth %B %Y", "%Y-%m-%dT00:00:00Z", "%Y%m%dT000000", "%m/%d/%Y 12:00 AM"),
        "%Y-%m-%d 00:00:00.000+02:00",
    ],
)
def test_a_date_gives_its_day_weekday_and_month(load, form):
    rows = load("when", [day.strftime(form) for day in DAYS])
    assert rows._column_uses["when"] == "dates, as days, weekday, month"
    expected = [(day - date(1970, 1, 1)).days for day in DAYS]
    np.testing.assert_allclose(days_of(rows), expected, atol=1e-3)
    assert rows.features[:, 1:8].tolist() == np.eye(7)[[x.weekday() for x in DAYS]].tolist()
    assert rows.features[:, 8:20].tolist() == np.eye(12)[[x.month - 1 for x in DAYS]].tolist()


def test_numbers_are_dates_only_under_such_a_name(load):
    days = np.array([(day - date(1970, 1, 1)).days for day in DAYS])
    for name, values in ("OrderDate", days + 25_569), ("timestamp", days * 86_400):
        np.testing.assert_allclose(days_of(load(name, values)), days, atol=1e-3)
        assert load("salary", values)._column_uses["salary"] == "numbers"
    assert "categories" in load("version", ["1.2.10", "2.1.11"] * 5)._column_uses["version"]


def test_times_give_the_hour_and_a_missing_date_sets_only_its_own_input(load):
    times = [datetime(2024, 3, 4, hour) for hour in range(24)]
    rows = load("at", [f"{time:%d %b %Y %I:%M %p}" for time in times] + ["NA"])
    assert rows._column_uses["at"] == "dates, as days, hour"
    assert rows.features[:24, 2:26].tolist() == np.eye(24).tolist()
    assert rows.features[24, :26].tolist() == [0, 1] + [0] * 24


def test_monthly_dates_have_no_weekday(load):
    months = [f"{2020 + n // 12}-{n % 12 + 1:02}" for n in range(20)]
    assert load("period", months)._column_uses["period"] == "dates, as days, month"


def test_dates_that_cannot_be_read(load):
    with pytest.raises(InputError, match=r"row 2, column 'when'.* '01/02/2024' is the day"):
        load("when", [f"01/{month:02}/2024" for month in range(2, 12)])
    with pytest.raises(InputError, match="row 32, column 'when': '2023-02-30' is not a date"):
        load("when", [*DAYS, "2023-02-30"])


def test_new_dates_are_read_in_the_order_of_training_unless_they_show_another(load, write):
    rows = load("when", [f"{day:%d/%m/%Y}" for day in DAYS])
    stored = Encoding.from_dict(json.loads(json.dumps(asdict(rows._encoding))))
    assert stored == rows._encoding
    for written in ["02/01/2023"], ["01/02/2023", "01/19/2023"], ["2023-01-02"]:
        path = write("new.csv", when=written, x=[0] * len(written), y=[0] * len(written))
        new = load_held_out(path, stored, rows.classes)
        assert new.features[0].tolist() == rows.features[0].tolist()


@pytest.mark.parametrize("name", ["id", "PassengerId", "ID_code", "Patient", "Sl. No", "RowNumber"])
def test_an_identifier_with_a_few_repeats_is_left_out(load, name):
    with pytest.warns(UserWarning, match="only tell the rows apart"):
        rows = load(name, [*range(1, 41), 1, 2])
    assert (rows._column_uses[name], rows.shape) == ("left out: an identifier", (1,))


def test_other_columns_that_look_like_identifiers(load):
    assert load("store_id", [7, 8, 9] * 9)._column_uses["store_id"] == "categories, 3 that recur"
    for name in "paid", "Reynolds number":
        assert load(name, range(0, 90, 3))._column_uses[name] == "numbers"
    with pytest.warns(UserWarning, match="'week' goes up by one.* --ignore"):
        assert load("week", range(30))._column_uses["week"] == "numbers"
    train, _ = data.load(TABLES / "id_repeated.csv", label="sick")
    assert train._encoding.names == ["noise"]


def test_postcodes_and_other_codes_are_categories(load, write):
    train, _ = data.load(TABLES / "zip.csv", label="buys")
    assert {"02132", "94040"} <= set(train._encoding.features[1].values)
    assert load("PostalCode", [94040, 10001] * 5).shape == (3,)
    rows = load("area", ["02130", "94040"] * 5)
    new = load_held_out(write(area=[2130], x=[0], y=[0]), rows._encoding, rows.classes)
    assert new.features[0, :2].tolist() == [1, 0]


def test_numbers_with_one_unit(load, write):
    rows = load("speed", [f"{n},5 km/h" for n in range(20)])
    assert rows._column_uses["speed"] == "numbers in km/h"
    np.testing.assert_allclose(rows.features[:, 0], (np.arange(20) - 9.5) / 33.25**0.5, atol=1e-6)
    with pytest.raises(InputError, match="row 3, column 'speed': '9 mph' is not a number"):
        load_held_out(write(speed=[3, "9 mph"], x=[0, 0], y=[0, 0]), rows._encoding, rows.classes)
    with pytest.raises(InputError, match="'5k' is not a number"):
        load("price", [*range(20), "5k"])
    assert "categories" in load("term", ["36 months", "60 months"] * 9)._column_uses["term"]


def test_ignore_and_categorical(load):
    assert load("grade", [1, 2, 3] * 4, categorical="Grade").features[:3, :3].tolist() == [
        *np.eye(3).tolist()
    ]
    rows = load("grade", [1, 2, 3] * 4, ignore=["grade"])
    assert rows._column_uses == {
        "grade": "left out: --ignore",
        "x": "numbers",
        "y": "the label, 2 classes",
    }
    assert load("a, b", [1, 2], ignore=["a, b"])._encoding.names == ["x"]
    for options, message in [
        ({"ignore": "grade, x"}, "nothing to learn"),
        ({"ignore": "grades"}, "no column 'grades'; it has 'grade', 'x', 'y'"),
        ({"ignore": "y"}, "--ignore and to --label"),
        ({"ignore": "x", "categorical": "x"}, "--ignore and to --categorical"),
    ]:
        with pytest.raises(InputError, match=message):
            load("grade", [1, 2], **options)


@pytest.mark.filterwarnings("error")
def test_na_is_a_class_among_codes():
    train, valid = data.load(path := TABLES / "na_category.csv", label="region")
    assert (train.classes, len(train) + len(valid)) == (("AS", "EU", "NA"), 60)
    assert (
        np.bincount(load_held_out(path, train._encoding, train.classes).labels).tolist() == [20] * 3
    )


@pytest.mark.parametrize("others", [("male", "female"), ("YES", "NO"), ("M", "F")])
def test_na_is_missing_among_words_unless_the_label_is_called_categorical(write, others):
    path = write(x=range(12), y=[*others, "NA"] * 4)
    with pytest.warns(UserWarning, match="4 of 12 rows.* If 'NA' is a class.* --categorical"):
        assert len(data.load(path, label="y")[0].classes) == 2
    assert "NA" in data.load(path, label="y", categorical="y")[0].classes


def test_na_among_codes_differs_from_an_empty_cell(load):
    rows = load("region", ["NA", "EU", "AS", "", "N/A"] * 2)
    assert rows._encoding.features[0].values == ("", "as", "eu", "na")
    assert rows.features[:5, :4].argmax(1).tolist() == [3, 2, 1, 0, 0]


def test_a_checkpoint_of_format_1_gets_the_columns_that_it_began_with():
    def train(name, label):
        return read(TABLES / name, None, ReadOptions(label=label, format_1=True))[0]

    assert train("dates.csv", "sales").shape == (259,)
    assert train("id_repeated.csv", "sick")._column_uses["id"] == "numbers"
    with pytest.warns(UserWarning, match="20 of 60 rows"):
        assert train("na_category.csv", "region").classes == ("AS", "EU")


def test_unseen_categories_are_named(load, write):
    rows = load("town", ["Bern", "Chur"] * 3)
    path = write(town=["BERN", "Sion", "Sion", ""], x=[0] * 4, y=[0] * 4)
    with pytest.warns(UserWarning, match="in 2 of 4 rows, 'town' has a value .*: 'Sion'$"):
        load_held_out(path, rows._encoding, rows.classes)


def test_categories_take_memory_like_the_file_and_give_the_same_inputs(write, monkeypatch):
    codes = np.random.default_rng(0).integers(200, size=(9, 10_000))
    path = write(**{f"c{n}": [f"v{x}" for x in codes[n]] for n in range(8)}, y=codes[8] % 2)
    dense = data.load(path, label="y")[0]
    monkeypatch.setattr(matrix, "MOST_BYTES_KEPT", 0)
    monkeypatch.setattr(table_files, "MOST_BYTES", 500_000)  # Reading reserves this much.
    tracemalloc.start()
    try:
        lazy = data.load(path, label="y")[0]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * path.stat().st_size < dense.features.nbytes / 5
    assert np.array_equal(lazy.features, dense.features)
