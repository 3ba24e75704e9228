"""`tilegrad detect`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from tilegrad import no_grad
from tilegrad._cli import options, out_files
from tilegrad._cli.drawing import annotated
from tilegrad._cli.output import messages, note, say, say_json, say_table
from tilegrad._errors import InputError
from tilegrad._tensor.files import write_whole
from tilegrad._tensor.tensor import Tensor
from tilegrad._training.placement import Placement, explaining_failures
from tilegrad.darknet import _files
from tilegrad.darknet._detection import detections, letterbox
from tilegrad.darknet._network import Network
from tilegrad.darknet._recipe import check_takes_pictures
from tilegrad.data._images import pictures
from tilegrad.data._text import text_files


def _class_names(network: Network, file: Path | None) -> Sequence[str]:
    if not (heads := network.heads):
        raise InputError(
            f"{network.net.origin} has no [yolo] or [region] layer; give a detector's cfg"
        )
    classes = heads[0].classes
    for head in heads:
        if head.classes != classes:
            raise head.section.error(f"must be {classes}, as in {heads[0].title}", "classes")
    names = text_files.names(file) if file else [str(number) for number in range(classes)]
    if len(names) != classes:
        raise InputError(
            f"{file} has {len(names)} names, but {network.net.origin} has {classes} classes; "
            "give the names that it was trained with, one to a line"
        )
    return names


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
    weights: Annotated[Path, Argument(help="Its .weights file.")],
    images: Annotated[
        list[Path], Argument(metavar="IMAGE...", help="Picture files, or folders of them.")
    ],
    names: Annotated[
        Path | None, Option(metavar="FILE", help="Class names, one to a line. Default: numbers.")
    ] = None,
    threshold: Annotated[
        float, Option(metavar="X", help="The score, from 0 to 1, that a box must pass.")
    ] = 0.5,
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
    network, placement = _files.describe(cfg), Placement.choose(device, precision)
    labels, paths = _class_names(network, names), pictures.named(images)
    check_takes_pictures(network)
    _files.allocate(network, weights)
    network.to(placement.device.name).eval()
    channels, *frame = network.shape
    if out:
        out.mkdir(parents=True, exist_ok=True)
        targets = out_files.picture_paths(paths, out, overwrite=overwrite)

    @placement.compile
    def run(inputs: Tensor) -> list[Tensor]:
        with no_grad():
            return [output.float() for output in network(inputs)]

    records = []
    with messages.status("Detecting"):
        for number, path in enumerate(paths):
            picture = pictures.upright(path)
            pixels = np.atleast_3d(np.asarray(picture if channels == 3 else picture.convert("L")))
            with explaining_failures(1):
                raw = [output.numpy()[0] for output in run(letterbox(pixels, frame)[None])]
            if not all(np.isfinite(each).all() for each in raw):
                raise InputError(f"{weights} gives values that are not finite; use other weights")
            outputs = list(zip(network.heads, raw, strict=True))
            found = detections(outputs, pixels.shape[:2], frame, threshold)
            records += [
                {"image": str(path), "label": labels[x.label], "score": x.score, "box": x.box}
                for x in found
            ]
            if out:
                write_whole(targets[number], annotated(picture, found, labels))
    if json:
        say_json(records)
    else:
        _show(records, threshold)
    if out:
        note(f"Wrote {targets[0]}" if len(paths) == 1 else f"Wrote {len(paths)} pictures to {out}")
