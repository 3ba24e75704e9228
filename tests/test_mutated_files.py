"""Every reader gets seeded mutations of a good file. It may refuse them, but not crash or hang."""

import faulthandler
import json
import random
import re
import shutil
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import tilegrad as tg
from tests.darknet.files import CLASSIFIER, DETECTOR, write_cfg
from tests.data.made_up import COLOURS, write_classes, write_idx, write_listing
from tilegrad import nn
from tilegrad._backends import registry, tunings
from tilegrad._errors import InputError
from tilegrad._training.jobs import pretrained
from tilegrad._training.jobs.setup import Job, prepare
from tilegrad._training.placement import explaining_failures
from tilegrad._training.storage import checkpoints, saved_run
from tilegrad.darknet._schedule import schedule
from tilegrad.data import _sources
from tilegrad.data._text import word_vectors

FIXTURES = Path(__file__).parent / "fixtures"
SECONDS_TO_A_HANG = 600
TOKEN = re.compile(rb'"[^"\n]*"|[\w.+-]+')
ODD_TOKENS = b'0 -1 1 3 0.5 2147483648 1e999 nan 99999999999999999999 null [] {} "" "a" , \xff \0'

READERS = {}

pytestmark = pytest.mark.filterwarnings("ignore")


def mutated(content, draw):
    """Half of the changes fall in the first 200 bytes, where binary files keep their headers."""
    start = draw.randrange(min(len(content), draw.choice([200, len(content)])))
    stop = start + draw.choice([1, 1, 4, 30])
    tokens = list(TOKEN.finditer(content))
    match draw.randrange(8):
        case 0:
            return content[:start]
        case 1:
            middle = content[start:stop] * draw.choice([0, 2])
        case 2:
            middle = bytes([draw.choice([0, 127, 255])]) * len(content[start:stop])
        case kind if kind > 4 and tokens:
            start, stop = draw.choice(tokens).span()
            middle = draw.choice([draw.choice(tokens)[0], *draw.sample(ODD_TOKENS.split(), 3)])
        case _:
            stop, middle = start + 1, bytes([content[start] ^ 1 << draw.randrange(8)])
    return content[:start] + middle + content[stop:]


def reader(make):
    """`make` writes good files, and returns those to mutate and what reads them."""
    READERS[make.__name__] = make
    return make


def training_on(data, **choices):
    return lambda: prepare(Job(data=data, **choices))


def data_in(path):
    return lambda: tg.data.load(path)


MANY_LAYERS = DETECTOR.replace(
    "[convolutional]\nfilters=7",
    """[convolutional] filters=4 size=3 pad=1 groups=1 dilation=1 batch_normalize=1 activation=mish
    [maxpool] size=2 stride=2 padding=1 [upsample] stride=2 scale=1 [shortcut] from=-3
    [route] layers=-1,0 groups=2 group_id=1 [dropout] probability=.5
    [convolutional] filters=7""".replace(" ", "\n"),
)


@reader
def detector_cfg():
    return [write_cfg(".", MANY_LAYERS)], lambda: tg.darknet.load("net.cfg")


@reader
def classifier_cfg():
    write_classes(Path("data"), 2)
    steps = "policy=steps\nsteps=10,20\nscales=.1,.1\nburn_in=4\npower=4\nmomentum=.9\ndecay=.01"

    def read():
        network = training_on("data", model="net.cfg")().config.model
        assert all(np.isfinite(schedule(network.net)(update)) for update in (1, 15, 40))

    return [write_cfg(".", CLASSIFIER.replace("policy=poly", steps))], read


@reader
def darknet_weights():
    tg.darknet.save(tg.darknet.load(write_cfg(".", CLASSIFIER)), "net.weights")
    return ["net.weights"], lambda: [
        tg.darknet.load("net.cfg", "net.weights", partial=each) for each in (True, False)
    ]


@reader
def darknet_lists():
    write_listing(write_classes(Path("data"), 2), list(COLOURS))
    return ["set.data", "train.list", "labels.txt"], data_in("set.data")


@reader
def pictures():
    return [write_classes(Path("data"), 2) / "blue" / "0.png"], data_in("data")


@reader
def idx():
    for prefix, packed in ("train", False), ("t10k", True):
        write_idx(Path("data"), prefix, np.ones((6, 3, 3)), np.arange(6) % 2, packed=packed)
    return sorted(Path("data").iterdir()), data_in("data")


@reader
def cifar():
    Path("data_batch_1.bin").write_bytes(b"".join(bytes([n % 2]) * 3073 for n in range(4)))
    Path("batches.meta.txt").write_text("cat\ndog\n")
    return ["data_batch_1.bin", "batches.meta.txt"], data_in(".")


@reader
def npz():
    np.savez("set.npz", x=np.ones((6, 3, 3), np.uint8), y=np.arange(6) % 2)
    return ["set.npz"], data_in("set.npz")


