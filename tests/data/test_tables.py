"""Tables, as spreadsheets and people save them."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from tilegrad import data
from tilegrad._errors import InputError
from tilegrad.data._sources import ReadOptions, load_held_out, read
from tilegrad.data._tables.features import Category, Number, Words
from tilegrad.data._tables.formats import table_files

pytestmark = pytest.mark.filterwarnings("ignore:.* occur only once")
HEADER = "kind,town,length,mass"
ROWS = ["a,Zürich,1.5,1200", "b,Genève,2.25,3400", "a,Zürich,NA,1000", "b,Genève,3.75,3400"]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def load(tmp_path):
    def load(content, label="kind", **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path, path, ReadOptions(label=label, **options))[0]

    return load


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param(EUROPEAN, id="semicolons and decimal commas"),
        pytest.param(EUROPEAN.replace("1200", "1.200").replace("3400", "3.400"), id="grouped"),
        pytest.param(EUROPEAN.replace("mass", "mass, dry, in, g"), id="commas in a name"),
        pytest.param(CLEAN.replace("town", '"town\n(or city)"'), id="a name on two lines"),
        pytest.param(CLEAN.replace("1200", '"$1,200"'), id="currency"),
        pytest.param(CLEAN.replace(",", "\t"), id="tabs"),
        pytest.param(CLEAN.replace(",", "\t").encode("utf-16"), id="UTF-16"),
        pytest.param(CLEAN.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(CLEAN.replace("\n", "\r\n", 2), id="mixed line ends"),
        pytest.param(CLEAN.replace("\n", "\n\n,,,\n"), id="empty rows"),
        pytest.param(CLEAN.replace("\n", ",,\n").replace(",", " , "), id="padding"),
        pytest.param("Survey of 2024, by kind\n\n" + EUROPEAN, id="title"),
        pytest.param("Sorted by,kind,,\n# Exported: today,,,\n" + CLEAN, id="title in cells"),
        pytest.param("\n" * 200 + CLEAN, id="many empty lines"),
        pytest.param("sep=;\n" + EUROPEAN, id="Excel's hint"),
        pytest.param(CLEAN.replace("3400\n", f"3400\n{HEADER}\n", 1), id="header again"),
        pytest.param(CLEAN.replace("kind", "Kind").replace("Zürich", "ZÜRICH", 1), id="case"),
        pytest.param(CLEAN.replace("NA", ""), id="empty cell"),
        pytest.param(CLEAN.replace("NA", "-"), id="dash"),
    ],
)
def test_the_dialect_makes_no_difference(load, content):
    rows = load(content)
    assert (rows.classes, rows.labels.tolist()) == (("a", "b"), [0, 1, 0, 1])
    length, mass = np.array([1.5, 2.25, 2.5, 3.75]), np.array([1200, 3400, 1000, 3400])
    expected = [[0, 1, 0, 1], [1, 0, 1, 0], (length - 2.5) / np.std([1.5, 2.25, 3.75])]
    expected += [[0, 0, 1, 0], (mass - mass.mean()) / mass.std()]
    np.testing.assert_allclose(rows.features.T, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("content", "label", "message"),
    [
        (CLEAN, None, "--label: 'kind', 'town', 'length', 'mass'"),
        ("A title\n" + CLEAN, "colour", "no column 'colour'; it has 'kind', 'town'"),
        ("", "kind", "is empty"),
        (HEADER, "kind", "no rows"),
        (CLEAN.replace("mass", "town"), "kind", "two columns are called 'town'"),
        (CLEAN.replace("Genève,3", "Genève, GE,3"), "kind", "row 5 has more cells"),
        (CLEAN.replace("b,", "a,"), "kind", "only the class 'a'"),
        ('kind,x\na,"1,200"\nb,"3,400"\n', "kind", "row 2, column 'x'.* thousands or decimals"),
        ("kind,x\na,1\nb,1e99\n", "kind", "row 3, column 'x': '1e99'"),
        (
            "kind,x\n" + "".join(f"{x % 2},{x}\n" for x in range(20)) + "1,l2",
            "kind",
            "row 22.*'l2'",
        ),
        ("kind,id\na,1\nb,2\n", "kind", "nothing to learn"),
        (b"\0\1\xff\xfe\x80" * 99, "kind", "not text"),
    ],
    ids=range(12),
)
def test_a_table_that_cannot_be_used(load, content, label, message):
    with pytest.raises(InputError, match=message):
        load(content, label)


def test_the_label_may_follow_a_name_on_two_lines(load):
    rows = load('"mass\n(g)";kind\n1;a\n2;b\n')
    assert ([x.name for x in rows._encoding.features], rows.classes) == (["mass\n(g)"], ("a", "b"))


def test_a_byte_order_mark_settles_the_encoding(load):
    assert load("kind,x\n€,1\n°C,2\n".encode("utf-8-sig")).classes == ("°C", "€")


def test_only_double_quotes_join_cells(load):
    rows = load('kind,t\na,\'tis so\nb,the boys\'\na,"x,\n""y"""\n', sequences=True)
    assert [len(tokens) for tokens in rows.tokens] == [3, 3, 5]


