"""Darknet files that tests write for themselves, and those of other people."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest

import tilegrad as tg
from tilegrad.darknet._files import describe

CLASSIFIER = """\
[net]
batch=8
subdivisions=2
width=6
height=6
channels=3
learning_rate=0.1
policy=poly
max_batches=40

[convolutional]
batch_normalize=1
filters=4
size=3
pad=1
activation=leaky

[maxpool]
size=2
stride=2

[connected]
output=3
activation=linear

[softmax]
"""

DETECTOR = """\
[net]
width=4
height=4
channels=3
[convolutional]
filters=7
stride=2
activation=linear
[yolo]
mask=1
anchors=9,9, 2,1
num=2
classes=2
"""


def material(name):
    path = Path(os.environ.get("TILEGRAD_TEST_DATA", ""), "darknet", name).absolute()
    if not path.exists():
        pytest.skip("needs TILEGRAD_TEST_DATA")
    return path


def write_cfg(folder, text, name="net.cfg"):
    (path := Path(folder, name)).write_text(text)
    return path


def layers_cfg(folder, layers, shape=(4, 6, 6)):
    """`layers` is a cfg's body, with spaces for line ends. It begins on line 5."""
    text = "[net] channels={} height={} width={} ".format(*shape) + layers
    return write_cfg(folder, "\n".join(text.split()))


def weights_bytes(values, version=(0, 2, 0), counter="q"):
    return struct.pack(f"<3i{counter}", *version, 1234) + np.asarray(values, "<f4").tobytes()


def random_values(cfg):
    count = sum(layer.weight_count for layer in describe(cfg).layers)
    return np.random.default_rng(0).uniform(0.1, 1, count).astype(np.float32)


def infer(model, inputs, device="cpu"):
    with tg.no_grad():
        return tg.compile(model.to(device).eval())(tg.tensor(inputs, device=device))
