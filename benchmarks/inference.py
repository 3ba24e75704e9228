#!/usr/bin/env python3
"""Time a network's inference on the CPU beside ONNX Runtime, from the same weights."""

import argparse
import io
import json

import numpy as np
import onnxruntime
import torch
from versus import race
from workloads import WORKLOADS, build

import tilegrad as tg


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="resnet18")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    inputs, _ = WORKLOADS[options.workload].batch(options.batch)

    original, exported = build(options.workload, torch).eval(), io.BytesIO()
    torch.onnx.export(original, torch.from_numpy(inputs), exported, input_names=["x"], dynamo=False)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    session = onnxruntime.InferenceSession(exported.getvalue(), settings)

    tg.set_num_threads(options.threads)
    model = build(options.workload, tg).eval()
    model.load_state_dict({key: value.numpy() for key, value in original.state_dict().items()})
    predict = tg.compile(tg.no_grad()(model))

    steps = {
        "tilegrad": lambda: predict(inputs).numpy(),
        "onnxruntime": lambda: session.run(None, {"x": inputs})[0],
    }
    ours, theirs = (step() for step in steps.values())
    error = float(np.abs(ours - theirs).max() / np.abs(theirs).max())
    if not error < 1e-4:
        raise SystemExit(f"the outputs differ by {error:.3g}")
    times = race(steps, lambda: None)
    ratio = round(times["onnxruntime"] / times["tilegrad"], 2)
    print(json.dumps({"workload": options.workload, "ratio": ratio, "ms": times, "error": error}))


if __name__ == "__main__":
    main()
