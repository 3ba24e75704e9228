"""Relatives of the sixteen networks, to check that speed is not tied to their layers.

resnext        bottlenecks whose 3x3 layers have 32 groups
efficientnet   depthwise layers of 3x3 and 5x5, SiLU, and squeeze-and-excite
groupnorm      a ResNet-18 with group norm in place of batch norm
gru            a tagger: two layers of GRU, each in both directions
wordlm         an LSTM language model of odd sizes: 650 wide, with WikiText-2's 33,278 words
"""

from types import ModuleType
from typing import Any

from parts import parts

NAMES = "resnext", "efficientnet", "groupnorm", "gru", "wordlm"


def build(name: str, lib: ModuleType) -> Any:
    return lib.nn.Sequential(*globals()[name](lib.nn, parts(lib)))


def resnext(nn: Any, p: Any) -> list[Any]:
    layers, inputs = [*p.normed(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for width, stride in (128, 1), (256, 2), (512, 2), (1024, 2):
        for later in range(2):
            body = p.normed(inputs, width, 1)
            body += p.normed(width, width, 3, 1 if later else stride, groups=32)
            body += p.normed(width, 2 * width, 1, activation=None)
            nn.init.constant_(body[-1].weight, 0.1)
            skip = [] if later else p.normed(inputs, 2 * width, 1, stride, activation=None)
            layers += [p.Residual(body, skip), nn.ReLU()]
            inputs = 2 * width
    return layers + p.head(2048, 1000)


def efficientnet(nn: Any, p: Any) -> list[Any]:
    class SqueezeExcite(nn.Module):
        def __init__(self, width: int, narrow: int) -> None:
            super().__init__()
            self.squeeze, self.excite = nn.Conv2d(width, narrow, 1), nn.Conv2d(narrow, width, 1)

        def forward(self, x: Any) -> Any:
            squeezed = nn.functional.silu(self.squeeze(x.mean((2, 3), keepdim=True)))
            return x * self.excite(squeezed).sigmoid()

    layers, inputs = p.normed(3, 16, 3, 2, activation=nn.SiLU), 16
    for outputs, size in (24, 3), (40, 5), (80, 3), (192, 5):
        for later in range(2):
            wide = 6 * inputs
            body = p.normed(inputs, wide, 1, activation=nn.SiLU)
            body += p.normed(wide, wide, size, 1 if later else 2, wide, nn.SiLU)
            body += [SqueezeExcite(wide, inputs // 4), *p.normed(wide, outputs, 1, activation=None)]
            body[-1].bias.requires_grad = False  # The next batch norm removes it.
            layers += [p.Residual(body)] if later else body
            inputs = outputs
    return layers + p.normed(192, 1280, 1, activation=nn.SiLU) + p.head(1280, 1000)


def groupnorm(nn: Any, p: Any) -> list[Any]:
    def normed(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[Any]:
        conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return [conv, nn.GroupNorm(32, outputs)]

    layers, inputs = [*normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width in 64, 64, 128, 128, 256, 256, 512, 512:
        stride = width // inputs
        body = [*normed(inputs, width, 3, stride), nn.ReLU(), *normed(width, width)]
        layers += [p.Residual(body, normed(inputs, width, 1, 2) if stride > 1 else []), nn.ReLU()]
        inputs = width
    return layers + p.head(512, 1000)


def gru(nn: Any, p: Any) -> list[Any]:
    recurrence = nn.GRU(256, 256, 2, batch_first=True, bidirectional=True)
    layers = [nn.Embedding(10_000, 256), recurrence, p.Lambda(lambda pair: pair[0])]
    return [*layers, nn.Linear(512, 48), nn.Flatten(0, 1)]


def wordlm(nn: Any, p: Any) -> list[Any]:
    layers = [nn.Embedding(33_278, 650), nn.LSTM(650, 650, 2, batch_first=True)]
    return [*layers, p.Lambda(lambda pair: pair[0]), nn.Linear(650, 33_278), nn.Flatten(0, 1)]
