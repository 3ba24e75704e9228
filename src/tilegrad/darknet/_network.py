"""A cfg's layers, checked and joined into one module."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilegrad import nn
from tilegrad._errors import format_shape
from tilegrad._tensor.tensor import Tensor
from tilegrad.darknet import _cfg, _keys
from tilegrad.darknet._cfg import Section
from tilegrad.darknet._layers import joining, plain, weighted
from tilegrad.darknet._layers.base import Layer
from tilegrad.darknet._layers.heads import GaussianYolo, Head, Region, Yolo
from tilegrad.data._images.images import ImageShape

MOST_WEIGHTS, MOST_OUTPUTS = 500_000_000, 1_000_000_000
"""The second counts the input and the outputs of all layers, for one image."""

_KINDS: dict[str, type[Layer]] = {
    "convolutional": weighted.Convolutional,
    "connected": weighted.Connected,
    "batchnorm": weighted.BatchNorm,
    "maxpool": plain.MaxPool,
    "avgpool": plain.AveragePool,
    "local_avgpool": plain.LocalAveragePool,
    "dropout": plain.Dropout,
    "softmax": plain.Softmax,
    "cost": plain.Cost,
    "upsample": plain.Upsample,
    "reorg": plain.Reorg,
    "reorg3d": plain.SpaceToDepth,
    "crop": plain.Crop,
    "route": joining.Route,
    "shortcut": joining.Shortcut,
    "scale_channels": joining.ScaleChannels,
    "sam": joining.SpatialAttention,
    "yolo": Yolo,
    "Gaussian_yolo": GaussianYolo,
    "region": Region,
}


class Header(NamedTuple):
    """How a .weights file begins and is laid out. `seen` counts the images trained on."""

    version: tuple[int, int, int] = (0, 2, 5)
    seen: int = 0
    counter_bytes: int = 8
    has_batchnorm_bias: bool = True


def _input_shape(net: Section) -> ImageShape:
    keys = "channels", "height", "width"
    if {*map(str.lower, net.entries)} & {"inputs", *keys} == {"inputs"}:
        net.require("inputs")
        shape, largest = (net.integer("inputs", 1), 1, 1), "inputs"
    else:
        net.require(*keys)
        sizes = {key: net.integer(key, 1) for key in keys}
        shape = sizes["channels"], sizes["height"], sizes["width"]
        largest = max(keys, key=sizes.__getitem__)
    if math.prod(shape) > MOST_OUTPUTS:
        raise net.error(
            f"makes an input of {format_shape(shape)}, and at most {MOST_OUTPUTS:,} values "
            "are allowed",
            largest,
        )
    return shape


def _layer(section: Section, earlier: Sequence[Layer], shape: ImageShape) -> Layer:
    if not (kind := _KINDS.get(section.kind)):
        raise section.error(
            f"is not a layer that tilegrad knows{_cfg.suggestion(section.kind, _KINDS)}; "
            f"it has {', '.join(_KINDS)}"
        )
    section.refuse({**_keys.UNSUPPORTED_IN_LAYERS, **kind.unsupported_keys})
    layer = kind(section, earlier, shape)
    for source in layer.sources:
        if source >= 0 and isinstance(earlier[source], Head):
            raise section.error(
                f"takes the output of {earlier[source].title}, which is not supported; "
                "route from the layer before that one"
            )
    section.warn_of_unknown_keys(
        [*kind.ignored_keys, *_keys.untrainable(section), *_keys.IGNORED_IN_LAYERS]
    )
    return layer


def _layers(sections: Sequence[Section], shape: ImageShape) -> list[Layer]:
    layers: list[Layer] = []
    weights, outputs = 0, math.prod(shape)
    for section in sections:
        layers.append(layer := _layer(section, layers, shape))
        shape = layer.shape
        weights, outputs = weights + layer.weight_count, outputs + math.prod(shape)
        totals = ("weights", weights, MOST_WEIGHTS), ("values an image", outputs, MOST_OUTPUTS)
        for what, count, most in totals:
            if count > most:
                raise section.error(
                    f"has an output of {format_shape(shape)} and brings the network to {count:,} "
                    f"{what}, of at most {most:,}; check its sizes and those in [net]",
                    layer.width_key,
                )
    return layers


class Network(nn.Module):
    """A cfg's network. It gives the last layer's output, or the inputs of its detection layers.

    A new one has no arrays until each of its layers is told to `allocate`.
    """

    def __init__(self, text: str, origin: str) -> None:
        super().__init__()
        self.text, self.header = text, Header()
        self.net, *sections = _cfg.parse(text, origin)
        self.net.refuse({"time_steps": 1})
        self.shape = _input_shape(self.net)
        self.net.warn_of_unknown_keys(_keys.KNOWN_IN_NET)
        self.layers = nn.ModuleList(_layers(sections, self.shape))
        if self.heads:  # Detectors train as in AlexeyAB's fork.
            for layer in self.layers:
                if isinstance(layer, weighted.Convolutional):
                    layer.starts_uniform = True

    @property
    def heads(self) -> list[Head]:
        return [layer for layer in self.layers if isinstance(layer, Head)]

    @property
    def softmax(self) -> plain.Softmax | None:
        """The layer that a classifier ends in."""
        *_, before, last = None, *self.layers
        found = before if isinstance(last, plain.Cost) else last
        return found if isinstance(found, plain.Softmax) else None

    @property
    def class_layers(self) -> list[Layer]:
        """The layers whose width follows from the number of classes."""
        ends = [head.index for head in self.heads] or [len(self.layers)]
        wide = [layer for layer in self.layers if layer.width_key]
        return [found for end in ends for found in [x for x in wide if x.index < end][-1:]]

    @property
    def head_names(self) -> list[str]:
        """The parameters of the `class_layers`."""
        return [f"layers.{x.index}.{name}" for x in self.class_layers for name, _ in x.stored]

    def _outputs(self, x: Tensor, count: int) -> dict[int, Tensor]:
        """The outputs of the first `count` layers by index, with the input as number -1."""
        if x.ndim == 2 and x.shape[1] == math.prod(self.shape):
            x = x.reshape(x.shape[0], *self.shape)
        if x.ndim != 4 or x.shape[1] != self.shape[0]:
            raise ValueError(
                f"{self.net.origin} takes [batch, channels, height, width] with {self.shape[0]} "
                f"channels, such as {[1, *self.shape]}, not {list(x.shape)}"
            )
        outputs = {-1: x}
        for layer in list(self.layers)[:count]:
            outputs[layer.index] = layer(*(outputs[source] for source in layer.sources))
        return outputs

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        outputs, last = self._outputs(x, len(self.layers)), self.layers[-1]
        if heads := self.heads:
            return [outputs[head.index] for head in heads]
        return outputs[last.index].flatten(1) if last.is_vector else outputs[last.index]

    def logits(self, x: Tensor) -> Tensor:
        """The input of a classifier's softmax."""
        if (softmax := self.softmax) is None:
            raise ValueError(f"{self.net.origin} is not a classifier; end it with [softmax]")
        return softmax.logits(self._outputs(x, softmax.index)[softmax.index - 1])
