"""The changes to training pictures that a cfg asks for."""

import warnings
from dataclasses import dataclass

import numpy as np

from tilegrad.darknet import _keys
from tilegrad.darknet._cfg import Section
from tilegrad.darknet._detection import Frame
from tilegrad.darknet._network import Network
from tilegrad.data._boxes.augmentation import Jitter
from tilegrad.data._boxes.samples import BoxedPictures
from tilegrad.data._images.crops import Crops
from tilegrad.data._images.warping import ColourJitter, random_scales

USUAL_MOST_BOXES, MOST_BOXES = 200, 2000
_LARGEST_FACTOR = 100
_CROP_KEYS = "min_crop", "max_crop", "min_ratio", "max_ratio"
_UPDATES_AT_A_SIZE, _LAST_UPDATES, _USUAL_RANGE = 10, 100, 1.4


def _factor(section: Section, key: str) -> float:
    return section.number(key, 1, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR)


def _colour(net: Section) -> ColourJitter:
    hue = net.number("hue", 0, -1, 1)
    return ColourJitter(hue, _factor(net, "saturation"), _factor(net, "exposure"))


def _warn_of(net: Section, *keys: str) -> None:
    if skipped := net.changed(dict.fromkeys(("blur", "gaussian_noise", "mixup", *keys), 0)):
        warnings.warn(
            f"{net.place(skipped[0])}: tilegrad trains without {' and '.join(skipped)}",
            stacklevel=2,
        )


def asks_for_crops(network: Network) -> bool:
    return bool(network.net.changed(_keys.AUGMENTATION))


def crops_of(network: Network) -> Crops:
    """A classifier's augmentation. Unlike in Darknet, there is no zoom unless a key asks for it."""
    net, width, zoom = network.net, network.shape[2], (1.0, 1.0)
    _warn_of(net, "cutmix", "mosaic")
    if net.entries.keys() & _CROP_KEYS:
        least, most = (
            net.number(f"{end}_crop", net.number(f"{end}_ratio", usual, 0.01) * width, 1) / width
            for end, usual in (("min", 1), ("max", 2))
        )
        zoom = least, most
    angle = net.number("angle", 0, -360, 360)
    return Crops(zoom=zoom, aspect=_factor(net, "aspect"), angle=angle, colour=_colour(net))


def _most_boxes(last: Section) -> int:
    return last.integer("max", USUAL_MOST_BOXES, most=MOST_BOXES)


def warn_of_crowded_pictures(network: Network, samples: BoxedPictures) -> None:
    """Warn if a picture has more boxes than `max`: the rest are learned as background."""
    last, fullest = network.heads[-1].section, int(samples.labels.argmax())
    if (count := samples.labels[fullest]) > (most := _most_boxes(last)):
        advice = f"set max={count}" if count <= MOST_BOXES else "cut the pictures into smaller ones"
        warnings.warn(
            f"{last.place('max')}: {samples.annotations.paths[fullest]} has {count:,} boxes, and "
            f"only {most:,} of an image's are trained on; {advice}",
            stacklevel=2,
        )


def jitter_of(network: Network, *, augment: bool) -> Jitter:
    """A detector's augmentation. Without `augment`, pictures are only fitted to the network."""
    net, last, letter_box = network.net, network.heads[-1].section, Frame.of(network).letterbox
    most_boxes = _most_boxes(last)
    if not augment:
        return Jitter(letter_box=letter_box, most_boxes=most_boxes)
    _warn_of(net, "cutmix")
    return Jitter(
        jitter=last.number("jitter", 0.2, most=1),
        resize=_factor(last, "resize"),
        colour=_colour(net),
        mosaic=net.flag("mosaic"),
        mosaic_bound=net.flag("mosaic_bound"),
        letter_box=letter_box,
        most_boxes=most_boxes,
    )


@dataclass(frozen=True)
class InputSizes:
    """The height and width of a detector's input in training.

    With a `limit`, they are drawn anew every few updates, in multiples of `step`.
    """

    usual: tuple[int, int]
    limit: float = 0
    step: int = 32

    @staticmethod
    def of(network: Network, *, augment: bool) -> "InputSizes":
        limit = network.heads[-1].section.number("random", 0, most=4) if augment else 0
        step = network.net.integer("resize_step", 32, most=1024)
        return InputSizes(network.shape[1:], _USUAL_RANGE if limit == 1 else limit, step)

    def at(self, update: int, updates: int, seed: int) -> tuple[int, int]:
        """The size at an update, counted from 0. The first and last updates take the largest."""
        if not self.limit:
            return self.usual
        start, scale = update - update % _UPDATES_AT_A_SIZE, self.limit
        if 0 < start <= updates - _LAST_UPDATES:
            uniform = np.random.default_rng([seed, 0, start]).random(1)
            scale = random_scales(self.limit, uniform).item()
        height, width = (int(scale * side / self.step + 1.5) * self.step for side in self.usual)
        has_grown = height > self.usual[0] or width > self.usual[1]
        return self.usual if scale < 1 and has_grown else (height, width)
