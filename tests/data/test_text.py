"""Lines of labelled text, columns of text, and word vectors."""

import pytest

from tilegrad._errors import InputError
from tilegrad.data._sources import ReadOptions, load_held_out, read
from tilegrad.data._tables.encoding import UNKNOWN, TextShape
from tilegrad.data._text import text_files, tokenizer, word_vectors

pytestmark = pytest.mark.filterwarnings("ignore:.* occur only once")
PLAIN = "HUM Who is Zoë?\nLOC Where is it\n"


@pytest.fixture
def file(tmp_path):
    def write(content, name="text.txt"):
        (path := tmp_path / name).write_bytes(
            content if type(content) is bytes else content.encode()
        )
        return path

    return write


def load(path, **options):
    return read(path, path, ReadOptions(**options))[0]


def words(rows):
    return [[("", *rows._encoding.vocabulary)[x] for x in tokens] for tokens in rows.tokens]


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", " \r\n\r\n").encode("utf-16"),
        "HUM\tWho is Zoe\u0308 ?\nLOC\tWHERE  is it",
        "HUM:ind Who is Zoë?\nLOC:city Where is it\n",
        "__label__HUM Who is Zoë?\nWhere is it __label__LOC\n",
    ],
    ids=["plain", "UTF-16", "tabs", "TREC", "fastText"],
)
def test_the_form_makes_no_difference(file, content):
    rows = load(file(content))
    assert (rows.classes, rows.labels.tolist()) == (("HUM", "LOC"), [0, 1])
    assert words(rows) == [["who", "is", "zoë", "?"], ["where", "is", "it"]]


@pytest.mark.parametrize("word", ["Łódź", "Ærø", "€5", "°C", "İstanbul", "東京", "😀"])
def test_utf_8_is_never_taken_for_another_encoding(file, word):
    for rows in 1, 19, 400:
        text = "city,size\n" + f"{word},1.5\nParis,2\n" * rows
        assert text_files.read(file(text), "a table", 10**6) == text


def test_fine_labels_and_numbers_are_classes(file):
    assert load(file("A:x a\nA:y b\nB:x c"), fine_labels=True).classes == ("A:x", "A:y", "B:x")
    assert load(file("10 a\n9 b\n1 c")).classes == ("1", "9", "10")


def test_unknown_words_and_empty_texts_are_kept(file):
    rows = load(file(PLAIN))
    new = load_held_out(file("LOC where else\nHUM\n"), rows._encoding, rows.classes)
    assert words(new) == [["where", ""], [""]]
    assert new.tokens[1].tolist() == [UNKNOWN]


def test_words_of_other_scripts_stay_whole():
    assert tokenizer.split("नमस्ते, it\u2019s 東京") == ["नमस्ते", ",", "it", "'", "s", "東", "京"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (" \n\n", "is empty"),
        ("a\nb\n", "one word to a line"),
        ("A one\nA two\n", "only the class 'A'"),
        ("__label__a one\ntwo\n", "line 2 has no __label__"),
        ("__label__a __label__b one\n", "line 1 has the labels 'a', 'b'"),
    ],
)
def test_text_that_cannot_be_used(file, content, message):
    with pytest.raises(InputError, match=message):
        load(file(content))


def test_a_column_of_prose_becomes_tokens_beside_the_other_columns(file):
    path = file(
        'y,stars,review\nup,5,"A fine film, I thought"\ndown,1,Not a fine one at all', "t.csv"
    )
    rows = load(path, label="y")
    assert words(rows)[0] == ["a", "fine", "film", ",", "i", "thought"]
    assert (rows.shape, rows.features.tolist()) == (TextShape(11, 128, 1), [[1], [-1]])
    assert load(path, label="y", sequences=False).shape == (3,)


@pytest.mark.parametrize("header", ["", "4 2\n", "\ufeff"])
def test_word_vectors(file, header):
    path = file(header + "The 1 2\r\nthe 3 4\r\n. . . 5 6\r\n\r\n. -7 8e-1 \r\n")
    found = word_vectors.read(path, ["cat", ".", "the"])
    assert {place: x.tolist() for place, x in found.items()} == {
        2: [1, 2],
        1: [-7, pytest.approx(0.8)],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "does not begin with a word"),
        (b"PK\3\4\xff\xfe", "does not begin with a word"),
        ("a 1 2\nthe 1\n", "line 2: 'the' needs 2 numbers"),
        ("a 1 2\nthe 1 nan\n", "line 2"),
        ("a 1 2\n", "none of the data's words"),
    ],
)
def test_vectors_that_cannot_be_used(file, content, message):
    with pytest.raises(InputError, match=message):
        word_vectors.read(file(content), ["the"])
