"""The layers that take the outputs of earlier ones."""

from collections.abc import Sequence
from typing import ClassVar

from tilegrad._errors import format_shape
from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad._tensor.functions import cat
from tilegrad._tensor.tensor import Tensor, recorded
from tilegrad.darknet._cfg import Section
from tilegrad.darknet._layers.activations import ACTIVATIONS
from tilegrad.darknet._layers.base import Layer
from tilegrad.data._images.images import ImageShape


def _described(layers: Sequence[Layer]) -> str:
    return " and ".join(f"layer {layer.index} is {format_shape(layer.shape)}" for layer in layers)


class Route(Layer):
    """Concatenates its sources' channels or, with `groups`, one equal share of each."""

    ignored_keys: ClassVar = ("stream", "wait_stream")

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        sources = self._referenced("layers", earlier)
        self.groups = section.integer("groups", 1)
        self.group = section.integer("group_id", 0, 0, self.groups - 1)
        if len({source.shape[1:] for source in sources}) > 1:
            raise section.error(
                f"joins unequal heights or widths: {_described(sources)}; check the layers, "
                "and that the network's strides divide its width and height",
                "layers",
            )
        if any(source.shape[0] % self.groups for source in sources):
            raise section.error(f"must divide the channels, but {_described(sources)}", "groups")
        self.sources = tuple(source.index for source in sources)
        self.shape = sum(x.shape[0] for x in sources) // self.groups, *sources[0].shape[1:]
        self.is_vector = all(source.is_vector for source in sources)

    def forward(self, *parts: Tensor) -> Tensor:
        return cat([part.chunk(self.groups, 1)[self.group] for part in parts], 1)


def _steps(source: Sequence[int], target: Sequence[int]) -> list[int]:
    return [max(1, larger // smaller) for larger, smaller in zip(source, target, strict=True)]


@recorded
def _fitted(source: Node, shape: Sequence[int]) -> Node:
    """`source` in `shape`: its leading channels, subsampled if larger and dilated if smaller."""
    sides = source.shape[2:], shape[2:]
    shared = [min(pair) for pair in zip(source.shape, shape, strict=True)]
    taken = ops.strided(source, [0] * 4, [1, 1, *_steps(*sides)], shared)
    return ops.pad(taken, [0] * 4, shape, steps=[1, 1, *_steps(*sides[::-1])])


class Shortcut(Layer):
    """Adds to the previous layer's output, whose shape it keeps."""

    keeps_vectors: ClassVar = True
    unsupported_keys: ClassVar = {"weights_type": "none", "alpha": 1, "beta": 1}
    ignored_keys: ClassVar = ("weights_normalization", "weights_normalizion")

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        sources = self._referenced("from", earlier)
        self._read_activation("linear")
        for source in sources:
            sides = source.shape[1:], self.shape[1:]
            if len(set(_steps(*sides))) > 1 or len(set(_steps(*sides[::-1]))) > 1:
                pair = _described([source, earlier[-1]])
                raise section.error(f"adds images of unequal proportions: {pair}", "from")
        self.sources += tuple(source.index for source in sources)

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        for other in others:
            x = x + _fitted(other, x.shape)
        return ACTIVATIONS[self.activation](x)


class ScaleChannels(Layer):
    """The previous layer gives a factor for each channel or, with `scale_wh`, for each pixel."""

    def _factors_for(self, shape: ImageShape) -> ImageShape:
        channels, height, width = shape
        return (1, height, width) if self.section.flag("scale_wh") else (channels, 1, 1)

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        source, *others = self._referenced("from", earlier)
        if others:
            raise section.error("must name one layer", "from")
        self._read_activation("linear")
        if self.shape != (needed := self._factors_for(source.shape)):
            raise section.error(
                f"needs factors of {format_shape(needed)} from the previous layer, "
                f"but {_described([source, earlier[-1]])}",
                "from",
            )
        self.sources, self.shape = (*self.sources, source.index), source.shape

    def forward(self, factors: Tensor, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](x * factors)


class SpatialAttention(ScaleChannels):
    """[sam]: the previous layer gives a factor for each value."""

    def _factors_for(self, shape: ImageShape) -> ImageShape:
        return shape
