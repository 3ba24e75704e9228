"""Loss scaling for float16: small gradients are lifted into its range, and overflows are skipped.

The scale, and the decision to skip, stay on the device.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilegrad._backends.interface import Device
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, reshape, where, widen
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.tape import lock, thread
from tilegrad._tensor import host
from tilegrad._tensor.base import TensorBase
from tilegrad._tensor.recording import assign, moved, record


class Growth(NamedTuple):
    """The scale grows by `factor` after `interval` good steps, and by `backoff` after a bad one."""

    factor: float = 2.0
    backoff: float = 0.5
    interval: int = 2000


def _is_finite(x: Node) -> Node:
    return ops.apply("abs", x) < math.inf


def _overflowed(*gradients: Node) -> Node:
    counts = [ops.total(where(_is_finite(x), 0.0, 1.0)) for x in gradients]
    return ops.total(ops.concat([reshape(x, [1]) for x in counts], 0)) > 0


def _scaled(x: Node, scale: Node) -> Node:
    return widen(x) * scale


def _rescaled(x: Node, scale: Node, is_up: bool) -> Node:
    return cast(widen(x) * (scale if is_up else 1 / scale), x.dtype)


def _zero_if(flag: Node, x: Node) -> Node:
    return where(flag, 0, x)


def _updated(growth: Growth, scale: Node, streak: Node, overflowed: Node) -> list[Node]:
    is_due, grown = streak + 1 >= growth.interval, scale * growth.factor
    kept = where(is_due & _is_finite(grown), grown, scale)
    streak = where(overflowed | is_due, 0, streak + 1)
    return [where(overflowed, scale * growth.backoff, kept), streak]


class LossScale:
    """The scale, and the `streak` of steps without an overflow. They lie where they are first used.

    `overflowed` is the flag of the latest backward pass that a compiled function scaled by itself.
    """

    def __init__(self, kind: type[TensorBase], scale: float = 2.0**16) -> None:
        self._kind, self._initial = kind, (scale, 0)
        self._state: tuple[TensorBase, ...] = ()
        self.overflowed: Any = None

    def read(self) -> tuple[float, int]:
        """The scale and the streak."""
        if not self._state:
            return self._initial
        scale, streak = (host.copy_of(self._kind, each).item() for each in self._state)
        return scale, streak

    def load(self, scale: float, streak: int) -> None:
        self._initial = scale, streak
        for tensor, value in zip(self._state, self._initial, strict=False):
            host.load(self._kind, tensor, np.array(value))

    def state(self, device: Device) -> tuple[TensorBase, ...]:
        with lock:
            if not self._state:
                cells = [Cell.of_state(device, (), x) for x in (DType.float32, DType.int32)]
                for cell, value in zip(cells, self._initial, strict=True):
                    cell.load(np.array(value))
                self._state = tuple(map(self._kind._over, cells))
        if (watched := thread.watched) is not None:
            watched.used.append(self._state)
        return self._state

    def _beside(self, x: TensorBase, other: TensorBase) -> TensorBase:
        device = other._cell.device
        return x if x._cell.device is device else moved(self._kind, x, device)

    def _scale_for(self, x: TensorBase) -> TensorBase:
        return self._beside(self.state(x._cell.device)[0], x)

    def scaled(self, loss: TensorBase) -> Any:
        """In at least float32."""
        return record(self._kind, _scaled, loss, self._scale_for(loss))

    def rescaled(self, gradient: TensorBase, *, is_up: bool) -> Any:
        """Multiplied or divided by the scale, in its own type."""
        return record(self._kind, _rescaled, gradient, self._scale_for(gradient), is_up)

    def check(self, gradients: Sequence[TensorBase]) -> Any:
        """A flag that says whether any of them, of which there is at least one, is not finite."""
        flags = [
            record(self._kind, _overflowed, *(x for x in gradients if x._cell.device is device))
            for device in dict.fromkeys(x._cell.device for x in gradients)
        ]
        return self.either(flags)

    def either(self, flags: Sequence[TensorBase]) -> TensorBase:
        first, *others = flags
        for each in others:
            first = record(self._kind, ops.apply, "or", first, self._beside(each, first))
        return first

    def update(self, overflowed: TensorBase, growth: Growth) -> None:
        state = self.state(overflowed._cell.device)
        new = record(self._kind, _updated, growth, *state, self._beside(overflowed, state[0]))
        assign(self._kind, *zip(state, new, strict=True))

    def finish_pass(self, gradients: Sequence[TensorBase]) -> list[TensorBase]:
        """A pass's true gradients. After an overflow they are zeros, which harm no optimizer."""
        self.overflowed = flag = self.check(gradients)
        unscaled = [self.rescaled(x, is_up=False) for x in gradients]
        self.update(flag, Growth())
        return [record(self._kind, _zero_if, self._beside(flag, x), x) for x in unscaled]
