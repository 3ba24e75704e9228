"""Which samples make up each batch, and how each is augmented.

A batch is an array of picks, one to a row: the index of a sample, and three random numbers that
decide how it is shifted and flipped. Picks depend only on the seed, the epoch and their position.
So an epoch can resume at any batch, and each rank can take its own part of a batch.
"""

from collections.abc import Sequence

import numpy as np

from tilegrad._graph.dtypes import Array

DRAWS, DRAW_RANGE = 3, 1 << 16


def batch_sizes(samples: int, size: int) -> list[int]:
    """An epoch's batch sizes. A lone last sample joins the batch before it, for batch norm."""
    whole, rest = divmod(samples, size)
    if whole and rest == 1:
        return [size] * (whole - 1) + [size + 1]
    return [size] * whole + ([rest] if rest else [])


def shuffled(samples: int, sizes: Sequence[int], seed: int, epoch: int) -> list[Array]:
    """An epoch's batches. If they need more samples than there are, the first ones come again."""
    random, length = np.random.default_rng([seed, epoch]), sum(sizes)
    picks = np.empty((length, 1 + DRAWS), np.int32)
    picks[:, 0] = np.resize(random.permutation(samples), length)
    picks[:, 1:] = random.integers(DRAW_RANGE, size=(length, DRAWS), dtype=np.uint16)
    return np.split(picks, np.cumsum(sizes[:-1], dtype=int))


def in_order(sizes: Sequence[int]) -> list[Array]:
    picks = np.zeros((sum(sizes), 1 + DRAWS), np.int32)
    picks[:, 0] = np.arange(len(picks))
    return np.split(picks, np.cumsum(sizes[:-1], dtype=int))


def uniforms(picks: Array, count: int) -> Array:
    """`count` numbers from 0 to 1 for each pick, by SplitMix64 from its own random numbers."""
    seeds = picks[:, 1 : 1 + DRAWS].astype(np.int64) @ DRAW_RANGE ** np.arange(DRAWS)
    steps = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = seeds.astype(np.uint64)[:, None] + steps
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        state = (state ^ state >> shift) * np.uint64(factor)
    return np.asarray(((state ^ state >> 31) >> 11) / 2**53)
