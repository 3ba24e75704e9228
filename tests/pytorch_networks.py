"""ResNet-18, ResNet-50 and MobileNetV2 in PyTorch, as their papers describe them."""

import torch.nn.functional as F
from torch import nn


def normalised(inputs, outputs, size, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs, momentum=None)]  # One batch sets its statistics.


class Residual(nn.Module):
    def __init__(self, layers, shortcut=()):
        super().__init__()
        self.layers, self.shortcut = nn.Sequential(*layers), nn.Sequential(*shortcut)

    def forward(self, x):
        return self.layers(x) + self.shortcut(x)


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(F.adaptive_avg_pool2d(x, 1).view(x.size(0), -1))


def resnet18(classes):
    layers, width = [*normalised(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for wider in 64, 64, 128, 128, 256, 256, 512, 512:
        stride = wider // width
        body = [*normalised(width, wider, 3, stride), nn.ReLU(), *normalised(wider, wider, 3)]
        layers += [Residual(body, normalised(width, wider, 1, 2) if stride > 1 else ()), nn.ReLU()]
        width = wider
    return nn.Sequential(*layers, Head(512, classes))


def mobilenet_v2(classes):
    layers, width = [*normalised(3, 32, 3, 2), nn.ReLU6()], 32
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)
    for growth, outputs, count, first_stride in *stages, (6, 160, 3, 2), (6, 320, 1, 1):
        for stride in [first_stride] + [1] * (count - 1):
            inner = width * growth
            body = [*normalised(width, inner, 1), nn.ReLU6()] if growth > 1 else []
            body += [*normalised(inner, inner, 3, stride, inner), nn.ReLU6()]
            body += normalised(inner, outputs, 1)
            layers += [Residual(body)] if (width, stride) == (outputs, 1) else body
            width = outputs
    return nn.Sequential(*layers, *normalised(width, 1280, 1), nn.ReLU6(), Head(1280, classes))


def resnet50(classes):
    layers, width = [*normalised(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for inner in [64] * 3 + [128] * 4 + [256] * 6 + [512] * 3:
        stride = 2 if width == 2 * inner else 1
        body = [*normalised(width, inner, 1), nn.ReLU(), *normalised(inner, inner, 3, stride)]
        body += [nn.ReLU(), *normalised(inner, 4 * inner, 1)]
        shortcut = normalised(width, 4 * inner, 1, stride) if width != 4 * inner else ()
        layers, width = [*layers, Residual(body, shortcut), nn.ReLU()], 4 * inner
    return nn.Sequential(*layers, Head(2048, classes))
