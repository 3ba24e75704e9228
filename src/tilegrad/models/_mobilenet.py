"""MobileNetV2 (Sandler et al., 2018)."""

import re

from tilegrad import nn
from tilegrad._tensor.tensor import Tensor
from tilegrad.data._images.images import ImageShape

_STAGES = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
"""The width, the number of blocks, and the first block's stride."""


def _unit(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU6())


class InvertedResidual(nn.Module):
    """An inverted residual block: 1x1 expansion, depthwise convolution, 1x1 projection."""

    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide = inputs * expansion
        self.conv = nn.Sequential(
            *([_unit(inputs, wide, 1)] if expansion > 1 else []),
            _unit(wide, wide, 3, stride, groups=wide),
            *(nn.Conv2d(wide, outputs, 1, bias=False), nn.BatchNorm2d(outputs)),
        )
        self.has_shortcut = (inputs, stride) == (outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.conv(x)
        return result + x if self.has_shortcut else result


class MobileNetV2(nn.Module):
    """MobileNetV2 with torchvision's state keys and initialisation."""

    def __init__(self, shape: ImageShape, classes: int) -> None:
        super().__init__()
        layers, inputs = [_unit(shape[0], 32, 3, 2)], 32
        for width, blocks, first_stride in _STAGES:
            for stride in first_stride, *[1] * (blocks - 1):
                layers.append(InvertedResidual(inputs, width, stride, 6 if len(layers) > 1 else 1))
                inputs = width
        self.features = nn.Sequential(*layers, _unit(inputs, 1280, 1))
        self.classifier = nn.Sequential(nn.Dropout(0.2), head := nn.Linear(1280, classes))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
        nn.init.normal_(head.weight, std=0.01)
        nn.init.zeros_(head.bias)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.features(x).mean((2, 3)))
        return logits


_OUTER = {"conv_stem": "features.0.0", "bn1": "features.0.1", "classifier": "classifier.1"}
_OUTER |= {"conv_head": "features.18.0", "bn2": "features.18.1"}
_FIRST = {"conv_dw": "0.0", "bn1": "0.1", "conv_pw": "1", "bn2": "2"}
_LATER = {"conv_pw": "0.0", "bn1": "0.1", "conv_dw": "1.0", "bn2": "1.1"}
_LATER |= {"conv_pwl": "2", "bn3": "3"}


def key_from_timm(key: str) -> str:
    """Translates timm's state keys, which name the same tensors, to torchvision's."""
    layer, _, tensor = key.rpartition(".")
    if found := re.fullmatch(r"blocks\.(\d)\.(\d)\.(\w+)", layer):
        block = 1 + sum(blocks for _, blocks, _ in _STAGES[: int(found[1])]) + int(found[2])
        inner = (_LATER if block > 1 else _FIRST).get(found[3], found[3])
        return f"features.{block}.conv.{inner}.{tensor}"
    return f"{_OUTER[layer]}.{tensor}" if layer in _OUTER else key
