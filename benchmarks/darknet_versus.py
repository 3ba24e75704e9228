#!/usr/bin/env python3
"""Time tilegrad on the CPU beside the programs that Darknet's files are otherwise used with.

`train` runs `darknet classifier train` and `tilegrad train` on one cfg and the same random
pictures, and compares the images per second that each reports. Neither counts starting up.

`infer` runs a detector with random weights on one image, in tilegrad and in OpenCV 4, from an array
to arrays. The raw outputs must agree before anything is timed. OpenCV stops at the same layers, so
neither decodes boxes. The two take turns, and each figure is a median.

One JSON line is printed. `ratio` is the other program's time over tilegrad's: above 1 is ahead.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import tilegrad as tg

ROUNDS, CALLS_PER_ROUND, PICTURES = 9, 10, 256
THREADS = len(os.sched_getaffinity(0))


def write_data(folder: Path, classes: int, size: tuple[int, int]) -> None:
    random, labels = np.random.default_rng(0), [f"class{x:04}" for x in range(classes)]
    names = [f"{number}_{labels[number % classes]}.png" for number in range(PICTURES)]
    for name in names:
        Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)).save(folder / name)
    for file, lines in ("train", names), ("valid", names[:2]), ("labels", labels):
        (folder / f"{file}.list").write_text("".join(f"{line}\n" for line in lines))
    lists = "".join(f"{key}={key}.list\n" for key in ("train", "valid", "labels"))
    (folder / "set.data").write_text(f"classes={classes}\n{lists}backup=.\n")


def train(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    def run(updates: int, *command: str) -> str:
        text = options.cfg.read_text()
        for key, value in ("batch", options.batch), ("max_batches", updates):
            text = re.sub(rf"(?m)^ *{key} *=.*", f"{key}={value}", text)
        (folder / "net.cfg").write_text(text)
        return subprocess.check_output(command, cwd=folder, text=True)

    model: Any = tg.darknet.load(options.cfg)
    write_data(folder, model.layers[-1].shape[0], model.shape[1:])
    arguments = "train", "net.cfg", "--data", "set.data", "--device", "cpu", "--json"
    report = run(options.updates, sys.executable, "-m", "tilegrad", *arguments)
    ours = json.loads(report)["samples_per_second"]
    log = run(options.darknet_updates, "darknet", "classifier", "train", "set.data", "net.cfg")
    theirs = options.batch / min(map(float, re.findall(r"rate, ([\d.]+) seconds", log)))
    speeds = {"tilegrad_images_per_second": ours, "darknet_images_per_second": theirs}
    return {"batch": options.batch, **speeds, "ratio": ours / theirs}


def seconds(call: Callable[[], object]) -> float:
    time.sleep(0.2)  # The other contender's threads spin for a while before they sleep.
    call()
    began = time.perf_counter()
    for _ in range(CALLS_PER_ROUND):
        call()
    return (time.perf_counter() - began) / CALLS_PER_ROUND


def infer(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    import cv2

    tg.manual_seed(0)
    model: Any = tg.darknet.load(options.cfg).eval()
    tg.darknet.save(model, weights := folder / "random.weights")
    image = np.random.default_rng(0).random((1, *model.shape), np.float32)
    compiled = tg.compile(model)

    cv2.setNumThreads(THREADS)
    net = cv2.dnn.readNetFromDarknet(str(options.cfg), str(weights))
    names = [f"conv_{head.index - 1}" for head in model.heads]

    def ours() -> list[np.ndarray]:
        with tg.no_grad():
            return [head.numpy() for head in compiled(image)]

    def theirs() -> Any:
        net.setInput(image)
        return net.forward(names)

    for found, expected in zip(ours(), theirs(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())
    rounds = [(seconds(ours), seconds(theirs)) for _ in range(ROUNDS)]
    own, other = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
    return {"opencv": cv2.__version__, "tilegrad_ms": own, "opencv_ms": other, "ratio": other / own}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=["train", "infer"])
    parser.add_argument("cfg", type=Path, help="such as /usr/share/darknet/cfg/cifar.cfg")
    parser.add_argument("--batch", type=int, default=128, help="images to an update")
    parser.add_argument("--updates", type=int, default=6, help="tilegrad's; their mean counts")
    parser.add_argument("--darknet-updates", type=int, default=1, help="the fastest counts")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures = (train if options.task == "train" else infer)(options, Path(folder))
    print(json.dumps({"cfg": options.cfg.name, "threads": THREADS, **figures}))


if __name__ == "__main__":
    main()
