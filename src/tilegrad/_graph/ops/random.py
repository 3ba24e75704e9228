"""Random numbers by Philox 2x32 (Salmon et al., 2011), whose counter is an element's position."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import Node, Op

MULTIPLIER, KEY_STEP, ROUNDS = 0xD256D193, 0x9E3779B9, 10
_WORD = 0xFFFFFFFF


def philox(key: int, position: Any, draw: int) -> tuple[Any, Any]:
    left = np.asarray(position, np.uint64)
    right = np.full_like(left, draw & _WORD)
    for round_ in range(ROUNDS):
        product = left * np.uint64(MULTIPLIER)
        round_key = np.uint64((key + round_ * KEY_STEP) & _WORD)
        left, right = (product >> np.uint64(32)) ^ round_key ^ right, product & np.uint64(_WORD)
    return left, right


@dataclass(frozen=True)
class Random(Op):
    """Draw number `counter + draw` of the stream `key`, given the int32 input [key, counter]."""

    draw: int
    normal: bool

    def reference(self, node: Node, *inputs: Array) -> Any:
        """A word's top 24 bits make a uniform number, and Box and Muller's method a normal one."""
        (key, counter), positions = map(int, inputs[0]), np.arange(node.size).reshape(node.shape)
        first, second = (x // 256 / 2**24 for x in philox(key, positions, counter + self.draw))
        if not self.normal:
            return first
        return np.sqrt(-2 * np.log(1 - first)) * np.cos(2 * np.pi * second)
