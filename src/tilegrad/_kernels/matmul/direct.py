"""A GPU main loop without local memory, for GPUs on which that is ordinary memory (Arm's Mali).

Each thread computes a 4x4 block of C from 4x4 blocks of A and B, which it reads through the cache
as vectors along whichever axis is contiguous. Threads never meet, so each row of blocks has its
own slot for column totals.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._kernels.machine import Machine, ceil_div
from tilegrad._kernels.matmul.epilogue import Epilogue, TiledPlan, split_choices
from tilegrad._kernels.matmul.problem import Product
from tilegrad._kernels.matmul.simt import RUN, finish_block


@dataclass(frozen=True)
class Patch:
    """A group's share of C."""

    m: int
    n: int
    k: int = RUN

    @property
    def threads(self) -> int:
        return self.m * self.n // (RUN * RUN)


PATCHES = Patch(32, 32), Patch(64, 16), Patch(16, 64), Patch(16, 16), Patch(4, 4)


def plans(product: Product, machine: Machine) -> list["DirectPlan"]:
    return [
        DirectPlan(product, patch, splits, machine)
        for patch in PATCHES
        if patch.threads <= machine.threads
        for splits in split_choices(product, 16 * RUN, 16 * machine.units)
    ]


def _block(read: Callable[[tl.Index, tl.Index], tl.Value], *, along_k: bool) -> list[tl.Value]:
    """For each of four steps of k, the vector of four positions."""
    if not along_k:
        return [read(tl.lane(RUN), tl.Index(k)) for k in range(RUN)]
    lines = [read(tl.Index(position), tl.lane(RUN)) for position in range(RUN)]
    return [tl.pack([line[k] for line in lines]) for k in range(RUN)]


@dataclass(frozen=True)
class DirectPlan(TiledPlan[Patch]):
    @property
    def slots(self) -> int:
        return ceil_div(self.product.m, RUN)

    def cycles(self) -> float:
        patch, machine = self.tile, self.machine
        feeding = 16 * (1 / patch.m + 1 / patch.n)
        step = max(patch.threads, 16) * RUN**3 / machine.multipliers * (2 + feeding)
        return self.split_cycles() + sum(
            waves * (self.steps * max(groups * step, 400) + 1000)
            for waves, groups in self.waves(16)
        )

    def kernels(self, epilogue: Epilogue) -> list[tl.Kernel]:
        product, patch = self.product, self.tile
        with tl.kernel(product.name, math.prod(self.grid), patch.threads) as kernel:
            down, across = divmod(tl.thread_index(), patch.n // RUN)
            own = self.place_group()[1].moved(down * RUN, across * RUN)
            sums = [tl.zeros(RUN, "sum") for _ in range(RUN)]
            if product.k:
                with tl.loop("step", self.steps) as step:
                    first = (own.split * self.steps + step) * RUN

                    def read_a(m: tl.Index, k: tl.Index) -> tl.Value:
                        place = product.locate_a(own.group, own.row + m, first + k)
                        return tl.load(product.a.buffer, *place)

                    def read_b(n: tl.Index, k: tl.Index) -> tl.Value:
                        place = product.locate_b(own.group, own.column + n, first + k)
                        return tl.load(product.b.buffer, *place)

                    a = _block(read_a, along_k=not product.transposed)
                    for column, row in zip(
                        a, _block(read_b, along_k=product.b_along_k), strict=True
                    ):
                        for number, total in enumerate(sums):
                            total.set(tl.fma(column[number], row, total.get()))
            rows, block = [tl.Index(row) for row in range(RUN)], [[total] for total in sums]
            for columns, running in finish_block(epilogue, own, rows, [tl.ZERO], block):
                if epilogue.totals.fields:
                    with tl.when(own.row < product.m):
                        epilogue.saver(own.row // RUN, own)(columns, running.get())
        kernel.operations = product.operations
        return [kernel]
