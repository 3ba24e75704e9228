"""Tables without a header, in old encodings, as Parquet and workbooks, and of pictures."""

import shutil
from datetime import date
from pathlib import Path

import duckdb
import numpy as np
import openpyxl
import pytest
from PIL import Image

from tests.data.made_up import TABLES
from tilegrad import data
from tilegrad._errors import InputError
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._sources import load_held_out, read_table
from tilegrad.data._tables.formats import parquet

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(leaving out the columns|occur only once)"),
]
BARE = "1.5,20,a\n2.5,10,b\n3.5,20,a\n4.5,10,b\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(content, label, name="t.csv", **options):
    Path(name).write_text(content, "utf-8")
    return data.load(name, valid=name, label=label, **options)[0]


def test_no_row_or_class_is_lost_without_a_header():
    train, valid = data.load(TABLES / "headerless.csv", label=3, classify=True)
    assert (len(train) + len(valid), train.classes) == (60, ("1", "2", "3"))
    train, valid = data.load(TABLES / "headerless.csv", label="2")
    assert (len(train) + len(valid), train.classes, train._encoding.names) == (60, (), ["1", "3"])


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (BARE, "t.csv"),
        (BARE, "iris.data"),
        (BARE.replace(",", ";").replace(".", ","), "t.csv"),
        (BARE.replace(",", "   ").replace("\n", " \n "), "t.txt"),
        (BARE.replace("\n", ",\n"), "t.csv"),
        ("Measured in May\n\n" + BARE, "t.csv"),
        ("size,mass,kind\n" + BARE, "t.csv"),
    ],
    ids=["clean", ".data", "decimal commas", "spaces", "last comma", "title", "header"],
)
def test_a_column_by_its_number(content, name):
    rows = load(content, "3", name)
    assert (rows.classes, rows.labels.tolist()) == (("a", "b"), [0, 1, 0, 1])
    np.testing.assert_allclose(rows.features[:, 0] * 1.25**0.5 + 3, [1.5, 2.5, 3.5, 4.5])


def test_a_first_column_that_counts_the_rows_is_left_out():
    content = "".join(f"{n + 1},{n % 7 / 2},{n // 15}\n" for n in range(30))
    assert load(content, "3")._encoding.names == ["2"]


def test_a_header_of_numbers_or_over_words_is_still_a_header():
    with pytest.warns(UserWarning, match="numbers in row 1 for the columns' names"):
        assert load("0,1,2\n" + BARE.replace("a", "7").replace("b", "9"), "2").classes == ("7", "9")
    assert load("town,2019,2020\n5,1,7\n6,2,9\n", "2020").classes == ("7", "9")
    assert load("colour,kind\n" + "red,a\nblue,b\n" * 2, "2").classes == ("a", "b")
    assert len(load("red,a\nblue,b\n" * 2, "2")) == 4
    assert load("size,spam\n1,spam\n2,ham\n", "spam").classes == ("ham", "spam")


@pytest.mark.parametrize(
    ("content", "label", "message"),
    [
        (BARE, None, "without a header.* from 1 to 3"),
        (BARE, "kind", "no header; give a column's number, from 1 to 3"),
        (BARE, "b", "no header"),
        (BARE, "0", "from 1 to 3"),
        (BARE, "4", "from 1 to 3"),
        (BARE.replace("3.5", "3,5"), "3", "row 3 has 4 cells where most rows have 3"),
        (BARE.replace("3.5,", ""), "3", "row 3 has 2 cells"),
        ("inf,1,0\n" + "".join(f"{n}.5,1,{n % 2}\n" for n in range(12)), "3", "row 1.*'inf'"),
    ],
    ids=range(8),
)
def test_mistakes_without_a_header(content, label, message):
    with pytest.raises(InputError, match=message):
        load(content, label)


def test_new_rows_without_a_header_may_lack_the_label():
    rows = load("a,1.5,20\nb,2.5,10\n", "1")
    for content in "b,2.5,10", "2.5,10", ",2.5,10", "size,mass\n2.5,10":
        Path("new.csv").write_text(content)
        table = read_table(Path("new.csv"), rows._encoding)
        assert rows._encoding.vectors(table).tolist() == [[1, -1]]
    Path("new.csv").write_text("2.5\n")
    with pytest.raises(InputError, match="1 columns; give the 3"):
        read_table(Path("new.csv"), rows._encoding)


@pytest.mark.parametrize("label", [None, "1"])
def test_labels_and_texts_with_tabs(label):
    train, valid = data.load(TABLES / "headerless_sms.tsv", label=label)
    assert (len(train) + len(valid), train.classes) == (40, ("ham", "spam"))
    assert {"prize", "dinner"} <= set(train._encoding.vocabulary)


@pytest.mark.parametrize(
    "content",
    [
        (TABLES / "comma_text.txt").read_text(),
        (TABLES / "comma_text.txt").read_text().partition("\n")[2],
        "".join(f"It was a fine day {n}\t{n % 2}\n" for n in range(9)),
        "label\ttext\n" + "ham\tsee you\nspam\twin now\n" * 3,
        "".join(f"{n % 2} {n}.5 {n}.25\n" for n in range(9)),
    ],
    ids=["commas", "no header", "label last", "header", "numbers"],
)
def test_a_table_in_a_txt_file_is_not_taken_for_labelled_lines(content):
    with pytest.raises(InputError, match=r"is a table.* --label"):
        load(content, None, "t.txt")


