"""Generates OpenCL kernels, and cuts their launches to a size that every driver takes."""

from collections.abc import Sequence

from tilegrad import _lang as tl
from tilegrad._backends.interface import Places, Target
from tilegrad._backends.opencl.printer import OpenClPrinter
from tilegrad._kernels.attention import simt as simt_tiles
from tilegrad._kernels.attention.tiles import TilePlan, TileProblem
from tilegrad._kernels.machine import ceil_div
from tilegrad._kernels.matmul import direct, simt, small_groups
from tilegrad._kernels.matmul.epilogue import MatmulPlan
from tilegrad._kernels.matmul.problem import Product

MOST_GROUPS = 65535
"""Some drivers take no more along one dimension."""

MOST_OPERATIONS_PER_MULTIPLIER = 10**8
"""Half a second at a fifth of the peak at 500 MHz. Display drivers reset a GPU after longer."""


class OpenClTarget(Target):
    def plans(self, product: Product) -> Sequence[MatmulPlan]:
        if small_groups.suits(product):
            return small_groups.plans(product, self.machine)
        if self.machine.fast_local_memory:
            return simt.plans(product, self.machine)
        return direct.plans(product, self.machine)

    def tile_plan(self, job: TileProblem) -> TilePlan | None:
        return simt_tiles.tile_plan(job, self.machine)

    def source(self, kernel: tl.Kernel, places: Places) -> str:
        in_slices, has_fma = len(self.slices(kernel)) > 1, self.machine.has_fma
        return OpenClPrinter(kernel, places, in_slices=in_slices, has_fma=has_fma).source()

    def slices(self, kernel: tl.Kernel) -> list[range]:
        """The groups of each launch that runs the kernel."""
        most = self.machine.units * self.machine.multipliers * MOST_OPERATIONS_PER_MULTIPLIER
        count = max(ceil_div(kernel.groups, MOST_GROUPS), ceil_div(kernel.operations, most))
        groups, size = range(kernel.groups), ceil_div(kernel.groups, count)
        return [groups[first : first + size] for first in groups[::size]]
