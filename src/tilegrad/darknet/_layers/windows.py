"""What the windows of convolution and pooling share."""

from tilegrad._errors import format_shape
from tilegrad.darknet._cfg import Section
from tilegrad.darknet._layers.base import Layer

LARGEST_WINDOW = 255


def strides(section: Section) -> tuple[int, int]:
    stride = section.integer("stride", 1, most=LARGEST_WINDOW)
    rows, columns = (section.integer(f"stride_{x}", stride, most=LARGEST_WINDOW) for x in "yx")
    return rows, columns


def positions(layer: Layer, reach: int, padding: int, stride: tuple[int, int]) -> tuple[int, int]:
    """How often a window fits along each side, to which `padding` is added in all."""
    height, width = (side + padding - reach for side in layer.shape[1:])
    if min(height, width) < 0:
        raise layer.section.error(
            f"has a window of {reach} pixels, more than its input of "
            f"{format_shape(layer.shape[1:])} with padding; raise width and height in [net], "
            "or use a smaller size"
        )
    return height // stride[0] + 1, width // stride[1] + 1
