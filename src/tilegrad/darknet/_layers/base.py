"""What all of Darknet's layers share."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from tilegrad import nn
from tilegrad._errors import format_shape
from tilegrad._graph.dtypes import Array, DType
from tilegrad._tensor.factories import full, tensor
from tilegrad.darknet._cfg import Section
from tilegrad.darknet._layers.activations import ACTIVATIONS
from tilegrad.data._images.images import ImageShape

ArrayShapes = tuple[tuple[str, tuple[int, ...]], ...]
"""The names and shapes of a layer's arrays, in the order of a .weights file."""

LARGEST_WINDOW = 255
_STATISTICS = ("running_mean", "running_var")


class Layer(nn.Module):
    """A layer of a cfg. It is made in two steps, so that sizes are checked before memory is taken.

    The constructor reads the section and works out shapes, and `allocate` makes the arrays.
    `forward` takes the output of each of the `sources`, as [batch, channels, height, width].
    If the last layer `is_vector`, the network's output leaves out the height and width of one.
    """

    unsupported_keys: ClassVar[Mapping[str, float | str]] = {}
    """Keys that Darknet would act on, with the values that switch them off."""
    ignored_keys: ClassVar[Sequence[str]] = ()
    """Keys that Darknet knows, and that change nothing here."""
    width_key: ClassVar[str | None] = None
    """The key that sets its number of channels, if one does."""
    keeps_vectors: ClassVar[bool] = False

    def __init__(self, section: Section, earlier: Sequence["Layer"], shape: ImageShape) -> None:
        """`earlier` are the layers before it, and `shape` is the previous layer's output."""
        super().__init__()
        self.section, self.index, self.shape = section, len(earlier), shape
        self.sources: tuple[int, ...] = (self.index - 1,)
        self.stored: ArrayShapes = ()
        self.operations = 0
        self.is_vector: bool = self.keeps_vectors and bool(earlier) and earlier[-1].is_vector
        self._read(section, earlier)

    def _read(self, section: Section, earlier: Sequence["Layer"]) -> None:
        """Read the layer's settings, and set the attributes that differ from the defaults."""

    def _read_activation(self, default: str) -> None:
        self.activation = self.section.choice("activation", default, ACTIVATIONS)

    def _read_stride(self) -> tuple[int, int]:
        read = functools.partial(self.section.integer, most=LARGEST_WINDOW)
        stride = read("stride", 1)
        return read("stride_y", stride), read("stride_x", stride)

    def _output_size(self, reach: int, padding: int, stride: tuple[int, int]) -> tuple[int, int]:
        """How often a window of `reach` pixels fits along each side, with `padding` in all."""
        height, width = (side + padding - reach for side in self.shape[1:])
        if min(height, width) < 0:
            raise self.section.error(
                f"has a window of {reach} pixels, more than its input of "
                f"{format_shape(self.shape[1:])} with padding; raise width and height in [net], "
                "or use a smaller size"
            )
        return height // stride[0] + 1, width // stride[1] + 1

    def _referenced(self, key: str, earlier: Sequence["Layer"]) -> list["Layer"]:
        self.section.require(key)
        found = []
        for number in self.section.integers(key):
            if not -self.index <= number < self.index:
                choices = f"use 0 to {self.index - 1}, or -1 to -{self.index} to count back"
                advice = choices if self.index else "put another layer before it"
                raise self.section.error(
                    f"is out of range: this is layer {self.index}, and {number} is not an "
                    f"earlier one; {advice}",
                    key,
                )
            found.append(earlier[number])
        return found

    @property
    def title(self) -> str:
        return f"layer {self.index} ([{self.section.kind}] on line {self.section.line})"

    @property
    def weight_count(self) -> int:
        return sum(math.prod(shape) for _, shape in self.stored)

    def allocate(self, arrays: Mapping[str, Array]) -> None:
        """Make the layer's parameters from `arrays`. Any that it lacks get their initial values."""
        for name, shape in self.stored:
            start = 1.0 if name in ("scale", "running_var") else 0.0
            value = (
                tensor(arrays[name], dtype=DType.float32) if name in arrays else full(shape, start)
            )
            if name in _STATISTICS:
                self.register_buffer(name, value)
            else:
                self.register_parameter(name, nn.Parameter(value))
        if "weight" in self._parameters and "weight" not in arrays:
            self._initialise()

    def _initialise(self) -> None:
        nn.init.kaiming_normal_(self.weight)

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={entry.value}" for key, entry in self.section.entries.items())
