"""YOLO's label files: a line for each object, of its class's number and its box in shares."""

from collections.abc import Sequence
from pathlib import Path

from tilegrad._errors import InputError
from tilegrad.data._boxes.annotations import (
    MOST_CLASSES,
    Annotations,
    Box,
    Classes,
    assemble,
    number,
)
from tilegrad.data._boxes.companions import label_file
from tilegrad.data._text import text_files

SUFFIX = ".txt"
_MOST_BYTES = 16 << 20
_LARGEST_SHARE = 1.5
"""A box may reach past the picture's edge. Larger numbers are pixels or percentages."""


def _box(line: str, place: str, names: Sequence[str] | None) -> Box:
    """The box on one line. Without `names`, its label is its class's number."""
    first, *words = line.split()
    is_outline = len(words) >= 6 and len(words) % 2 == 0
    if len(words) != 4 and not is_outline:
        raise InputError(
            f"{place}: cannot read {line[:60]!r}; write the class's number, centre x, centre y, "
            "width and height, with spaces between them"
        )
    label, count = number(first, place, "the class"), len(names) if names else MOST_CLASSES
    if label % 1 or not 0 <= label < count:
        raise InputError(
            f"{place}: class {first[:20]} is out of range; "
            f"with {count:,} classes, number them from 0 to {count - 1:,}"
        )
    values = [number(word, place, "a coordinate") for word in words]
    if max(map(abs, values)) > _LARGEST_SHARE:
        raise InputError(
            f"{place}: {line[:60]!r} seems to be in pixels; divide by the picture's width and "
            "height, to get shares from 0 to 1"
        )
    name = names[int(label)] if names else str(int(label))
    if is_outline:
        xs, ys = values[::2], values[1::2]
        return Box.from_corners(place, name, (min(xs), min(ys), max(xs), max(ys)))
    x, y, width, height = values
    return Box(place, name, x, y, width, height)


def _boxes(file: Path | None, names: Sequence[str] | None) -> list[Box]:
    if file is None:
        return []
    lines = text_files.lines(text_files.read(file, "a file of labels", _MOST_BYTES))
    return [_box(x, f"{file}, line {n}", names) for n, x in lines if not x.startswith("#")]


def read(
    paths: Sequence[Path],
    names: Sequence[str] | None,
    wanted: Classes,
    origin: str,
    difficult: Sequence[Path | None] | None = None,
) -> Annotations:
    """The pictures' boxes. `names` are the data's own, and `difficult` files hold ignored boxes."""
    if not any(files := [label_file(path, SUFFIX) for path in paths]):
        raise InputError(
            f"no picture in {origin} has labels; put {paths[0].stem}{SUFFIX} beside {paths[0]}, "
            "or in a folder `labels` beside the folder `images`"
        )
    if names is None and wanted is not None:
        names = list(map(str, range(wanted))) if isinstance(wanted, int) else wanted
    boxes = [_boxes(file, names) for file in files]
    for in_picture, file in zip(boxes, difficult or (), strict=False):
        in_picture.extend(box._replace(ignored=True) for box in _boxes(file, names))
    if names is None:
        last = max((int(box.label) for in_picture in boxes for box in in_picture), default=0)
        names = list(map(str, range(last + 1)))
    return assemble(paths, boxes, names, wanted, origin)
