"""The layers without weights that take only the previous layer's output."""

import math
from collections.abc import Sequence
from typing import ClassVar

import tilegrad.nn.functional as F
from tilegrad._errors import format_shape
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._tensor.factories import rand
from tilegrad._tensor.tensor import Tensor, record
from tilegrad.darknet._cfg import LARGEST, Section
from tilegrad.darknet._layers.base import LARGEST_WINDOW, Layer


def _max_pool(x: ops.Node, *window: ops.Pair) -> ops.Node:
    return ops.max_pool(x, ops.slide(x.shape[2:], *window))


def _average_pool(x: ops.Node, *settings: ops.Pair) -> ops.Node:
    """Average pooling in which padding does not count."""
    window = ops.slide(x.shape[2:], *settings)
    counts = ops.avg_pool(ops.constant(1, (1, 1, *x.shape[2:])), window, 1)
    return ops.cast(ops.avg_pool(x, window, 1) / counts, x.dtype)


class _Pool(Layer):
    """`padding` is the total on an axis, and its larger half comes after the image."""

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self.stride = self._read_stride()
        self.size = section.integer("size", section.integer("stride", 1), most=LARGEST_WINDOW)
        self.padding = section.integer("padding", self.size - 1, 0, 2 * (self.size - 1))
        self.shape = self.shape[0], *self._output_size(self.size, self.padding, self.stride)

    @property
    def _window(self) -> tuple[ops.Pair, ...]:
        size, before, after = self.size, self.padding // 2, self.padding - self.padding // 2
        return (size, size), self.stride, (before, before), (after, after), (1, 1)


class MaxPool(_Pool):
    unsupported_keys: ClassVar = {"maxpool_depth": 0, "antialiasing": 0, "maxpool_zero_nonmax": 0}
    ignored_keys: ClassVar = ("out_channels",)

    def forward(self, x: Tensor) -> Tensor:
        return record(_max_pool, x, *self._window)


class LocalAveragePool(_Pool):
    def forward(self, x: Tensor) -> Tensor:
        return record(_average_pool, x, *self._window)


class AveragePool(Layer):
    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self.shape, self.is_vector = (self.shape[0], 1, 1), True

    def forward(self, x: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(x, 1)


class Dropout(Layer):
    keeps_vectors: ClassVar = True
    ignored_keys: ClassVar = ("dropblock_size_rel", "dropblock_size_abs")

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self.probability = section.number("probability", 0.5, most=1)

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.probability, self.training)


class Softmax(Layer):
    """Softmax over all of an image's values, in `groups` equal parts."""

    unsupported_keys: ClassVar = {"tree": "", "spatial": 0}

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

    unsupported_keys: ClassVar = {"reverse": 0, "flatten": 0, "extra": 0}

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self.stride = stride = section.integer("stride", 1)
        channels, height, width = self.shape
        if channels % stride**2 or height % stride or width % stride:
            raise section.error(
                f"does not suit an input of {format_shape(self.shape)}: it must divide the height "
                "and width, and its square the channels",
                "stride",
            )
        self.shape = channels * stride**2, height // stride, width // stride

    def forward(self, x: Tensor) -> Tensor:
        (batch, _, height, width), stride = x.shape, self.stride
        shuffled = x.reshape(batch, -1, height, stride, width, stride).permute(0, 3, 5, 1, 2, 4)
        return shuffled.reshape(batch, -1, height // stride, width // stride)


class SpaceToDepth(Layer):
    """[reorg3d]: the pixels of each block of `stride` a side become channels."""

    unsupported_keys: ClassVar = {"reverse": 0}

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self.stride = stride = section.integer("stride", 1)
        channels, height, width = self.shape
        if height % stride or width % stride:
            raise section.error(f"must divide the height {height} and the width {width}", "stride")
        self.shape = channels * stride**2, height // stride, width // stride

    def forward(self, x: Tensor) -> Tensor:
        (batch, channels, height, width), stride = x.shape, self.stride
        blocks = x.reshape(batch, channels, height // stride, stride, width // stride, stride)
        return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


def _random_windows(x: ops.Node, draws: ops.Node, size: ops.Pair, flips: bool) -> ops.Node:
    """A window of each image. Its three `draws`, from 0 to 1, place it and may mirror it."""
    batch, channels, height, width = x.shape
    down, across, coin = (ops.reshape(ops.narrow(draws, 1, n, 1), (batch, 1, 1)) for n in range(3))
    rows = ops.iota((size[0], 1), 0) + ops.cast(down * (height - size[0] + 1), DType.int32)
    columns = ops.iota(size[1:], 0) + ops.cast(across * (width - size[1] + 1), DType.int32)
    if flips:
        columns = ops.where(coin < 0.5, width - 1 - columns, columns)
    pixels = ops.reshape(ops.permute(x, (0, 2, 3, 1)), (batch * height * width, channels))
    places = (ops.iota((batch, 1, 1), 0) * height + rows) * width + columns
    return ops.permute(ops.take(pixels, places), (0, 3, 1, 2))


class Crop(Layer):
    """Crops the centre, or a random window in training. Unless `noadjust`, it gives 2x - 1.

    No gradient passes it.
    """

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        channels, height, width = self.shape
        rows = section.integer("crop_height", 1, most=height)
        self.shape = channels, rows, section.integer("crop_width", 1, most=width)
        self.flips, self.adjusts = section.flag("flip"), not section.flag("noadjust")

    def forward(self, x: Tensor) -> Tensor:
        _, height, width = self.shape
        if self.training:
            draws = rand(x.shape[0], 3, device=x.device)
            x = record(_random_windows, x.detach(), draws, (height, width), self.flips)
        else:
            top, left = (x.shape[2] - height) // 2, (x.shape[3] - width) // 2
            x = x.detach()[:, :, top : top + height, left : left + width]
        return x * 2 - 1 if self.adjusts else x
