"""`tilegrad detect`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from tilegrad._cli import networks, options, out_files
from tilegrad._cli.drawing import annotated
from tilegrad._cli.output import messages, note, say, say_json, say_table
from tilegrad._errors import InputError
from tilegrad._tensor.files import write_whole
from tilegrad._training.inference.detector import Detector
from tilegrad._training.placement import Placement
from tilegrad.darknet._detection import Frame
from tilegrad.data._images import pictures


def _show(records: Sequence[dict[str, Any]], threshold: float) -> None:
    if not records:
        say(f"Nothing scores above {threshold:g}")
        return
    rows = (
        (x["image"], x["label"], f"{x['score']:.1%}", *(str(round(value)) for value in x["box"]))
        for x in records
    )
    say_table(["Image", "Label"], ["Score", "Centre x", "Centre y", "Width", "Height"], rows)


def detect(
    cfg: Annotated[Path, Argument(help="A Darknet detector's .cfg file.")],
    inputs: Annotated[
        list[Path],
        Argument(
            metavar="[WEIGHTS] IMAGE...",
            help="Its .weights file, unless you give --weights. Then picture files, folders of "
            "them, or .txt or .list files with one path to a line.",
        ),
    ],
    weights: options.CfgWeights = None,
    names: options.Names = None,
    threshold: Annotated[
        float, Option(metavar="X", help="The score, from 0 to 1, that a box must pass.")
    ] = 0.5,
    letterbox: options.Letterbox = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write the pictures here, with their boxes.")
    ] = None,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    precision: Annotated[str, Option(metavar="P", help="float32 or bfloat16.")] = "float32",
    json: options.Json = False,
) -> None:
    """Find objects in pictures with a Darknet detector."""
    out = out and out.expanduser()
    if not 0 <= threshold <= 1:
        raise InputError(f"--threshold must be from 0 to 1, such as 0.25; not {threshold:g}")
    if weights is None and not pictures.is_picture(inputs[0].name):
        weights, *inputs = inputs
    if not inputs:
        raise InputError("give the cfg, its .weights file, and then at least one picture")
    run = networks.from_cfg(cfg, weights, names, detector=True)
    network = networks.detector_in(run)
    assert network is not None
    paths = pictures.named_or_listed([each.expanduser() for each in inputs])
    detector = Detector(network, Placement.choose(device, precision), Frame.of(network, letterbox))
    if out:
        out.mkdir(parents=True, exist_ok=True)
        targets = out_files.picture_paths(paths, out, overwrite=overwrite)

    records = []
    with messages.status("Detecting"):
        for number, found in enumerate(detector.find(paths, threshold)):
            path = paths[number]
            boxes = found.boxes * np.tile(pictures.upright_size(path), 2)
            records += [
                {"image": str(path), "label": run.classes[label], "score": score, "box": box}
                for box, label, score in zip(boxes.tolist(), *found[1:], strict=True)
            ]
            if out:
                write_whole(targets[number], annotated(pictures.upright(path), found, run.classes))
    if json:
        say_json(records)
    else:
        _show(records, threshold)
    if out:
        note(f"Wrote {targets[0]}" if len(paths) == 1 else f"Wrote {len(paths)} pictures to {out}")
