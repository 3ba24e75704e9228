"""State goes between C and Python, and a call that fails changes nothing."""

import json
import os
import resource
import signal

import numpy as np
import pytest

import tilegrad as tg
from tests.native.libraries import (
    BAD_ARGUMENT,
    BAD_STATE,
    BAD_VALUE,
    IO_ERROR,
    Failure,
    assert_same_bits,
    exported,
    needs,
    small_batch,
    small_classifier,
)

pytestmark = needs("cc")
IMAGES, LABELS = small_batch()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    functions = small_classifier().functions(IMAGES, LABELS)
    return exported(tmp_path_factory.mktemp("small"), functions)


@pytest.fixture
def session(built):
    """It has taken one step."""
    built.open(built.folder / "state.safetensors")
    built.call("train", IMAGES, LABELS)
    return built


@pytest.fixture
def fails(session):
    """Checks that a call fails, and that neither the state nor the next step shows it."""
    before = session.state_bytes()
    session.call("train", IMAGES, LABELS)
    after = session.state_bytes()
    (path := session.folder / "before.safetensors").write_bytes(before)
    session.load(path)

    def check(status, message, function, *arguments, **options):
        with pytest.raises(Failure, match=message) as failure:
            function(*arguments, **options)
        assert failure.value.status == status
        assert session.state_bytes() == before
        session.call("train", IMAGES, LABELS)
        assert session.state_bytes() == after

    return check


def test_python_goes_on_from_c_and_c_from_python(session, tmp_path):
    python, state = small_classifier(), session.state()
    python.model.load_state_dict(state["model"])
    python.optimizer.load_state_dict(state["optimizer"])
    for _ in range(2):
        python.train(*small_batch(1))
    tg.save(python.state(), tmp_path / "from Python")
    session.call("predict", IMAGES)  # What this has folded must not outlive the load.
    session.load(tmp_path / "from Python")
    assert_same_bits(session.call("predict", IMAGES), [python.predict(IMAGES)])

    tg.manual_seed(1)
    session.set_seed(1)
    assert_same_bits(session.call("train", IMAGES, LABELS), [python.train(IMAGES, LABELS)])
    state = session.state()
    assert_same_bits(state["model"], python.model.state_dict())
    assert_same_bits(state["optimizer"]["state"], python.optimizer.state_dict()["state"])


def test_weights_alone_restart_the_optimizer(session, tmp_path):
    tg.save(small_classifier().model.state_dict(), tmp_path / "weights")
    first = session.state_bytes()
    session.call("train", IMAGES, LABELS)
    session.load(tmp_path / "weights")
    session.call("train", IMAGES, LABELS)
    assert session.state_bytes() == first


def test_a_library_that_only_predicts_loads_what_training_saved(session, tmp_path):
    predictor = exported(tmp_path, {"predict": (small_classifier().predict, IMAGES)})
    session.save(tmp_path / "trained")
    predictor.load(tmp_path / "trained")
    assert_same_bits(predictor.call("predict", IMAGES), session.call("predict", IMAGES))


def split(contents):
    length = int.from_bytes(contents[:8], "little")
    return json.loads(contents[8 : 8 + length]), contents[8 + length :]


def joined(header, data, **options):
    text = header if isinstance(header, bytes) else json.dumps(header, **options).encode()
    return len(text).to_bytes(8, "little") + text + data


def test_any_spelling_of_the_header_is_read(session, tmp_path):
    header, data = split(before := session.state_bytes())
    header = {name: dict(reversed(x.items())) for name, x in reversed(header.items())}
    text = json.dumps(header | {"__metadata__": None}, indent="\t").replace("\n", "\r\n")
    text = text.replace("model.", r"\u006Dode\u006c.")
    (tmp_path / "spelled").write_bytes(joined(text.encode(), data))
    session.call("train", IMAGES, LABELS)
    session.load(tmp_path / "spelled")
    assert session.state_bytes() == before


def edited(name, **changes):
    def edit(contents):
        header, data = split(contents)
        for key, value in changes.items():
            header[name][key] = value(header) if callable(value) else value
        return joined(header, data)

    return edit


def twice(contents):
    header, data = split(contents)
    entry = json.dumps({"0.bias": header["model.0.bias"]})
    return joined(f"{json.dumps(header)[:-1]},{entry[1:]}".encode(), data)