def write_table():
    rows = (f'{n / 4},{"ab"[n % 2]},"it is, {n % 3} of {n}",{n % 3}.5\n' for n in range(12))
    Path("set.csv").write_text("size,kind,remark,price\n" + "".join(rows))


@reader
def table():
    write_table()
    return ["set.csv"], lambda: [tg.data.load("set.csv", label=x) for x in ("kind", "price")]


def copied_table(name, label):
    Path(name).write_bytes((FIXTURES / "tables" / name).read_bytes())
    return [name], lambda: tg.data.load(name, label=label)


@reader
def table_without_header():
    return copied_table("headerless.csv", 3)


@reader
def parquet():
    return copied_table("table.parquet", "plan")


@reader
def workbook():
    return copied_table("table.xlsx", "plan")


@reader
def labelled_lines():
    Path("set.txt").write_text("".join(f"{x}:fine is it {x} ?\n" for x in "AB" * 4))
    return ["set.txt"], data_in("set.txt")


@reader
def vectors_of_words():
    (path := Path("vectors.txt")).write_text("3 2\nis 0.5 -1\nit 1e-3 2\n? 0 0\n")
    return [path], lambda: word_vectors.read(path, ["it", "is"])


@reader
def run_on_images():
    shutil.copytree(FIXTURES / "run-format-1", "run")
    return ["run/run.json"], lambda: saved_run.load(Path("run"))


@reader
def run_on_a_table():
    write_table()
    saved_run.save(training_on("set.csv", label="price")().run, Path("run"), {}, overwrite=False)

    def read():
        run = saved_run.load(Path("run"))
        _sources.load_held_out("set.csv", run.preprocessing, run.classes)

    return ["run/run.json"], read


@reader
def pretrained_weights():
    tg.save(nn.BatchNorm1d(2).state_dict(), "model.safetensors")
    given = {"input_size": [3, 8, 8], **asdict(pretrained.IMAGENET)}
    Path("config.json").write_text(json.dumps({"pretrained_cfg": given}))
    return ["model.safetensors", "config.json"], lambda: pretrained.fetch(".")


@reader
def pytorch_weights():
    torch = pytest.importorskip("torch")
    state = {"model": torch.nn.BatchNorm1d(2).state_dict(), "best": np.float64(1), "x": np.ones(2)}
    torch.save(state, "old.pt", _use_new_zipfile_serialization=False)
    torch.save(state, "new.pt")
    return ["old.pt", "new.pt"], lambda: [pretrained.fetch(x) for x in ("old.pt", "new.pt")]


@reader
def index_of_shards():
    tg.save({"a": tg.ones(1), "b": tg.ones(1)}, "1.safetensors")
    index = Path("model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": dict.fromkeys("ab", "1.safetensors")}))
    return [index], lambda: pretrained.fetch(".")


@reader
def checkpoint():
    shutil.copytree(FIXTURES / "checkpoint-format-1" / "run", "run")
    return [Path("run", checkpoints.LATEST)], lambda: checkpoints.read(Path("run"))


@reader
def tuned_plans():
    tunings.save(cpu := registry.device("cpu"), {"a product": "its plan"})
    return [tunings.path(cpu)], lambda: tunings.load(cpu)


@reader
def onnx():
    layers = nn.Conv2d(1, 2, 1), nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.Flatten()
    images = np.zeros((1, 1, 2, 2), np.float32)
    tg.onnx.export(nn.Sequential(*layers, nn.Linear(8, 1), nn.Softmax(1)), images, "net.onnx")

    def read():
        model = tg.compile(tg.onnx.load("net.onnx"))
        with explaining_failures(1):
            model.plan(images)

    return ["net.onnx"], read


@pytest.mark.parametrize(
    "count",
    [
        pytest.param(100, marks=pytest.mark.slow, id="some"),
        pytest.param(1000, marks=pytest.mark.exhaustive, id="many"),
    ],
)
@pytest.mark.parametrize("name", READERS)
def test_a_mutated_file_is_read_or_refused(name, count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name == "tuned_plans":
        monkeypatch.setenv("TILEGRAD_CACHE", str(tmp_path))
    tg.manual_seed(0)
    (paths, read), crashes = READERS[name](), {}
    read()
    faulthandler.dump_traceback_later(SECONDS_TO_A_HANG, exit=True, file=sys.__stderr__)
    try:
        for seed in range(count):
            good = (path := Path(paths[seed % len(paths)])).read_bytes()
            path.write_bytes(mutated(good, random.Random(seed)))
            try:
                read()
            except InputError:
                pass
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                crashes.setdefault(f"{place.filename}:{place.lineno}", f"seed {seed}: {error!r}")
            path.write_bytes(good)
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert not crashes, "\n".join(f"{place} {cause[:200]}" for place, cause in crashes.items())
