"""A checkpoint of format 1 gets the samples that it began with. The values are tilegrad 0.1's."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tilegrad._training.jobs.resuming import _summary
from tilegrad._training.jobs.setup import Job, prepare

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def lines(*rows, encoding="utf-8"):
    """Rows that are functions of a number stand for thirty rows each."""
    spelled = ([row] if isinstance(row, str) else map(row, range(30)) for row in rows)
    return "".join(f"{line}\n" for each in spelled for line in each).encode(encoding)


def pictures(*folders):
    return {f"data/{folder}/{number}.png": None for folder in folders for number in range(5)}


def idx(name, count):
    sizes = np.array([count, 8, 8], ">i4").tobytes()
    return {
        f"data/{name}-images-idx3-ubyte": b"\0\0\x08\x03" + sizes + bytes(count * 64),
        f"data/{name}-labels-idx1-ubyte": b"\0\0\x08\x01" + sizes[:4] + b"\0\1" * (count // 2),
    }


TOTALS = lines("shop,size,y", lambda n: f"{'ab'[n % 2]},{n},{n * 1.5}", "Total,435,652.5")
UNCLEAR = lines("x,y", lambda n: f"{n},{['café', 'tea'][n % 2]}", encoding="cp1252")
NAMES = "café\ntea\n".encode("cp1252")
TABLE, TEXT, FOLDER = {"data": "t.csv", "label": "y"}, {"data": "t.txt"}, {"data": "data"}
CASES = {
    "totals": (TABLE, {"t.csv": TOTALS}),
    "totals held out": (TABLE | {"valid": "t.csv"}, {"t.csv": TOTALS}),
    "unclear code page": (TABLE, {"t.csv": UNCLEAR}),
    "a label called 2": (
        TABLE | {"label": "2"},
        {"t.csv": lines("7,2,5", lambda n: f"{n},{n % 2},{n % 7}")},
    ),
    "a class in the header": (
        TABLE,
        {"t.csv": lines("1.5,y", lambda n: f"{n},{'yn'[n % 2]}")},
    ),
    "a title with a quote": (
        TABLE,
        {"t.csv": lines('"Pipes" of 3", by size', "x;z;y", lambda n: f'{n};"a;b";{n % 2}')},
    ),
    "two delimiters": (TABLE, {"t.csv": lines("a;b,c,y,d;y", lambda n: f"1;2,{n},{n % 2},3;{n}")}),
    "full-width numbers": (
        TABLE,
        {"t.csv": lines("x,y", lambda n: f"{n % 3}\uff0e5,{n % 2}")},
    ),
    "an id of words": (
        TABLE | {"model": "mlp"},
        {"t.csv": lines("id,x,y", lambda n: f"case no {n},{n},{n % 2}")},
    ),
    "an id as tokens": (
        TABLE | {"model": "textcnn"},
        {"t.csv": lines("id,x,y", lambda n: f"c{n},{'pq'[n % 2]},{n % 2}")},
    ),
    "lines like a table": (TEXT, {"t.txt": lines(lambda n: f"{'ab'[n % 2]} item {n},new")}),
    "lines in an unclear code page": (
        TEXT,
        {"t.txt": lines(lambda n: f"{['é', 'e'][n % 2]} {n}", encoding="cp1252")},
    ),
    "lines labelled ?": (TEXT, {"t.txt": lines(lambda n: f"{'01?'[n % 3]} some words {n}")}),
    "folders like containers": (FOLDER, pictures("Dataset", "Examples")),
    "folders like parts": (FOLDER, pictures("trainA", "testA")),
    "folders within a class": (FOLDER, pictures("train/images/a", "train/images/b", "train/c")),
    "folders beside boxes": (FOLDER, pictures("a", "b") | {"data/boxes.json": b'{"bbox": []}'}),
    "numbered IDX files": (FOLDER, idx("train", 20) | idx("train2", 30) | idx("test", 10)),
    "Darknet's names in an unclear code page": (
        {"data": "d.data"},
        pictures("cat", "dog")
        | {"d.data": b"train=list\nlabels=labels\nnames=names", "labels": b"cat\ndog"}
        | {"names": NAMES, "list": lines(*pictures("cat", "dog"))},
    ),
    "CIFAR's names in an unclear code page": (
        FOLDER,
        {"data/batches.meta.txt": NAMES, "data/data_batch_1.bin": (bytes(3073) + b"\1" * 3073) * 5},
    ),
}
EXPECTED = {
    "totals": ("28 samples of 3 with labels fc46d5e7", 3),
    "totals held out": ("31 samples of 3 with labels 6243fa4d", 31),
    "unclear code page": ("26 samples of 1 with labels 14005662", 4),
    "a label called 2": ("26 samples of 2 with labels 918df61f", 4),
    "a class in the header": ("26 samples of 1 with labels 009694c3", 4),
    "a title with a quote": ("26 samples of 2 with labels 918df61f", 4),
    "two delimiters": ("26 samples of 2 with labels 918df61f", 4),
    "full-width numbers": ("26 samples of 3 with labels 918df61f", 4),
    "an id of words": ("26 samples of 1 with labels 918df61f", 4),
    "an id as tokens": ("26 samples of 29x128x0 with labels 918df61f", 4),
    "lines like a table": ("26 samples of 30x128x0 with labels 66fb95ae", 4),
    "lines in an unclear code page": ("26 samples of 27x128x0 with labels 665f5cc1", 4),
    "lines labelled ?": ("27 samples of 30x128x0 with labels e44db311", 3),
    "folders like containers": ("8 samples of 3x8x8 with labels f2bf23c3", 2),
    "folders like parts": ("8 samples of 3x8x8 with labels 593aa545", 2),
    "folders within a class": ("13 samples of 3x8x8 with labels 3274e480", 2),
    "folders beside boxes": ("8 samples of 3x8x8 with labels dc98e938", 2),
    "numbered IDX files": ("20 samples of 1x8x8 with labels c85e3fe6", 10),
    "Darknet's names in an unclear code page": ("8 samples of 3x8x8 with labels 02303c0a", 2),
    "CIFAR's names in an unclear code page": ("8 samples of 3x32x32 with labels 638e6bb8", 2),
}


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (8, 8)).save(name)
        else:
            Path(name).write_bytes(content)


@pytest.mark.parametrize("case", CASES)
def test_the_samples_are_those_that_the_run_began_with(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options, files = CASES[case]
    write(files)
    config = prepare(Job(**options, format_1=True)).config
    assert (_summary(config.train), len(config.valid)) == EXPECTED[case]
