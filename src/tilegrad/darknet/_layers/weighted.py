"""The layers that have weights."""

import math
from collections.abc import Sequence
from typing import ClassVar

import tilegrad.nn.functional as F
from tilegrad import nn
from tilegrad._tensor.tensor import Tensor
from tilegrad.darknet._cfg import Section
from tilegrad.darknet._layers.activations import ACTIVATIONS
from tilegrad.darknet._layers.base import LARGEST_WINDOW, ArrayShapes, Layer


def _normalisation(channels: int) -> ArrayShapes:
    return tuple((name, (channels,)) for name in ("scale", "running_mean", "running_var"))


def _normalised(layer: Layer, x: Tensor) -> Tensor:
    statistics = layer.running_mean, layer.running_var
    return F.batch_norm(x, *statistics, layer.scale, layer.bias, layer.training)


def _start_uniform(weight: Tensor) -> None:
    bound = math.sqrt(2 / math.prod(weight.shape[1:]))
    nn.init.uniform_(weight, -bound, bound)


class Convolutional(Layer):
    """A convolution. With `share_index`, it uses an earlier layer's arrays and has none."""

    starts_uniform = False
    """As in AlexeyAB's fork. In pjreddie's, new weights are normal, with thrice the variance."""
    width_key: ClassVar = "filters"
    unsupported_keys: ClassVar = {
        **dict.fromkeys(("binary", "xnor", "bin_output", "flipped", "antialiasing", "cbn"), 0),
        **dict.fromkeys(("sway", "rotate", "stretch", "stretch_sway", "coordconv"), 0),
    }
    ignored_keys: ClassVar = ("dot", "angle", "stream", "wait_stream")

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        channels, filters = self.shape[0], section.integer("filters", 1)
        size = section.integer("size", 1, most=LARGEST_WINDOW)
        self.groups, self.stride = section.integer("groups", 1), self._read_stride()
        if channels % self.groups or filters % self.groups:
            raise section.error(
                f"must divide the {channels} input channels and the {filters} filters", "groups"
            )
        dilation = section.integer("dilation", 1, most=LARGEST_WINDOW)
        self.dilation = dilation if size > 1 else 1
        padding = section.integer("padding", 0, 0, LARGEST_WINDOW)
        self.padding = (size // 2 if section.flag("pad") else padding) * self.dilation
        self.normalises = section.flag("batch_normalize")
        self._read_activation("logistic")

        reach = self.dilation * (size - 1) + 1
        self.shape = filters, *self._output_size(reach, 2 * self.padding, self.stride)
        kernel = filters, channels // self.groups, size, size
        normalisation = _normalisation(filters) if self.normalises else ()
        self.stored = ("bias", (filters,)), *normalisation, ("weight", kernel)
        self.operations = 2 * math.prod(kernel) * math.prod(self.shape[1:])
        self._shared_from: tuple[Layer, ...] = ()  # In a tuple, a layer does not become a child.
        if section.integers("share_index"):
            self._share(earlier)

    def _share(self, earlier: Sequence[Layer]) -> None:
        source, *others = self._referenced("share_index", earlier)
        if isinstance(source, Convolutional) and source._shared_from:
            (source,) = source._shared_from
        if others or source.stored != self.stored:
            problem = "must name one convolution with the same kernel and batch_normalize"
            raise self.section.error(problem, "share_index")
        self._shared_from, self.stored = (source,), ()

    def _initialise(self) -> None:
        if self.starts_uniform:
            _start_uniform(self.weight)
        else:
            super()._initialise()

    def forward(self, x: Tensor) -> Tensor:
        (owner,) = self._shared_from or (self,)
        bias = None if self.normalises else owner.bias
        y = F.conv2d(x, owner.weight, bias, self.stride, self.padding, self.dilation, self.groups)
        return ACTIVATIONS[self.activation](_normalised(owner, y) if self.normalises else y)


class Connected(Layer):
    width_key: ClassVar = "output"

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        matrix = section.integer("output", 1), math.prod(self.shape)
        self.normalises = section.flag("batch_normalize")
        self._read_activation("logistic")
        self.shape, self.is_vector = (matrix[0], 1, 1), True
        normalisation = _normalisation(matrix[0]) if self.normalises else ()
        self.stored = ("bias", matrix[:1]), ("weight", matrix), *normalisation
        self.operations = 2 * math.prod(matrix)

    def _initialise(self) -> None:
        _start_uniform(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        y = F.linear(x.flatten(1), self.weight, None if self.normalises else self.bias)
        y = ACTIVATIONS[self.activation](_normalised(self, y) if self.normalises else y)
        return y.reshape(x.shape[0], *self.shape)


class BatchNorm(Layer):
    """Batch norm as a layer of its own. Only AlexeyAB's weights files hold its bias."""

    keeps_vectors: ClassVar = True

    def _read(self, section: Section, earlier: Sequence[Layer]) -> None:
        self.stored = ("bias", self.shape[:1]), *_normalisation(self.shape[0])

    def forward(self, x: Tensor) -> Tensor:
        return _normalised(self, x)
