"""A set of labelled images in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilegrad._runtime.storage import Array
from tilegrad.data._errors import InputError, listed

ImageShape = tuple[int, int, int]
"""Channels, height and width."""

MOST_BYTES = 2_000_000_000
"""A set is one tensor on the device, and a tensor has fewer than 2^31 elements."""

HELD_OUT_PERCENT = 10


@dataclass(frozen=True, eq=False, repr=False)
class Images:
    """`pixels` is uint8, [count, height, width, channels]. `labels` index `classes`."""

    pixels: Array
    labels: Array
    classes: Sequence[str]
    origin: str = "memory"

    def __post_init__(self) -> None:
        pixels, labels = np.asarray(self.pixels), np.asarray(self.labels)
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
        check_size(pixels.shape, self.origin)
        object.__setattr__(self, "pixels", pixels)
        object.__setattr__(self, "labels", labels.astype(np.int32))
        object.__setattr__(self, "classes", tuple(map(str, self.classes)))

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Images({len(self)} of {spelled(self.shape)}, {len(self.classes)} classes)"

    @property
    def shape(self) -> ImageShape:
        """One image as a model sees it: channels, height and width."""
        _, height, width, channels = self.pixels.shape
        return channels, height, width


def spelled(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def check_size(sizes: Sequence[int], origin: str) -> None:
    if (count := math.prod(sizes)) > MOST_BYTES:
        raise InputError(
            f"{origin} would take {count / 1e9:,.1f} GB ({spelled(sizes)} bytes), and at most "
            f"{MOST_BYTES / 1e9:.0f} GB fit in one set; use fewer or smaller images"
        )


def positions(names: Sequence[str], classes: Sequence[str], origin: Path) -> Array:
    """Where each name stands among the classes that a model is trained on."""
    known = {name: position for position, name in enumerate(classes)}
    if unknown := [name for name in names if name not in known]:
        raise InputError(
            f"{origin} has classes that the training data lacks: {listed(unknown)}. "
            f"Remove them, or name them as in training: {listed(classes)}"
        )
    return np.array([known[name] for name in names])


def hold_out(images: Images, seed: int) -> tuple[Images, Images]:
    """Set aside the same share of every class. A class of one image is only trained on."""
    random, held = np.random.default_rng(seed), np.zeros(len(images), bool)
    for label in range(len(images.classes)):
        members = np.flatnonzero(images.labels == label)
        if len(members) > 1:
            count = max(1, round(len(members) * HELD_OUT_PERCENT / 100))
            held[random.choice(members, count, replace=False)] = True
    if not held.any():
        raise InputError(
            f"{images.origin} has one image to a class, so none can be held out; "
            "add images, or give validation data"
        )

    def part(chosen: Array, origin: str) -> Images:
        return Images(images.pixels[chosen], images.labels[chosen], images.classes, origin)

    share = f"{images.origin}: {HELD_OUT_PERCENT}% of each class, held out with seed {seed}"
    return part(~held, images.origin), part(held, share)
