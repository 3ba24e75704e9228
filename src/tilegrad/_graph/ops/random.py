"""Random numbers by Philox 2x32 (Salmon et al., 2011), whose counter is an element's position."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import Node, Op

MULTIPLIER, KEY_STEP, ROUNDS = 0xD256D193, 0x9E3779B9, 10
MATRIX_STEP, _WORD = 0x85EBCA6B, 0xFFFFFFFF
RandomKind = Literal["uniform", "normal", "scores"]


def philox(key: Any, position: Any, draw: int) -> tuple[Any, Any]:
    left = np.asarray(position & _WORD, np.uint64)
    right = np.full_like(left, draw & _WORD)
    for round_ in range(ROUNDS):
        product = left * np.uint64(MULTIPLIER)
        round_key = np.asarray((key + round_ * KEY_STEP) & _WORD, np.uint64)
        left, right = (product >> np.uint64(32)) ^ round_key ^ right, product & np.uint64(_WORD)
    return left, right


def square_of(row: Any, column: Any) -> tuple[Any, Any, Any]:
    """The two halves of a score's counter, and which quarter of its bits the score gets.

    A counter for each score would take longer than the rest of attention. So four share one, if
    they lie 8 apart in a square of 16: tensor cores give all four to one thread, whether it holds
    queries or keys. Each matrix has a stream of its own.
    """
    down, across = (x // 16 * 8 + x % 8 for x in (row, column))
    return down, across, row // 8 % 2 * 2 + column // 8 % 2


@dataclass(frozen=True)
class Random(Op):
    """Draw number `counter + draw` of the stream `key`, given the int32 input [key, counter].

    Those for attention's "scores" are uniform, but have only 16 bits: see `square_of`.
    """

    draw: int
    kind: RandomKind

    def reference(self, node: Node, *inputs: Array) -> Any:
        """A word's top 24 bits make a uniform number, and Box and Muller's method a normal one."""
        (key, counter), positions = map(int, inputs[0]), np.arange(node.size).reshape(node.shape)
        draw = counter + self.draw
        if self.kind == "scores":
            matrix, row, column = np.unravel_index(positions, (node.size, *node.shape[-2:]))
            down, across, share = square_of(row, column)
            words = philox(key + matrix * MATRIX_STEP, (down << 16) + across, draw)
            word = np.where(share < 2, *words).astype(np.int64)
            return ((word >> share % 2 * 16) % 2**16 + 0.5) / 2**16
        first, second = (x // 256 / 2**24 for x in philox(key, positions, draw))
        if self.kind == "uniform":
            return first
        return np.sqrt(-2 * np.log(1 - first)) * np.cos(2 * np.pi * second)
