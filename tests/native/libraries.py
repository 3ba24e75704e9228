"""Builds exported folders, and calls them through ctypes."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import pytest

import tilegrad as tg
from tilegrad._graph import dtypes
from tilegrad.native._project import library_name

OK, BAD_ARGUMENT, BAD_VALUE, BAD_STATE, IO_ERROR, NO_MEMORY, DEVICE_ERROR, DAMAGED = range(8)
STRICT = "-std=c99 -pedantic -Wall -Wextra -Wshadow -Wconversion -Wno-overlength-strings -Werror"
HERE = Path(__file__).parent


def needs(*programs):
    missing = [each for each in programs if not shutil.which(each)]
    return pytest.mark.skipif(bool(missing), reason=f"install {', '.join(missing)}")


def run(*command, cwd=None, status=0, **environment):
    """The command's output."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=900,
    )
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout + done.stderr


def own_sources(folder):
    return [*folder.glob("tilegrad_*.c"), *folder.glob("kernels.o")]


@functools.cache
def _runtime(*names):
    """The runtime is the same for all exports, so it is compiled once."""
    return tempfile.TemporaryDirectory()


def shared_library(folder):
    sources = sorted(folder.glob("runtime/*.c"))
    objects = Path(_runtime(*(each.name for each in sources)).name)
    if not any(objects.iterdir()):
        run("cc", *STRICT.split(), "-fPIC", "-c", *sources, cwd=objects)
    parts = *own_sources(folder), *objects.iterdir(), "-pthread", "-lm", "-ldl"
    run("cc", *STRICT.split(), "-fPIC", "-shared", *parts, "-o", folder / "library.so")
    return folder / "library.so"


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int),
        ("rank", c_size_t),
        ("shape", POINTER(c_size_t)),
        ("bytes", c_size_t),
    )

    def described(self):
        return self.name.decode(), list(tg.dtype)[self.dtype], tuple(self.shape[: self.rank])


class Signature(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("input_count", c_size_t),
        ("inputs", POINTER(Tensor)),
        ("output_count", c_size_t),
        ("outputs", POINTER(Tensor)),
    )


class Buffer(ctypes.Structure):
    _fields_ = ("data", c_void_p), ("bytes", c_size_t)


def buffers(arrays):
    return (Buffer * len(arrays))(*(Buffer(x.ctypes.data, x.nbytes) for x in arrays))


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Session:
    """An exported folder, built and opened."""

    def __init__(self, folder):
        self.folder, self.handle = folder, c_void_p()
        self.c = c = ctypes.CDLL(str(shared_library(folder)))
        self.model = byref(c_int.in_dll(c, library_name(folder)))
        c.tg_last_error.restype, c.tg_describe.restype = c_char_p, POINTER(Signature)
        c.tg_planned_bytes.restype = c_size_t
        self.open(folder / "state.safetensors")

    def __del__(self):
        if self.handle:
            self.c.tg_close(self.handle)

    def check(self, status):
        if status != OK:
            raise Failure(status, self.c.tg_last_error().decode(errors="replace"))

    def open(self, path):
        self.c.tg_close(self.handle)
        self.check(self.c.tg_open(byref(self.handle), self.model, bytes(path)))

    def describe(self, name):
        if not (found := self.c.tg_describe(self.model, name.encode())):
            self.check(BAD_ARGUMENT)
        own = found.contents
        sides = own.inputs[: own.input_count], own.outputs[: own.output_count]
        return [[each.described() for each in side] for side in sides]

    def call(self, name, *arrays, outputs=None):
        inputs = [np.asarray(each, order="C") for each in arrays]
        if outputs is None:
            wanted = self.describe(name)[1]
            outputs = [np.empty(shape, dtypes.to_numpy(dtype)) for _, dtype, shape in wanted]
        given = buffers(inputs), c_size_t(len(inputs)), buffers(outputs), c_size_t(len(outputs))
        self.check(self.c.tg_call(self.handle, name.encode(), *given))
        return outputs

    def set_learning_rate(self, rate, group=-1):
        self.check(self.c.tg_set_learning_rate(self.handle, group, c_double(rate)))

    def set_seed(self, seed):
        self.check(self.c.tg_set_seed(self.handle, c_uint64(seed)))

    def set_threads(self, count):
        self.check(self.c.tg_set_threads(self.handle, count))

    def save(self, path):
        self.check(self.c.tg_save(self.handle, bytes(path)))

    def load(self, path):
        self.check(self.c.tg_load(self.handle, bytes(path)))

    def planned_bytes(self, threads=1):
        return self.c.tg_planned_bytes(self.model, threads)

    def state(self):
        self.save(path := self.folder / "now.safetensors")
        return tg.load(path)

    def state_bytes(self):
        self.save(path := self.folder / "now.safetensors")
        return path.read_bytes()


def exported(folder, functions, **options):
    tg.native.export(folder, functions, **options)
    return Session(folder)


def assert_same_bits(got, expected):
    """Of tensors and arrays, in any nesting."""
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for each in zip(got, expected, strict=True):
            assert_same_bits(*each)
    elif isinstance(expected, tg.Tensor | np.ndarray):
        got, expected = (
            np.array(x.detach().cpu()) if isinstance(x, tg.Tensor) else x for x in (got, expected)
        )
        np.testing.assert_array_equal(got, expected, strict=True)
        assert got.tobytes() == expected.tobytes()
    else:
        assert got == expected


class Classifier:
    """A model and its optimizer, with a function to train and one to predict."""

    def __init__(self, model, optimizer):
        def train(images, labels):
            model.train()
            optimizer.zero_grad()
            loss = tg.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        def predict(images):
            model.eval()
            with tg.no_grad():
                return model(images)

        self.model, self.optimizer = model, optimizer
        self.train, self.predict = tg.compile(train), tg.compile(predict)

    def functions(self, images, labels):
        return {"train": (self.train, (images, labels)), "predict": (self.predict, images)}

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}


def small_classifier(device="cpu"):
    """It has permuted weights, running statistics, random draws and two parameter groups."""
    tg.manual_seed(0)
    nn = tg.nn
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.25)
    model = nn.Sequential(*layers, nn.Linear(36, 3)).to(device)
    groups = [{"params": model[:5].parameters()}, {"params": model[5].parameters(), "lr": 0.03}]
    return Classifier(model, tg.optim.AdamW(groups, lr=0.01, weight_decay=0.1))


def small_batch(seed=0):
    random = np.random.default_rng(seed)
    return random.standard_normal((6, 2, 5, 5), np.float32), random.integers(0, 3, 6)
