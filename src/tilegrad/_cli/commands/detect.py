"""`tilegrad detect`."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from tilegrad._cli import networks, options, out_files
from tilegrad._cli.output import messages, note, say, say_json, say_table
from tilegrad._errors import InputError
from tilegrad._tensor.files import write_whole
from tilegrad._training.inference.detector import Detector
from tilegrad._training.metrics.drawing import annotated, jpeg
from tilegrad._training.placement import Placement
from tilegrad.darknet._detection import Detections, Frame
from tilegrad.data._images import pictures, videos

Record = dict[str, Any]


@dataclass(frozen=True)
class _FileDetector:
    """Yields a record for each box, and writes an annotated copy of a file to its `target`."""

    detector: Detector
    classes: Sequence[str]
    threshold: float

    def _records(self, found: Detections, size: tuple[int, int], **place: Any) -> Iterator[Record]:
        boxes = found.boxes * np.tile(size, 2)
        for box, label, score in zip(boxes.tolist(), *found[1:], strict=True):
            yield {**place, "label": self.classes[label], "score": score, "box": box}

    def in_pictures(self, files: Sequence[tuple[Path, Path | None]]) -> Iterator[Record]:
        results = self.detector.find([path for path, _ in files], self.threshold)
        for (path, target), found in zip(files, results, strict=True):
            yield from self._records(found, pictures.upright_size(path), image=str(path))
            if target:
                write_whole(target, jpeg(annotated(pictures.upright(path), found, self.classes)))

    def in_video(self, path: Path, target: Path | None) -> Iterator[Record]:
        with videos.opened(path) as video:
            writer = videos.VideoWriter(video.rate) if target else None
            frames, ahead = itertools.tee(video.frames)
            results = self.detector.find((each.picture for each in ahead), self.threshold)
            for number, ((picture, time), found) in enumerate(zip(frames, results, strict=True)):
                place = {"image": str(path), "frame": number, "time": time}
                yield from self._records(found, picture.size, **place)
                if writer:
                    writer.add(annotated(picture, found, self.classes))
        if target and writer:
            write_whole(target, writer.finish())


def _show(records: Sequence[Record], threshold: float) -> None:
    if not records:
        say(f"Nothing scores above {threshold:g}")
        return
    rows = (
        (
            f"{x['image']}:{x['frame']}" if "frame" in x else x["image"],
            x["label"],
            f"{x['score']:.1%}",
            *(str(round(value)) for value in x["box"]),
        )
        for x in records
    )
    say_table(["Image", "Label"], ["Score", "Centre x", "Centre y", "Width", "Height"], rows)


def detect(
    source: Annotated[
        Path, Argument(metavar="RUN|CFG", help="A detector's run, or its Darknet .cfg file.")
    ],
    inputs: Annotated[
        list[Path],
        Argument(
            metavar="[WEIGHTS] IMAGE...",
            help="A cfg's .weights file, unless you give --weights. Then picture files, folders of "
            "them, .txt or .list files with one path to a line, or videos.",
        ),
    ],
    weights: options.CfgWeights = None,
    names: options.Names = None,
    threshold: Annotated[
        float, Option(metavar="X", help="The score, from 0 to 1, that a box must pass.")
    ] = 0.5,
    letterbox: options.Letterbox = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write the inputs here, with their boxes.")
    ] = None,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    precision: Annotated[
        str, Option(metavar="P", help="float32, tf32, bfloat16 or float16.")
    ] = "float32",
    json: options.Json = False,
) -> None:
    """Find objects in pictures and videos."""
    if not 0 <= threshold <= 1:
        raise InputError(f"--threshold must be from 0 to 1, such as 0.25; not {threshold:g}")
    is_run = source.expanduser().is_dir()
    if not (is_run or weights or pictures.is_picture(inputs[0].name) or videos.is_video(inputs[0])):
        weights, *inputs = inputs
    if not inputs:
        raise InputError(
            "give a run, or a cfg and its .weights file, and then at least one picture"
        )
    if is_run:
        run = networks.load_detector(source.expanduser(), weights, names)
    else:
        run = networks.from_cfg(source, weights, names, detector=True)
    network = run.detector
    assert network is not None
    paths = pictures.expand_folders_and_lists([each.expanduser() for each in inputs])
    detector = Detector(network, Placement.choose(device, precision), Frame.of(network, letterbox))
    targets: Sequence[Path | None] = [None] * len(paths)
    if out:
        (out := out.expanduser()).mkdir(parents=True, exist_ok=True)
        targets = out_files.picture_paths(paths, out, overwrite=overwrite)

    finder, files = (
        _FileDetector(detector, run.classes, threshold),
        zip(paths, targets, strict=True),
    )
    records: list[Record] = []
    with messages.status("Detecting"):
        for are_videos, group in itertools.groupby(files, lambda pair: videos.is_video(pair[0])):
            if are_videos:
                records += (record for pair in group for record in finder.in_video(*pair))
            else:
                records += finder.in_pictures(list(group))
    if json:
        say_json(records)
    else:
        _show(records, threshold)
    if out:
        note(f"Wrote {targets[0]}" if len(paths) == 1 else f"Wrote {len(paths)} files to {out}")
