"""Small modules from which the larger networks are put together."""

from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any


def parts(lib: ModuleType) -> SimpleNamespace:
    nn = lib.nn

    class Residual(nn.Module):
        def __init__(self, body: Sequence[Any], skip: Sequence[Any] = ()) -> None:
            super().__init__()
            self.body, self.skip = nn.Sequential(*body), nn.Sequential(*skip)

        def forward(self, x: Any) -> Any:
            return self.body(x) + self.skip(x)

    class Concat(nn.Module):
        def __init__(self, body: Sequence[Any]) -> None:
            super().__init__()
            self.body = nn.Sequential(*body)

        def forward(self, x: Any) -> Any:
            return lib.cat([x, self.body(x)], 1)

    class Lambda(nn.Module):
        def __init__(self, function: Callable[[Any], Any]) -> None:
            super().__init__()
            self.function = function

        def forward(self, x: Any) -> Any:
            return self.function(x)

    def normed(
        inputs: int,
        outputs: int,
        size: int = 3,
        stride: int = 1,
        groups: int = 1,
        activation: Any = nn.ReLU,
    ) -> list[Any]:
        conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        return [conv, nn.BatchNorm2d(outputs), *([activation()] if activation else [])]

    def head(width: int, classes: int) -> list[Any]:
        return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]

    return SimpleNamespace(
        Residual=Residual, Concat=Concat, Lambda=Lambda, normed=normed, head=head
    )
