"""A set of labelled images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tilegrad._errors import InputError, format_shape, in_mib
from tilegrad._graph.dtypes import Array
from tilegrad.data._images.stream import Stream
from tilegrad.data._samples import Samples, positions

ImageShape = tuple[int, int, int]
"""Channels, height and width."""

MOST_BYTES = 2_000_000_000
"""A set is one tensor on the device, and a tensor has fewer than 2^31 elements."""


@dataclass(frozen=True, eq=False, repr=False)
class Images(Samples):
    """`pixels` is uint8, [count, height, width, channels]. `labels` index `classes`."""

    pixels: Array | Stream
    labels: Array
    classes: Sequence[str]
    origin: str = "memory"
    _column_uses: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        pixels = self.pixels if isinstance(self.pixels, Stream) else np.asarray(self.pixels)
        labels = np.asarray(self.labels)
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or not pixels.size:
            raise InputError(
                "pixels must be uint8 of shape [count, height, width, channels] and not empty; "
                f"these are {pixels.dtype} of shape {list(pixels.shape)}"
            )
        if labels.dtype.kind not in "iu" or labels.shape != pixels.shape[:1]:
            raise InputError(
                f"labels must be {len(pixels)} integers, one for each image; "
                f"these are {labels.dtype} of shape {list(labels.shape)}"
            )
        if (wrong := labels[(labels < 0) | (labels >= len(self.classes))]).size:
            raise InputError(
                f"label {wrong[0]} in {self.origin} is out of range: with {len(self.classes)} "
                f"classes, labels must run from 0 to {len(self.classes) - 1}"
            )
        if not isinstance(pixels, Stream):
            check_size(pixels.shape, self.origin)
        object.__setattr__(self, "pixels", pixels)
        object.__setattr__(self, "labels", labels.astype(np.int32))
        object.__setattr__(self, "classes", tuple(map(str, self.classes)))

    def __repr__(self) -> str:
        return f"Images({len(self)} of {format_shape(self.shape)}, {len(self.classes)} classes)"

    @property
    def _noun(self) -> str:
        return "images"

    @property
    def shape(self) -> ImageShape:
        """One image as a model sees it: channels, height and width."""
        _, height, width, channels = self.pixels.shape
        return channels, height, width

    def _subset(self, rows: Array) -> "Images":
        return replace(self, pixels=self.pixels[rows], labels=self.labels[rows])


def check_size(sizes: Sequence[int], origin: str, things: str = "or smaller images") -> None:
    if (count := math.prod(sizes)) > MOST_BYTES:
        raise InputError(
            f"{origin} would take {in_mib(count)} ({format_shape(sizes)} bytes), and at most "
            f"{in_mib(MOST_BYTES)} fit in one set; use fewer {things}"
        )


def with_classes(
    pixels: Array,
    labels: Array,
    classes: Sequence[str] | None,
    names: Sequence[str] | None,
    origin: str,
) -> Images:
    """Images whose labels are matched to the `classes` of a model, if any.

    A label is called by its own text or number, or by its place in `names`. If only the model has
    names, a number is a place among those.
    """
    if names and (wrong := labels[labels >= len(names)]).size:
        raise InputError(
            f"label {wrong[0]} in {origin} is out of range: there are {len(names)} class names"
        )
    values, places = np.unique(labels, return_inverse=True)
    written = [str(value) for value in values]
    classes = classes or names or written
    if labels.dtype.kind == "U" or all(name.lstrip("-").isdecimal() for name in classes):
        labels = positions(written, classes, origin)[places]
    elif names:
        labels = positions([names[value] for value in values], classes, origin)[places]
    return Images(pixels, labels, classes, origin)
