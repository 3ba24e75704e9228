"""`--weights` with PyTorch's files, checkpoints and shards."""

import json
from pathlib import Path

import pytest

import tilegrad as tg
from tests.cli.test_commands import FORMAT_1, tilegrad
from tilegrad._errors import InputError
from tilegrad._training.jobs import pretrained, weight_files
from tilegrad._training.jobs.setup import Job, prepare

__all__ = ["tilegrad"]
torch = pytest.importorskip("torch")
INDEX = Path("model.safetensors.index.json")


def write_shards(state):
    places = {key: f"part-{n % 2}.safetensors" for n, key in enumerate(state)}
    for name in set(places.values()):
        tg.save({key: x for key, x in state.items() if places[key] == name}, name)
    INDEX.write_text(json.dumps({"metadata": {}, "weight_map": places}))


def test_every_form_gives_the_same_model(tilegrad):
    state = tg.load(FORMAT_1 / "model.safetensors")
    theirs = {f"module.{key}": torch.tensor(x.numpy()) for key, x in state.items()}
    torch.save(theirs, "w.pt")
    torch.save({"epoch": 3, "net": theirs, "optimizer": {"state": {}}}, "checkpoint.pth.tar")
    write_shards(state)
    for source in "w.pt", "checkpoint.pth.tar", str(INDEX), ".":
        assert pretrained.is_state_dict(source)
        model = prepare(Job(model="lenet", data="data", weights=source)).run.model
        for key, x in model.state_dict().items():
            assert (x.numpy() == state[key].numpy()).all()


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ({"model": {"w": torch.ones(1)}, "ema": {"w": torch.ones(1)}}, "'model', 'ema'"),
        ({1: torch.ones(1)}, "no model's state"),
        (torch.nn.ReLU(), "state_dict"),
    ],
)
def test_a_file_without_one_state_is_refused(tilegrad, contents, words):
    torch.save(contents, "w.pt")
    assert tilegrad("train", "lenet", "--data", "data", "--weights", "w.pt").refuses(words)


@pytest.mark.parametrize(
    ("places", "words"),
    [
        ({"a": "../part-0.safetensors"}, "beside it"),
        ({"a": "..\\part-0.safetensors"}, "beside it"),
        ({"a": "gone.safetensors"}, "no file"),
        ({"b": "part-0.safetensors"}, "lacks 'b'"),
        ({"a": 1}, "damaged"),
    ],
)
def test_an_index_that_cannot_be_followed(places, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shards({"a": tg.ones(1), "b": tg.ones(1)})
    INDEX.write_text(json.dumps({"weight_map": places}))
    with pytest.raises(InputError, match=words):
        pretrained.fetch(".")


def test_the_limit_is_on_all_shards_together(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(weight_files, "MOST_BYTES", 1500)
    write_shards({"a": tg.ones(200), "b": tg.ones(200)})
    with pytest.raises(InputError, match="use a smaller model"):
        pretrained.fetch(".")
