"""Residual networks."""

from typing import ClassVar

from tilegrad import nn
from tilegrad._tensor.tensor import Tensor
from tilegrad.data._images.images import ImageShape


def _normed(
    inputs: int, outputs: int, size: int = 3, stride: int = 1
) -> tuple[nn.Module, nn.Module]:
    conv = nn.Conv2d(inputs, outputs, size, stride=stride, padding=size // 2, bias=False)
    return conv, nn.BatchNorm2d(outputs)


def _unit(inputs: int, outputs: int) -> list[nn.Module]:
    return [*_normed(inputs, outputs), nn.ReLU()]


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_unit(width, width), *_unit(width, width))

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.body(x) + x
        return result


class ResNet9(nn.Sequential):
    """A wide, shallow network for small images. Scaled logits let it take a high learning rate."""

    def __init__(self, shape: ImageShape, classes: int) -> None:
        channels, height, width = shape
        super().__init__(
            *(*_unit(channels, 64), *_unit(64, 128), nn.MaxPool2d(2), Residual(128)),
            *(*_unit(128, 256), nn.MaxPool2d(2)),
            *(*_unit(256, 512), nn.MaxPool2d(2), Residual(512)),
            *(nn.MaxPool2d((height // 8, width // 8)), nn.Flatten(), nn.Linear(512, classes)),
        )

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = super().forward(x) * 0.125
        return logits


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module | None:
    same = (inputs, stride) == (outputs, 1)
    return None if same else nn.Sequential(*_normed(inputs, outputs, 1, stride))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normed(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = _normed(outputs, outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        body = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        result: Tensor = body + (x if self.downsample is None else self.downsample(x))
        return result.relu()


class Bottleneck(nn.Module):
    """A bottleneck block. Its 3x3 convolution has a quarter of the channels, and the stride."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normed(inputs, outputs // 4, 1)
        self.conv2, self.bn2 = _normed(outputs // 4, outputs // 4, 3, stride)
        self.conv3, self.bn3 = _normed(outputs // 4, outputs, 1)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        body = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        body = self.bn3(self.conv3(body))
        result: Tensor = body + (x if self.downsample is None else self.downsample(x))
        return result.relu()


class ResNet(nn.Module):
    """A ResNet with torchvision's state keys and initialisation. Each stage doubles the width."""

    block: ClassVar[type[BasicBlock | Bottleneck]]
    width: ClassVar[int]
    depths: ClassVar[tuple[int, int, int, int]]

    def __init__(self, shape: ImageShape, classes: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normed(shape[0], inputs := 64, 7, 2)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        for stage, depth in enumerate(self.depths):
            outputs = self.width << stage
            first = self.block(inputs, outputs, 2 if stage else 1)
            others = [self.block(outputs, outputs, 1) for _ in range(depth - 1)]
            self.add_module(f"layer{stage + 1}", nn.Sequential(first, *others))
            inputs = outputs
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(inputs, classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        logits: Tensor = self.fc(self.avgpool(x).flatten(1))
        return logits


class ResNet18(ResNet):
    block, width, depths = BasicBlock, 64, (2, 2, 2, 2)


class ResNet50(ResNet):
    block, width, depths = Bottleneck, 256, (3, 4, 6, 3)