def test_limits_and_a_missing_extra(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(InputError, match="pip install duckdb"):
        load(CLEAN)
    with pytest.raises(InputError, match="4,096 columns"):
        load("A title\nkind" + ",x" * 4096)
    monkeypatch.setattr(table_files, "MOST_BYTES", len(CLEAN) - 1)
    with pytest.raises(InputError, match="is larger than"):
        load(CLEAN)


@pytest.mark.filterwarnings("ignore:'mass' holds numbers")
def test_numbers_are_values_unless_there_are_two_or_they_are_called_classes(load):
    rows = load(CLEAN, "mass")
    scale = rows._encoding.scale
    assert rows.classes == ()
    np.testing.assert_allclose(rows.labels * scale.std + scale.mean, [1200, 3400, 1000, 3400], 1e-6)
    assert load(CLEAN, "mass", classify=True).classes == ("1000", "1200", "3400")
    assert load("y,x\n1,1\n0,2\n1.0,3\n", "y").labels.tolist() == [1, 0, 1]
    with pytest.warns(UserWarning, match="3 classes, give --classify"):
        load("y,x\n0,1\n1,2\n2,3\n", "y")


def test_labels_are_matched_in_any_case_and_missing_ones_left_out(load):
    with pytest.warns(UserWarning, match="1 of 5 rows.* row 4"):
        rows = load("kind,x\nYes,1\nno,2\n,3\nYES,4\nYes,5\n")
    assert (rows.classes, rows.labels.tolist()) == (("Yes", "no"), [0, 1, 0, 0])


def test_a_footnote_or_a_total_is_no_class(load):
    with pytest.warns(UserWarning, match="1 of 5 rows.* nothing else; the first is row 6"):
        assert load(CLEAN + "Source: our own survey\n").classes == ("a", "b")
    with pytest.warns(UserWarning, match="totals in row 6"):
        assert len(load(CLEAN + "Total,,7.5,9000\n", "length", ignore=["mass"])) == 3


def test_columns_that_only_name_the_rows_are_left_out(load):
    lines = [f"{n},{n},c{n},{'ab'[n % 2]},{n},,the word{n % 3} of row{n}" for n in range(9)]
    with pytest.warns(UserWarning, match="'Unnamed: 0', 'UserId', 'code', 'empty'"):
        rows = load("\n".join([",UserId,code,kind,paid,empty,note", *lines]))
    assert [(type(x), x.name) for x in rows._encoding.features] == [
        (Number, "paid"),
        (Words, "note"),
    ]
    assert rows._encoding.features[1].values == ("of", "the", "word0", "word1", "word2")
    assert rows.features[4, 1:].tolist() == [1, 1, 0, 1, 0]


def test_new_rows_are_encoded_as_in_training(load, tmp_path):
    rows = load(CLEAN)
    (path := tmp_path / "new.tsv").write_text("Mass\tlength\tkind\ttown\tmore\n\t2.5\tb\tBern\t1\n")
    new = load_held_out(path, rows._encoding, rows.classes)
    assert (new.features.tolist(), new.labels.tolist()) == ([[0, 0, 0, 0, 0]], [1])
    assert rows._encoding.features[0] == Category("town", ("genève", "zürich"))


def test_held_out_rows_span_the_values_and_do_not_shape_the_encoding(tmp_path):
    (path := tmp_path / "t.csv").write_text("y,x\n" + "".join(f"{n},{n}\n" for n in range(50)))
    train, valid = data.load(path, label="y", seed=3)
    scale = train._encoding.scale
    assert (np.rint(valid.labels * scale.std + scale.mean) // 10).tolist() == [0, 1, 2, 3, 4]
    assert (len(train), train.features.mean()) == (45, pytest.approx(0, abs=1e-6))
    assert "held out with seed 3" in valid.origin
    assert data.load(path, valid=path, label="y", classify=True)[0].outputs == 50


def test_real_penguins():
    path = Path(os.environ.get("TILEGRAD_TEST_DATA", ""), "data", "penguins", "penguins.csv")
    if not path.is_file():
        pytest.skip("needs TILEGRAD_TEST_DATA")
    train, valid = data.load(path, label="species")
    assert (len(train), len(valid), train.classes) == (310, 34, ("Adelie", "Chinstrap", "Gentoo"))
    assert len(train._encoding.features) == 7
