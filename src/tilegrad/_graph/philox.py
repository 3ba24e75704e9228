"""The constants of Philox 2x32, and its NumPy form for the reference."""

from typing import Any

import numpy as np

MULTIPLIER, KEY_STEP, ROUNDS = 0xD256D193, 0x9E3779B9, 10
_WORD = 0xFFFFFFFF


def words(key: int, position: Any, draw: int) -> tuple[Any, Any]:
    left = np.asarray(position, np.uint64)
    right = np.full_like(left, draw & _WORD)
    for round_ in range(ROUNDS):
        product = left * np.uint64(MULTIPLIER)
        round_key = np.uint64((key + round_ * KEY_STEP) & _WORD)
        left, right = (product >> np.uint64(32)) ^ round_key ^ right, product & np.uint64(_WORD)
    return left, right