DAMAGE = {
    "empty": (lambda x: b"", "cut short"),
    "cut in the header": (lambda x: x[:100], "cut short"),
    "a byte short": (lambda x: x[:-1], "cut short: it ends before 'random' does"),
    "a byte long": (lambda x: x + b"\0", "damaged"),
    "a zip file": (lambda x: b"PK\3\4" + x, "no safetensors file"),
    "no JSON": (lambda x: x[:8] + b"[" + x[9:], "no safetensors file"),
    "shape": (edited("model.5.weight", shape=[36, 3]), r"float32 \[3, 36\], not F32 \[36, 3\]"),
    "type": (edited("model.5.bias", dtype="I32"), r"'model.5.bias' must be float32 \[3\], not I32"),
    "axes": (edited("model.5.bias", shape=[1] * 99), "damaged"),
    "huge": (edited("model.5.bias", data_offsets=[0, 2**64]), "damaged"),
    "backwards": (edited("model.5.bias", data_offsets=[12, 0]), "damaged"),
    "size": (edited("model.5.bias", data_offsets=[0, 8]), "too few or too many bytes"),
    "overlap": (
        edited("model.1.bias", data_offsets=lambda x: x["model.0.bias"]["data_offsets"]),
        "overlaps",
    ),
    "twice": (twice, "holds '0.bias' twice"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_changes_nothing(name, session, fails, tmp_path):
    damage, message = DAMAGE[name]
    (tmp_path / "bad").write_bytes(damage(session.state_bytes()))
    fails(BAD_STATE, message, session.load, tmp_path / "bad")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x["model"].pop("5.bias"), "only a part of 'model': it lacks 'model.5.bias'"),
        (lambda x: x.pop("model"), "nothing of 'model'"),
        (lambda x: x["optimizer"]["state"].pop(0), "only a part of 'optimizer'"),
        (lambda x: x["model"].update({"6.bias": tg.ones(1)}), "this one has no 'model.6.bias'"),
    ],
)
def test_another_models_file_changes_nothing(change, message, session, fails, tmp_path):
    state = session.state()
    state["model"]["0.weight"] += 1
    change(state)
    tg.save(state, tmp_path / "other")
    fails(BAD_STATE, message, session.load, tmp_path / "other")


@pytest.mark.parametrize("make", [lambda path: None, os.mkdir, os.mkfifo])
def test_what_is_no_file_changes_nothing(make, session, fails, tmp_path):
    make(tmp_path / "thing")
    fails(IO_ERROR, "cannot read .*thing", session.load, tmp_path / "thing")


def test_a_failed_open_gives_no_session(session, tmp_path):
    with pytest.raises(Failure, match="No such file"):
        session.open(tmp_path / "missing")
    assert not session.handle
    with pytest.raises(Failure, match="the session is NULL"):
        session.call("predict", IMAGES)


@pytest.mark.parametrize("label", [3, -1, 2**40])
def test_a_bad_label_changes_nothing(label, session, fails):
    loss, labels = np.float32([7]), np.array([0, 1, 2, 0, 1, label])
    message = "3 classes take labels 0 to 2"
    fails(BAD_VALUE, message, session.call, "train", IMAGES, labels, outputs=[loss])
    assert loss == 7


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("call", ["train", IMAGES[1:], LABELS], r"float32 \[6, 2, 5, 5\], .* 1200 bytes, not 1000"),
        ("call", ["train", IMAGES, LABELS.astype("i4")], r"'labels' is int64 \[6\]"),
        ("call", ["train", IMAGES], "2 inputs and 1 outputs, not 1 and 1"),
        ("call", ["Train"], "no function is called 'Train'; the model has 'train', 'predict'"),
        ("set_learning_rate", [np.nan], "finite and at least 0"),
        ("set_learning_rate", [-1], "finite and at least 0"),
        ("set_learning_rate", [1, 2], "groups are 0 to 1, not 2"),
        ("set_threads", [0], "1 to 1024 threads"),
    ],
)
def test_a_bad_argument_changes_nothing(method, arguments, message, session, fails):
    fails(BAD_ARGUMENT, message, getattr(session, method), *arguments)


def test_a_short_output_changes_nothing(session, fails):
    outputs = [np.zeros(3, np.uint8)]
    fails(
        BAD_ARGUMENT, "the output 'output'", session.call, "train", IMAGES, LABELS, outputs=outputs
    )


def test_a_save_that_runs_out_of_room_keeps_the_old_file(session, tmp_path):
    (path := tmp_path / "state").write_bytes(b"old")
    path.chmod(0o600)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = len(session.state_bytes())
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1, limits[1]))
    try:
        status = session.c.tg_save(session.handle, bytes(path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, list(tmp_path.iterdir()), path.read_bytes()) == (IO_ERROR, [path], b"old")

    with pytest.raises(Failure, match=r"cannot write .*No such file"):
        session.save(tmp_path / "no folder" / "state")
    (link := tmp_path / "link").symlink_to(path)
    session.save(link)
    assert (path.stat().st_size, path.stat().st_mode & 0o777) == (size, 0o600)
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(Failure, match="not a regular file"):
        session.save(pipe)
