"""Two small networks without batch norm."""

import math

from tilegrad import nn
from tilegrad._graph.ops import Shape
from tilegrad._tensor.tensor import Tensor
from tilegrad.data._images.images import ImageShape


class MLP(nn.Sequential):
    """Two hidden layers of 512."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__(
            *(nn.Linear(math.prod(shape), 512), nn.ReLU()),
            *(nn.Linear(512, 512), nn.ReLU()),
            nn.Linear(512, classes),
        )

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = super().forward(x.flatten(1))
        return logits


class LeNet(nn.Sequential):
    """Two 5x5 convolutions, each with pooling, and a hidden layer of 256."""

    def __init__(self, shape: ImageShape, classes: int) -> None:
        channels, height, width = shape
        super().__init__(
            *(nn.Conv2d(channels, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(64 * (height // 4) * (width // 4), 256), nn.ReLU()),
            nn.Linear(256, classes),
        )
