"""Draws labelled boxes on pictures."""

import colorsys
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tilegrad._graph.dtypes import Array
from tilegrad.darknet._detection import Detections

_GOLDEN_RATIO = 0.618034
_SHEET_COLUMNS, _SHEET_SIDE, _GAP = 4, 416, 8

Rectangle = tuple[int, int, int, int]
"""Left, top, right and bottom. The last two are the first pixels outside it."""


def _colour(label: int) -> tuple[int, ...]:
    """A class's colour: light enough for black text, and far in hue from its neighbours'."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.65, 1))


class CaptionLayout:
    """Gives each caption a place in the picture that no earlier one covers."""

    def __init__(self, size: tuple[int, int], height: int) -> None:
        self._size, self._height, self._taken = size, height, np.zeros((0, 4), int)
        columns, rows = np.meshgrid(*(np.arange(0, side, height // 2) for side in size))
        self._grid = np.stack([columns.ravel(), rows.ravel()], 1)
        self._too_wide = np.inf

    def _free(self, corners: Array, width: int) -> Array:
        """The captions with these top left corners, moved into the picture, that cover no other."""
        extent = np.array([width, self._height])
        low = np.minimum(corners, self._size - extent).clip(min=0)[:, None]
        covers = (low < self._taken[:, 2:]) & (low + extent > self._taken[:, :2])
        free = low[~covers.all(2).any(1), 0]
        return np.concatenate([free, free + extent], 1)

    def place(self, box: Rectangle, width: int) -> Rectangle | None:
        """A free rectangle at a corner of the box, or else nearest it. None if there is none."""
        left, top, right, bottom = box
        rows = top - self._height, top, bottom - self._height, bottom
        corners = [(x, y) for x in (left, max(left, right - width)) for y in rows]
        if not len(free := self._free(np.array(corners), width)):
            if width >= self._too_wide or not len(free := self._free(self._grid, width)):
                self._too_wide = min(self._too_wide, width)
                return None
            free = free[[np.square(free[:, :2] - (left, top)).sum(1).argmin()]]
        self._taken = np.vstack([self._taken, free[0]])
        left, top, right, bottom = free[0].tolist()
        return left, top, right, bottom


def jpeg(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def annotated(
    picture: Image.Image, found: Detections, names: Sequence[str], *, with_scores: bool = True
) -> Image.Image:
    """A copy with the boxes. The best boxes' captions are placed first, and all lie over the boxes.

    A line leads from a caption that had to move to the top left corner of its box.
    """
    picture = picture.convert("RGB")
    draw, line = ImageDraw.Draw(picture), max(2, round(max(picture.size) / 300))
    font, layout = ImageFont.load_default(6 * line), CaptionLayout(picture.size, 8 * line)
    centres, halves, size = found.boxes[:, :2], found.boxes[:, 2:] / 2, np.tile(picture.size, 2)
    boxes = (np.concatenate([centres - halves, centres + halves], 1) * size).clip(0, size - 1)
    outlines = list(zip(boxes.round().astype(int).tolist(), *found[1:], strict=True))
    for box, label, _ in reversed(outlines):
        draw.rectangle(box, outline=_colour(label), width=line)
    captions = []
    for box, label, score in outlines:
        text = f"{names[label]} {score:.0%}" if with_scores else names[label]
        if place := layout.place(box, round(draw.textlength(text, font)) + 2 * line):
            captions.append((text, place, _colour(label)))
            left, top, right, bottom = place
            if not (left == box[0] or right == box[2]) or top > box[3] or bottom < box[1]:
                nearest = min(max(box[0], left), right), min(max(box[1], top), bottom)
                draw.line([nearest, (box[0], box[1])], _colour(label), line // 2)
    for text, (left, top, right, bottom), colour in captions:
        draw.rectangle((left, top, right - 1, bottom - 1), fill=colour)
        draw.text((left + line, (top + bottom) / 2), text, "black", font, anchor="lm")
    return picture


def contact_sheet(images: Array, truths: Array, names: Sequence[str]) -> bytes:
    """A JPEG file of a detector's inputs, side by side, with the boxes that it is to find."""
    count, _, height, width = images.shape
    scale = _SHEET_SIDE / max(height, width)
    across, down = max(1, round(width * scale)), max(1, round(height * scale))
    size = _SHEET_COLUMNS * (across + _GAP), -(-count // _SHEET_COLUMNS) * (down + _GAP)
    sheet = Image.new("RGB", size, "white")
    for number, (image, rows) in enumerate(zip(images, truths, strict=True)):
        pixels = np.broadcast_to(np.rint(image * 255), (3, height, width)).transpose(1, 2, 0)
        picture = Image.fromarray(pixels.astype(np.uint8)).resize((across, down))
        rows = rows[rows[:, 2] > 0]
        boxes = Detections(rows[:, :4], rows[:, 4].astype(int), np.ones(len(rows)))
        row, column = divmod(number, _SHEET_COLUMNS)
        corner = column * (across + _GAP) + _GAP // 2, row * (down + _GAP) + _GAP // 2
        sheet.paste(annotated(picture, boxes, names, with_scores=False), corner)
    return jpeg(sheet)