def test_a_tsv_file_with_quotes_is_a_table():
    content = '"a"\t"one\ntwo"\n"b"\t"three four"\n' * 20
    with pytest.raises(InputError, match="is a table without a header"):
        load(content, None, "t.tsv")
    assert load(content, "1", "t.tsv").classes == ("a", "b")


def test_commas_in_every_sentence_make_no_table():
    lines = "".join(f"{'AB'[n % 2]} Well, it cost 1,{n}00 or so\n" for n in range(9))
    assert load(lines, None, "t.txt").classes == ("A", "B")
    assert data.load(TABLES / "comma_text.txt", label="label")[0].classes == ("neg", "pos")


@pytest.mark.parametrize(
    ("encoding", "classes"), [("cp932", ("女性", "男性")), ("gbk", ("否", "是"))]
)
def test_an_encoding_that_is_unclear_must_be_named(encoding, classes):
    path = TABLES / f"enc_{encoding}.csv"
    with pytest.raises(InputError, match="--encoding"):
        data.load(path, label="y")
    assert data.load(path, label="y", encoding=encoding)[0].classes == classes
    for wrong, message in ("utf-8", "stray byte at 9"), ("klingon", "no encoding is called"):
        with pytest.raises(InputError, match=message):
            data.load(path, label="y", encoding=wrong)


def test_parquet_and_excel_give_what_csv_gives():
    duckdb.read_parquet(str(TABLES / "table.parquet")).write_csv("table.csv")
    (folder := Path("plan=other [1]")).mkdir()
    paths = "table.csv", shutil.copy(TABLES / "table.parquet", folder), TABLES / "table.xlsx"
    expected, *others = (data.load(path, label="plan")[0] for path in paths)
    assert expected.classes == ("basic", "pro", "team")
    assert expected._column_uses["signup_date"].startswith("dates")
    for rows in others:
        assert np.array_equal(rows.features, expected.features)
        assert np.array_equal(rows.labels, expected.labels)


def test_parquet_with_lists_and_beyond_the_limit(monkeypatch):
    duckdb.sql("SELECT [n] AS tags, n / 2 AS x, n % 2 AS y FROM range(4) t(n)").write_parquet(
        "t.pq"
    )
    with pytest.warns(UserWarning, match="lists, records or bytes: 'tags'"):
        assert data.load("t.pq", label="y")[0].shape == (1,)
    monkeypatch.setattr(parquet, "MOST_CELLS", 11)
    with pytest.raises(InputError, match="more than the 11 cells"):
        data.load("t.pq", label="y")


def test_a_workbook_with_notes_a_title_and_typed_cells():
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    for row in [], ["Survey"], ["when", "size", "ok"], [date(2024, 1, 5), 1.125, True]:
        sheet.append(row)
    sheet.append([date(2024, 1, 7), 3.125, False])
    book.save("t.xlsx")
    rows = data.load("t.xlsx", valid="t.xlsx", label="ok")[0]
    when, size = rows._encoding.features
    assert (when.days.mean, size.mean, rows.classes) == (19_728, 2.125, ("False", "True"))
    assert read_table(Path("t.xlsx"), rows._encoding).numbers.tolist() == [4, 5]
    book.copy_worksheet(sheet)
    book.save("t.xlsx")
    with pytest.warns(UserWarning, match="reading the sheet 'Data', and not 'Data Copy'"):
        data.load("t.xlsx", valid="t.xlsx", label="ok")


@pytest.mark.parametrize("name", ["table.parquet", "table.xlsx"])
def test_a_file_that_is_cut_short(name):
    Path(name).write_bytes((TABLES / name).read_bytes()[:1000])
    with pytest.raises(InputError, match=f"cannot read {name} as"):
        data.load(name, label="plan")


@pytest.fixture
def album():
    """A dark and a light picture, twice."""
    Path("set/images").mkdir(parents=True)
    for n in range(4):
        Image.new("L", (3, 2), 200 * (n % 2)).save(f"set/images/{n}.png")

    def listing(start="images/"):
        rows = (f"{start}{n}.png,{n / 2},{('dark', 'light')[n % 2]}\n" for n in range(4))
        return "file,age,kind\n" + "".join(rows)

    return listing


@pytest.mark.parametrize("start", ["images/", "images\\", "", "set/images/"])
def test_a_column_of_paths_is_read_as_pictures(album, start):
    images = load(album(start), "kind", "set/t.csv")
    assert (images.shape, images.classes) == ((1, 2, 3), ("dark", "light"))
    assert (images.pixels[:, 0, 0, 0] // 200).tolist() == images.labels.tolist() == [0, 1, 0, 1]
    assert images._column_uses["age"] == "left out: the model sees only the pictures"
    scored = load_held_out("set/t.csv", Preprocessing.plain((3, 4, 4)), ("light", "dark"))
    assert (scored.shape, scored.labels.tolist()) == ((3, 4, 4), [1, 0, 1, 0])


def test_tables_of_pictures_with_other_needs(album):
    assert load(album(), "kind", "set/t.csv", ignore="file").shape == (1,)
    with pytest.raises(InputError, match="pictures can only be classified"):
        load(album(), "age", "set/t.csv")
    with pytest.warns(UserWarning, match="pictures in 'file' are not there"):
        assert load(album("gone/"), "kind", "set/t.csv").shape == (1,)
    Path("set/images/2.png").unlink()
    with pytest.raises(InputError, match=r"row 4, column 'file': there is no picture 'images/2"):
        load(album(), "kind", "set/t.csv")
