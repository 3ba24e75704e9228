"""The layers without weights that take only the previous layer's output."""

import math
from collections.abc import Sequence
from typing import ClassVar

import tilegrad.nn.functional as F
from tilegrad._graph import ops
from tilegrad._tensor.tensor import Tensor, record
from tilegrad.darknet._cfg import LARGEST, Section
from tilegrad.darknet._layer import Layer
from tilegrad.darknet._windows import LARGEST_WINDOW, positions, strides
from tilegrad.data._images.images import spelled


def _max_pool(x: ops.Node, *window: ops.Pair) -> ops.Node:
    return ops.max_pool(x, ops.slide(x.shape[2:], *window))


class MaxPool(Layer):
    """`padding` is the total on an axis, and its larger half comes after the image."""

    unsupported: ClassVar = {"maxpool_depth": 0, "antialiasing": 0, "maxpool_zero_nonmax": 0}
    harmless: ClassVar = ("out_channels",)

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self.stride = strides(section)
        self.size = section.integer("size", section.integer("stride", 1), most=LARGEST_WINDOW)
        self.padding = section.integer("padding", self.size - 1, 0, 2 * (self.size - 1))
        self.shape = self.shape[0], *positions(self, self.size, self.padding, self.stride)

    def forward(self, x: Tensor) -> Tensor:
        size, before, after = self.size, self.padding // 2, self.padding - self.padding // 2
        margins = (before, before), (after, after)
        return record(_max_pool, x, (size, size), self.stride, *margins, (1, 1))


class AveragePool(Layer):
    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self.shape, self.is_vector = (self.shape[0], 1, 1), True

    def forward(self, x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(x, 1)


class Dropout(Layer):
    keeps_vectors: ClassVar = True
    harmless: ClassVar = ("dropblock_size_rel", "dropblock_size_abs")

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self.probability = section.number("probability", 0.5, most=1)

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.probability, self.training)


class Softmax(Layer):
    """Over all of an image's values, in `groups` equal runs."""

    unsupported: ClassVar = {"tree": "", "spatial": 0}

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        count = math.prod(self.shape)
        self.groups = section.integer("groups", 1)
        self.temperature = section.number("temperature", 1, least=1e-6)
        if count % self.groups:
            raise section.error(f"must divide the {count} inputs", "groups")
        self.shape, self.is_vector = (count, 1, 1), True

    def logits(self, x: Tensor) -> Tensor:
        return x.flatten(1) if self.temperature == 1 else x.flatten(1) / self.temperature

    def forward(self, x: Tensor) -> Tensor:
        runs = self.logits(x).reshape(x.shape[0], self.groups, -1)
        return F.softmax(runs, 2).reshape(x.shape[0], -1, 1, 1)


class Cost(Layer):
    """Passes its input on. In training, its `scale` changes the size of the gradient."""

    keeps_vectors: ClassVar = True

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self.scale = section.number("scale", 1)

    def forward(self, x: Tensor) -> Tensor:
        return x


class Upsample(Layer):
    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self.stride = section.integer("stride", 2)
        self.scale = section.number("scale", 1, least=-LARGEST)
        self.shape = self.shape[0], self.shape[1] * self.stride, self.shape[2] * self.stride

    def forward(self, x: Tensor) -> Tensor:
        y = F.interpolate(x, size=[side * self.stride for side in x.shape[2:]])
        return y if self.scale == 1 else y * self.scale


class Reorg(Layer):
    """YOLOv2's shuffle, which has the shape of space-to-depth but another order."""

    unsupported: ClassVar = {"reverse": 0, "flatten": 0, "extra": 0}

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self.stride = stride = section.integer("stride", 1)
        channels, height, width = self.shape
        if channels % stride**2 or height % stride or width % stride:
            raise section.error(
                f"does not suit an input of {spelled(self.shape)}: it must divide the height "
                "and width, and its square the channels",
                "stride",
            )
        self.shape = channels * stride**2, height // stride, width // stride

    def forward(self, x: Tensor) -> Tensor:
        (batch, _, height, width), stride = x.shape, self.stride
        shuffled = x.reshape(batch, -1, height, stride, width, stride).permute(0, 3, 5, 1, 2, 4)
        return shuffled.reshape(batch, -1, height // stride, width // stride)
