"""tg.save and tg.load."""

import math
import os

import numpy as np
import pytest
import safetensors.numpy

import tilegrad as tg
from tilegrad import nn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "größe 1.safetensors"


@pytest.mark.parametrize("dtype", list(tg.dtype))
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3, 1, 2)])
def test_a_tensor_keeps_its_type_shape_and_values(dtype, shape, path):
    saved = tg.tensor(np.arange(math.prod(shape)).reshape(shape), dtype=dtype)
    tg.save(saved, path)
    loaded = tg.load(str(path))
    assert (loaded.dtype, loaded.shape, loaded.tolist()) == (dtype, shape, saved.tolist())


def test_an_array_of_float64_is_not_taken_for_a_short_float(path):
    tg.save(np.array([0.1]), path)
    assert tg.load(path).tolist() == [0.1]


def test_nesting_and_scalars_come_back_as_they_were(path):
    state = {
        "groups": [{"betas": (0.9, 0.999), "lr": 1e-3, "nesterov": False, "name": None}],
        "limits": [math.inf, -math.inf, math.nan, -0.0, 2**100, 1.0],
        "keys": {0: "a", "0": "é", (1, 2): [], None: {}, "tensor": "x"},
    }
    tg.save(state, path)
    assert repr(tg.load(path)) == repr(state)


def test_tensors_whose_paths_spell_the_same_name_stay_apart(path):
    tg.save({"a.0": tg.tensor(1), "a": [tg.tensor(2)], "__metadata__": tg.tensor(3)}, path)
    loaded = tg.load(path)
    assert [loaded["a.0"].item(), loaded["a"][0].item(), loaded["__metadata__"].item()] == [1, 2, 3]


def test_numpy_data_keeps_its_type(path):
    array = np.arange(6.0).reshape(2, 3).T
    tg.save([array, np.float32(0.5)], path)
    loaded, number = tg.load(path)
    np.testing.assert_array_equal(loaded, array, strict=True)
    assert number == 0.5


def test_a_model_moves_through_a_file_to_any_device(path, device):
    model, other = (nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)) for _ in range(2))
    tg.save(model.to(device).state_dict(), path)
    assert {each.device for each in tg.load(path, map_location=device).values()} == {device}
    other.load_state_dict(tg.load(path))
    assert other[0].weight.tolist() == model[0].weight.tolist()


def test_weights_go_to_pytorch_and_back(path):
    torch = pytest.importorskip("torch")
    files = pytest.importorskip("safetensors.torch")
    ours, theirs = nn.Conv2d(2, 3, (2, 1)), torch.nn.Conv2d(2, 3, (2, 1))
    tg.save(ours.state_dict(), path)
    theirs.load_state_dict(files.load_file(path))
    assert theirs.weight.tolist() == ours.weight.tolist()
    for dtype in torch.float64, torch.float16, torch.bfloat16:
        files.save_file(theirs.to(dtype).state_dict(), path)
        ours.load_state_dict(tg.load(path))
        assert ours.weight.tolist() == theirs.weight.tolist()


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def disk_is_full(descriptor):
        raise OSError("no space left")

    tg.save(1, path)
    monkeypatch.setattr(os, "fsync", disk_is_full)
    with pytest.raises(OSError, match="no space"):
        tg.save(2, path)
    assert (tg.load(path), list(path.parent.iterdir())) == (1, [path])


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_truncated_file_is_named(kept, path):
    tg.save({"weight": tg.ones(9)}, path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"größe 1\.safetensors is damaged"):
        tg.load(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"tilegrad": "2"}, "format version 2.*upgrade"),
        ({"tilegrad": "1"}, "damaged"),
        ({"tilegrad": '1 {"tensor": "lost"}'}, "damaged"),
        ({"tilegrad": '1 {"dict": [1]}'}, "damaged"),
    ],
)
def test_metadata_that_cannot_be_followed_is_refused(metadata, message, path):
    safetensors.numpy.save_file({"x": np.ones(1)}, path, metadata)
    with pytest.raises(ValueError, match=message):
        tg.load(path)


def test_mistakes_name_their_fix(path):
    with pytest.raises(TypeError, match=r"Linear at run\.model.*state_dict"):
        tg.save({"run": {"model": nn.Linear(1, 1)}}, path)
    with pytest.raises(FileNotFoundError, match="create the folder"):
        tg.save(1, path / "below")
    with pytest.raises(FileNotFoundError, match="there is no file"):
        tg.load(path)
