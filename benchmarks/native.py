#!/usr/bin/env python3
"""Measure an exported library beside Python, on the CPU. Linux only, with make and a C compiler.

`lenet` trains all of lenet at batch 128. `resnet18` fine-tunes the last block and the head of a
pretrained resnet18 at batch 8, under a memory limit. Both also export `predict`, for one image.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad._training.jobs import pretrained

ROUNDS = 5


def lenet(options):
    return tg.models.build("lenet", (1, 28, 28), 10), (128, 1, 28, 28), {}


def resnet18(options):
    model = tg.models.build("resnet18", (3, 224, 224), 10)
    pretrained.load(model, pretrained.fetch(options.weights), "0123456789", partial=False)
    model.requires_grad_(False).eval()
    for part in model.get_submodule(options.block), model.fc:
        part.requires_grad_(True).train()
    return model, (8, 3, 224, 224), {"memory_limit": options.limit * 1e6, "winograd": False}


MODELS = {"lenet": lenet, "resnet18": resnet18}


def output_of(*command, folder):
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout


def in_python(step, batch, steps):
    times, used = [], time.process_time()
    for _ in range(steps):
        start = time.perf_counter()
        step(*batch).item()
        times.append(1e3 * (time.perf_counter() - start))
    used = 1e3 * (time.process_time() - used) / steps
    return {"python_step_ms": statistics.median(times), "python_step_cpu_ms": used}


def measure(options, folder):
    tg.manual_seed(0)
    tg.set_num_threads(options.threads)
    model, shape, settings = MODELS[options.model](options)
    optimizer = tg.optim.AdamW([x for x in model.parameters() if x.requires_grad], 3e-4)

    @tg.compile(**settings)
    def train(images, labels):
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    @tg.compile(**settings)
    @tg.no_grad()
    def predict(images):
        model.eval()
        return model(images)

    images, labels = tg.randn(shape), tg.arange(shape[0]) % 10
    tg.native.export(folder, {"train": (train, (images, labels)), "predict": (predict, images[:1])})
    np.asarray(images).tofile(folder / "images")
    np.asarray(labels).tofile(folder / "labels")
    output_of("make", folder=folder)
    output_of("strip", library := "build/libtilegrad_model.so", folder=folder)
    program = Path(__file__).with_suffix(".c").absolute()
    link = library, "-Wl,-rpath,$ORIGIN/build"
    output_of("cc", "-O2", "-I.", program, *link, "-o", "measure", folder=folder)

    in_python(train, (images, labels), 3)
    rounds = []
    for _ in range(ROUNDS):  # They take turns, so that other load on the machine hits both.
        start = str(time.clock_gettime_ns(time.CLOCK_MONOTONIC))
        command = "./measure", start, str(options.threads), str(options.steps)
        rounds.append(json.loads(output_of(*command, folder=folder)))
        rounds[-1] |= in_python(train, (images, labels), options.steps)
    figures = {key: round(statistics.median(x[key] for x in rounds), 3) for key in rounds[0]}
    return {"library_kb": (folder / library).stat().st_size / 1e3, **figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="lenet", choices=MODELS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--weights", default="hf:timm/resnet18.a1_in1k")
    parser.add_argument("--block", default="layer4.1", help="what of resnet18 learns")
    parser.add_argument("--limit", type=float, default=140, help="for resnet18, in MB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as parent:
        print(json.dumps({"model": options.model, **measure(options, Path(parent, "model"))}))


if __name__ == "__main__":
    main()
