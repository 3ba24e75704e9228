"""Padding and cropping."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tilegrad._graph import ops
from tilegrad._graph.node import Node, Shape, expand
from tilegrad._tensor.arguments import Sizes, operand
from tilegrad._tensor.axis_orders import Order, Strided, input_format, like_input, ordered
from tilegrad._tensor.tensor import Tensor, recorded
from tilegrad.nn._module import Layer
from tilegrad.nn._windows.images import per_axis

BORDER_MODES = ("reflect", "replicate", "circular")


def _bordered(x: Node, axis: int, before: int, after: int, mode: str) -> Node:
    size = x.shape[axis]
    most = {"reflect": size - 1, "circular": size}.get(mode, max(before, after) if size else 0)
    if max(before, after) > most:
        raise ValueError(
            f"{mode} padding of dimension {axis} of {list(x.shape)} can be at most {most}, "
            f"not {max(before, after)}"
        )

    def border(width: int, *, first: bool) -> Node:
        shape = [width if each == axis else n for each, n in enumerate(x.shape)]
        if mode == "replicate":
            return expand(ops.narrow(x, axis, 0 if first else size - 1, 1), shape)
        if mode == "circular":
            return ops.narrow(x, axis, size - width if first else 0, width)
        start = width if first else size - 2
        starts = [start if each == axis else 0 for each in range(x.rank)]
        return ops.strided(x, starts, [-1 if a == axis else 1 for a in range(x.rank)], shape)

    return ops.concat([border(before, first=True), x, border(after, first=False)], axis)


def padded(x: Node, widths: Sequence[int], mode: str, value: float = 0) -> Node:
    """`widths` are pairs of (before, after), from the last axis back. Negative ones crop."""
    for pair in range(len(widths) // 2):
        axis, (before, after) = x.rank - 1 - pair, widths[2 * pair : 2 * pair + 2]
        length = x.shape[axis] + before + after
        if length < 0:
            raise ValueError(f"padding {list(widths)} crops more than shape {list(x.shape)} has")
        grow = max(before, 0), max(after, 0)
        if mode == "constant":
            shape = [n + sum(grow) if each == axis else n for each, n in enumerate(x.shape)]
            starts = [grow[0] if each == axis else 0 for each in range(x.rank)]
            x = ops.pad(x, starts, shape, fill=value)
        elif mode == "circular":  # It wraps around what is left after cropping.
            kept = ops.narrow(x, axis, grow[0] - before, length - sum(grow))
            x, before = _bordered(kept, axis, *grow, mode), grow[0]
        else:
            x = _bordered(x, axis, *grow, mode)
        x = ops.narrow(x, axis, grow[0] - before, length)
    return x


def _result_order(
    shape: Shape, input: Strided, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Order:
    if mode == "constant" and max(pad, default=0) <= 0:
        return like_input(shape, input)
    return None if mode == "circular" else input_format(shape, input)


@recorded
@ordered(_result_order)
def pad(
    input: Node, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Node:
    """`pad` is (left, right, top, bottom, ...): pairs for the last dimension first."""
    x = operand(input)
    if len(pad) % 2 or len(pad) > 2 * x.rank:
        raise ValueError(
            f"padding for shape {list(x.shape)} is up to {x.rank} pairs of widths, not {list(pad)}"
        )
    if mode != "constant" and (mode not in BORDER_MODES or value):
        raise ValueError(f"mode is 'constant' or, without a value, in {BORDER_MODES}; not {mode!r}")
    return padded(x, pad, mode, value or 0)


class _Pad(Layer):
    _dimensions: ClassVar[int]
    _mode: ClassVar[str] = "constant"

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        # As in PyTorch, a sequence may have pairs for fewer dimensions or more.
        count = len(padding) if isinstance(padding, Sequence) else 2 * self._dimensions
        self.padding = per_axis(padding, count, "padding")

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, self._mode)


class _ConstantPad(_Pad):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, "constant", self.value)


class ZeroPad1d(_Pad):
    _dimensions = 1


class ZeroPad2d(_Pad):
    _dimensions = 2


class ZeroPad3d(_Pad):
    _dimensions = 3


class ConstantPad1d(_ConstantPad):
    _dimensions = 1


class ConstantPad2d(_ConstantPad):
    _dimensions = 2


class ConstantPad3d(_ConstantPad):
    _dimensions = 3


class ReflectionPad1d(_Pad):
    _dimensions, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    _dimensions, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    _dimensions, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    _dimensions, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    _dimensions, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    _dimensions, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    _dimensions, _mode = 1, "circular"


class CircularPad2d(_Pad):
    _dimensions, _mode = 2, "circular"


class CircularPad3d(_Pad):
    _dimensions, _mode = 3, "circular"
