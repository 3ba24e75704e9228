#!/usr/bin/env python3
"""Train detectors on the BCCD blood cells with `tilegrad train`, and give their mAP and speed.

The folder holds `bccd.data` with its lists, pictures and labels, and the cfgs. A backbone
`NAME.conv.N` beside `NAME.cfg` is fine-tuned. `yolo` is the built-in detector.

As in Darknet, the last weights are scored. `seconds_per_update` is the mean over all of training,
with augmentation and without compiling or scoring, and `wall_seconds` is the whole command. Times
count only with `--jobs 1`. One JSON line is printed for each run, and one for each model's mean.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


def train(options: argparse.Namespace, model: str, seed: int, runs: Path) -> dict[str, Any]:
    folder, run = options.folder, runs / f"{model}-{options.device.replace(':', '')}-{seed}"
    command = [sys.executable, "-m", "tilegrad", "train", "--data", folder / "bccd.data"]
    command += [model if model == "yolo" else folder / f"{model}.cfg", "--out", run]
    command += ["--seed", seed, "--device", options.device, "--keep-last", "--json"]
    for backbone in folder.glob(f"{model}.conv.*"):
        command += ["--weights", backbone, "--partial-weights"]
    for name in "precision", "epochs":
        command += [f"--{name}", value] if (value := getattr(options, name)) else []
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    result = {"model": model, "seed": seed, "wall_seconds": time.perf_counter() - start}
    if done.returncode:
        return {**result, "error": done.stderr[-2000:]}
    record = json.loads((run / "run.json").read_text())["training"]
    epochs = list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))
    speeds = [float(each["samples_per_second"]) for each in epochs]
    return {
        **result,
        **{key: record[key] for key in ("device", "precision", "updates", "map50", "map")},
        "seconds_per_update": record["batch_size"] / record["samples_per_second"],
        "median_seconds_per_update": record["batch_size"] / statistics.median(speeds),
        "map50_by_epoch": {x["epoch"]: float(x["valid_map50"]) for x in epochs if x["valid_map50"]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=["yolov4-tiny", "yolo-fastest"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision")
    parser.add_argument("--epochs", type=int, help="fit the schedule to fewer, for timing")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    parser.add_argument("--keep", type=Path, help="a new folder in which the runs stay")
    options = parser.parse_args()

    results = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        jobs = [(model, seed) for model in options.models for seed in options.seeds]
        for result in pool.map(lambda x: train(options, *x, options.keep or Path(scratch)), jobs):
            print(json.dumps(result), flush=True)
            results.append(result)
    if any("error" in each for each in results):
        sys.exit(1)
    for model in options.models:
        own = [each for each in results if each["model"] == model]
        names = "map50", "map", "seconds_per_update"
        means = {name: statistics.fmean(each[name] for each in own) for name in names}
        print(json.dumps({"model": model, "runs": len(own), **means}))


if __name__ == "__main__":
    main()
