"""Draws labelled boxes on pictures."""

import colorsys
import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from tilegrad.darknet._detection import Detection

_GOLDEN_RATIO = 0.618034


def _colour(label: int) -> tuple[int, ...]:
    """Light enough for black text. Neighbouring classes get distant hues."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.65, 1))


def annotated(picture: Image.Image, found: Sequence[Detection], names: Sequence[str]) -> bytes:
    """A JPEG file. Captions lie over all boxes, and the best one's over the others."""
    picture = picture.convert("RGB")
    draw, line = ImageDraw.Draw(picture), max(2, round(max(picture.size) / 300))
    font, captions = ImageFont.load_default(6 * line), []
    for each in reversed(found):
        x, y, width, height = each.box
        left, right = (min(max(x + side * width / 2, 0), picture.width - 1) for side in (-1, 1))
        top, bottom = (min(max(y + side * height / 2, 0), picture.height - 1) for side in (-1, 1))
        draw.rectangle((left, top, right, bottom), outline=_colour(each.label), width=line)
        captions.append((f"{names[each.label]} {each.score:.0%}", left, top, _colour(each.label)))
    for text, left, top, colour in captions:
        width, height = draw.textlength(text, font) + 2 * line, 8 * line
        left, top = max(0, min(left, picture.width - width)), max(0, top - height)
        draw.rectangle((left, top, left + width, top + height), fill=colour)
        draw.text((left + line, top + height / 2), text, "black", font, anchor="lm")
    picture.save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()
