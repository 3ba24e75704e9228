"""Pictures and their true boxes, and the checks that every format's boxes go through."""

import math
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilegrad._errors import InputError, listed
from tilegrad._graph.dtypes import Array
from tilegrad.data._images import pictures

MOST_CLASSES = 100_000
_MOST_PLACES_NAMED = 5

Classes = Sequence[str] | int | None
"""What a model says of its classes: their names in order, only how many there are, or nothing."""


class Truth(NamedTuple):
    """One picture's objects. A box is centre x, centre y, width and height, as shares of the
    upright picture. An `ignored` object need not be found. A `crowd` is an ignored group of them.
    """

    boxes: Array
    labels: Array
    ignored: Array
    crowd: Array


@dataclass(frozen=True)
class Annotations:
    """A `Truth` for each picture. Its labels are positions in `classes`."""

    paths: Sequence[Path]
    truths: Sequence[Truth]
    classes: tuple[str, ...]
    origin: str

    @property
    def box_count(self) -> int:
        return sum(int((~truth.ignored).sum()) for truth in self.truths)

    @property
    def background_count(self) -> int:
        """The number of pictures without any object."""
        return sum(len(truth.labels) == 0 for truth in self.truths)

    @property
    def summary(self) -> str:
        """The counts and the origin, for a message."""
        return (
            f"{self.box_count:,} boxes in {len(self.paths):,} pictures from {self.origin}, "
            f"of which {self.background_count:,} are background"
        )


class Box(NamedTuple):
    """A box as it was read, in shares of the picture. `place` names its file and line."""

    place: str
    label: str
    x: float
    y: float
    width: float
    height: float
    ignored: bool = False
    crowd: bool = False

    @staticmethod
    def from_corners(
        place: str, label: str, corners: Sequence[float], size: Sequence[float] = (1, 1)
    ) -> "Box":
        """`corners` are left, top, right and bottom, in a picture of this width and height."""
        (left, top, right, bottom), (width, height) = corners, size
        centre = (left + right) / 2 / width, (top + bottom) / 2 / height
        return Box(place, label, *centre, (right - left) / width, (bottom - top) / height)

    @staticmethod
    def from_pixels(
        place: str, label: str, corners: Sequence[float], size: Sequence[float]
    ) -> "Box":
        box = Box.from_corners(place, label, corners, size)
        if box.has_area and 0 < max(corners) <= 1 and any(each % 1 for each in corners):
            raise InputError(
                f"{place}: the box is given in shares of the picture, and this format takes "
                "pixels; multiply by the picture's width and height"
            )
        return box

    @property
    def has_area(self) -> bool:
        return self.width > 0 and self.height > 0

    @property
    def is_outside(self) -> bool:
        return abs(self.x - 0.5) >= (1 + self.width) / 2 or (
            abs(self.y - 0.5) >= (1 + self.height) / 2
        )


def number(written: object, place: str, what: str) -> float:
    try:
        value = float(written) if isinstance(written, str | int | float) else math.nan
    except (ValueError, OverflowError):
        value = math.nan
    if not math.isfinite(value):
        problem = "is missing" if written is None else f"is {str(written)[:40]!r}"
        raise InputError(f"{place}: {what} {problem}; write a number, like 12 or 0.5")
    return value


def class_name(written: str) -> str:
    return unicodedata.normalize("NFC", written.strip())


def labelled_size(picture: Path, width: object, height: object, place: str) -> Sequence[float]:
    """The width and height that a picture's boxes refer to: those stated, or else its own.

    A picture may have been scaled since it was labelled, but not turned.
    """
    actual = pictures.upright_size(picture)
    stated = number(width or 0, place, "the width"), number(height or 0, place, "the height")
    if min(stated) <= 0:
        return actual
    if stated != actual and stated == actual[::-1]:
        raise InputError(
            f"{place}: the boxes are for {stated[0]:g}x{stated[1]:g} pixels, but {picture} is "
            f"{actual[0]}x{actual[1]} when upright; remove its EXIF tag, or correct the size"
        )
    return stated


def _warn_of(boxes: Sequence[Box], problem: str) -> None:
    if not boxes:
        return
    places = "; ".join(box.place for box in boxes[:_MOST_PLACES_NAMED])
    more = f"; and {len(boxes) - _MOST_PLACES_NAMED:,} more" if boxes[_MOST_PLACES_NAMED:] else ""
    count = "1 box" if len(boxes) == 1 else f"{len(boxes):,} boxes"
    warnings.warn(f"leaving out {count} {problem}: {places}{more}", stacklevel=2)


def _model_classes(own: Sequence[str], wanted: Classes, origin: str) -> Sequence[str]:
    if isinstance(wanted, int) and wanted != len(own):
        raise InputError(
            f"{origin} has {len(own)} classes ({listed(own)}), but the network has {wanted}; "
            "give its own data, or list the names of all its classes"
        )
    return own if wanted is None or isinstance(wanted, int) else wanted


def assemble(
    paths: Sequence[Path],
    boxes: Sequence[Sequence[Box]],
    own: Sequence[str],
    wanted: Classes,
    origin: str,
) -> Annotations:
    """Check the `boxes` of each picture. `own` are the data's classes, in its order."""
    classes = _model_classes(own, wanted, origin)
    positions = {name: position for position, name in enumerate(classes)}
    for names in own, classes:
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"{origin}: two classes are called {repeated[0]!r}; rename one")
    truths, flat, outside = [], [], []
    for in_picture in boxes:
        kept = []
        for box in in_picture:
            if box.label not in positions:
                raise InputError(
                    f"{box.place}: the class {box.label!r} is not among {listed(classes)}; "
                    "correct it, or the list of names"
                )
            if not box.has_area:
                flat.append(box)
            elif box.is_outside:
                outside.append(box)
            else:
                kept.append(box)
        truths.append(
            Truth(
                np.array([(x.x, x.y, x.width, x.height) for x in kept], float).reshape(-1, 4),
                np.array([positions[x.label] for x in kept], np.int64),
                np.array([x.ignored or x.crowd for x in kept], bool),
                np.array([x.crowd for x in kept], bool),
            )
        )
    _warn_of(flat, "with no area")
    _warn_of(outside, "outside the picture")
    found = Annotations(paths, truths, tuple(classes), origin)
    if not found.box_count:
        raise InputError(f"{origin} has no box in any picture; give labelled pictures")
    return found
