"""tg.load on the files of torch.save: whole ones, damaged ones and malicious ones."""

import argparse
import io
import os
import pickle
import random
import zipfile
from collections import Counter, OrderedDict

import numpy as np
import pytest

import tilegrad as tg
from tests.test_mutated_files import mutated

torch = pytest.importorskip("torch")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "größe 1.pt"


@pytest.fixture(params=[(True, 2), (False, 2), (True, 4), (False, 4)], ids=str)
def reloaded(request, path):
    is_zip, protocol = request.param

    def reload(thing, **options):
        torch.save(thing, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
        return tg.load(path, **options)

    return reload


def entries_of(thing):
    torch.save(thing, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write_zip(path, entries, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, contents in entries.items():
            archive.writestr(f"archive/{name}", contents)


def test_every_type_and_view_keeps_its_values(reloaded):
    for name in [*(each.value for each in tg.dtype), "int8", "int16"]:
        x = (torch.arange(24) % 7).reshape(2, 3, 4).to(getattr(torch, name))
        views = [x, x[1], x[1, 2, 3], x.mT, x[:, 1:, ::2], x[:0], x[:, :1].expand(2, 5, 4)]
        views.append(x.flatten().unfold(0, 3, 2))
        for ours, theirs in zip(reloaded(views), views, strict=True):
            assert (ours.shape, ours.tolist()) == (theirs.shape, theirs.tolist())
            assert ours.dtype is getattr(tg, name, tg.int32)


def test_plain_data_comes_back_as_it_was(reloaded):
    data = {
        "numbers": [None, True, -1, 300, 70000, 2**100, 0.1, float("inf")],
        "texts": ("é\n", b"\xff\0", b"", bytearray(b"a")),
        (1, "a"): [{2}, frozenset([3]), Counter([5, 5]), OrderedDict(b=(), a=(1, 2, 3, 4))],
        "arrays": [np.arange(6.0).reshape(2, 3).T, np.array([True]), np.zeros((0, 2), np.int32)],
    }
    assert repr(reloaded(data)) == repr(data)
    others = [torch.Size([2, 3]), torch.float16, torch.device("cuda", 1), np.float32(0.5)]
    assert reloaded(others) == [(2, 3), tg.float16, "cuda:1", 0.5]


def test_tied_weights_stay_tied_and_the_file_is_let_go(reloaded, path):
    weight = torch.nn.Parameter(torch.zeros(2))
    first, second, parameter = reloaded([weight.detach(), weight.detach(), weight])
    path.write_bytes(b"")
    first += 1
    assert second.tolist() == parameter.tolist() == [1, 1]
    assert (second.requires_grad, parameter.requires_grad) == (False, True)


@pytest.mark.slow
def test_training_goes_on_from_a_checkpoint_of_pytorch(path, device):
    def made(library):
        model = library.nn.Linear(3, 2).to(device if library is tg else "cpu")
        optimizer = library.optim.Adam(model.parameters(), 0.1)
        return model, optimizer, library.optim.lr_scheduler.MultiStepLR(optimizer, [2])

    def train(library, model, optimizer, schedule):
        for _ in range(2):
            optimizer.zero_grad()
            model(library.ones(1, 3).to(model.weight.device)).square().sum().backward()
            optimizer.step()
            schedule.step()

    theirs, ours = made(torch), made(tg)
    train(torch, *theirs)
    torch.save([each.state_dict() for each in theirs], path)
    states = tg.load(path, map_location=device)
    assert states[0]["weight"].device == device
    for each, state in zip(ours, states, strict=True):
        each.load_state_dict(state)
    train(torch, *theirs)
    train(tg, *ours)
    np.testing.assert_allclose(ours[0].weight.tolist(), theirs[0].weight.tolist(), atol=1e-5)


def test_a_file_without_checksums_is_read(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(2), path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert tg.load(path).tolist() == [1, 1]


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_other_objects_are_refused_and_nothing_runs(reloaded, tmp_path):
    trace = tmp_path / "trace"
    for thing, words in [
        (Calls(os.mkdir, str(trace)), "mkdir"),
        (Calls(eval, f"open({str(trace)!r}, 'w')"), "builtins.eval"),
        (torch.nn.Linear(1, 1), r"Linear.*state_dict"),
        (argparse.Namespace(), "Namespace"),
        (torch.ones(1, dtype=torch.complex64), "ComplexFloat"),
        (torch.ones(1).to_sparse(), "sparse"),
        (np.array([None]), "other than real numbers"),
        (OrderedDict, "a class"),
        (torch.ones(1)._neg_view(), "negated"),
    ]:
        with pytest.raises(ValueError, match=words):
            reloaded({"a": [thing]}, weights_only=False)
    assert not trace.exists()


def items(*things):
    return b"".join(pickle.dumps(each, 2)[2:-1] for each in things)


STORAGE = b"(" + items("storage") + b"ctorch\nFloatStorage\n" + items("0", "cpu", 1024) + b"tQ"


def view(offset, shape, strides):
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + STORAGE + items(offset, shape, strides) + b"tR"


MALICIOUS = {
    "past the end": (view(1, (1024,), (1,)), "outside its storage"),
    "before the start": (view(0, (2,), (-1,)), "malformed"),
    "a negative offset": (view(-1, (1,), (1,)), "malformed"),
    "an absurd shape": (view(0, (2**40, 2**40), (0, 0)), "absurdly"),
    "overlapping rows": (view(0, (200,) * 5, (1,) * 5), "times its size"),
    "a storage that is too short": (view(0, (1,), (1,)).replace(b"Float", b"Double"), "wrong size"),
    "a key nested deeply": (b"})" + b"\x85" * 20000 + b"Ns", "a key"),
    "a key that doubles": (b"})" + b"q\0h\0\x86" * 100 + b"Ns", "a key"),
    "colliding keys": (items({n * (2**61 - 1): 0 for n in range(99)}), "one hash"),
    "many copies": (
        b"(c_codecs\nencode\nq\x09"
        + items(("a" * 2**20, "latin1"))
        + b"q\x08"
        + b"h\x09h\x08R" * 300,
        "times its size",
    ),
    "a huge bytearray": (b"cbuiltins\nbytearray\n" + items((2**40,)) + b"R", "damaged"),
    "a huge string": (b"\x8d" + (2**60).to_bytes(8, "little"), "damaged"),
    "a set of a huge tensor": (b"cbuiltins\nset\n" + view(0, (2**30,), (0,)) + b"\x85R", "damaged"),
    "attributes for a function": (b"ctorch\nSize\n" + items({"a": 1}) + b"b", "damaged"),
    "attributes for a tensor": (view(0, (1,), (1,)) + items({"_cell": 1}) + b"b", "damaged"),
    "an instance": (b"(ios\ngetcwd\n", "INST"),
    "an extension": (b"\x82\x01", "EXT1"),
}


@pytest.mark.parametrize("name", MALICIOUS)
def test_a_malicious_pickle_is_refused(name, path):
    instructions, words = MALICIOUS[name]
    write_zip(path, {"data.pkl": instructions + b".", "data/0": bytes(4096)})
    with pytest.raises(ValueError, match=words):
        tg.load(path)


def test_a_huge_place_in_the_memo_takes_no_memory(path):
    write_zip(path, {"data.pkl": b"K\x07r\xff\xff\xff\xff."})
    assert tg.load(path) == 7


def test_other_archives_are_named(path):
    good = entries_of(torch.ones(2))
    for entries, compression, words in [
        (good, zipfile.ZIP_DEFLATED, "compressed"),
        (good | {"byteorder": b"big"}, zipfile.ZIP_STORED, "big-endian"),
        (good | {"constants.pkl": b""}, zipfile.ZIP_STORED, "TorchScript"),
        ({"model.pt": b""}, zipfile.ZIP_DEFLATED, "unpack it"),
    ]:
        write_zip(path, entries, compression)
        with pytest.raises(ValueError, match=words):
            tg.load(path)


def test_a_changed_weight_and_a_cut_file_are_noticed(path):
    for is_zip in False, True:
        torch.save(
            torch.full([9], 7, dtype=torch.uint8), path, _use_new_zipfile_serialization=is_zip
        )
        good = path.read_bytes()
        for kept in 0, 3, 20, 200, -1:
            path.write_bytes(good[:kept])
            with pytest.raises(ValueError, match=r"größe 1\.pt is damaged"):
                tg.load(path)
    path.write_bytes(good.replace(b"\7" * 9, b"\6" * 9))
    with pytest.raises(ValueError, match="checksum"):
        tg.load(path)


@pytest.mark.parametrize("count", [200, pytest.param(10000, marks=pytest.mark.exhaustive)])
@pytest.mark.filterwarnings("ignore")
def test_a_mutated_pickle_with_a_right_checksum_is_read_or_refused(count, path):
    weight = torch.nn.Parameter(torch.ones(2, 3).T)
    good = entries_of([weight, torch.nn.BatchNorm1d(1).state_dict(), np.ones(2), Counter("a"), {1}])
    refusals = 0
    for seed in range(count):
        write_zip(path, good | {"data.pkl": mutated(good["data.pkl"], random.Random(seed))})
        try:
            tg.load(path)
        except ValueError as error:
            assert str(error).startswith(str(path))
            refusals += 1
    assert count / 2 < refusals < count
