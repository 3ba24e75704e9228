"""The tensor-core kernels' way out: a finished tile passes through shared memory to the epilogue.

Tensor cores leave a row's sums scattered over lanes in pairs. Read back from shared memory, each
thread has 16 consecutive bytes, always of the same columns, whose totals it can keep in registers.
"""

import math
from collections.abc import Callable

from tilegrad import _lang as tl
from tilegrad._kernels.accumulators import Partials, Running
from tilegrad._kernels.matmul.epilogue import Epilogue, Site
from tilegrad._kernels.reduce import Team, merge_across

ROW_PADDING = 8
"""Elements after each row in shared memory, which put eight rows on eight different banks."""


class Sweep:
    """A team's passes over staged tiles of `rows` by `columns`."""

    def __init__(self, epilogue: Epilogue, team: Team, rows: int, columns: int) -> None:
        self.epilogue, self.team, self.rows, self.columns = epilogue, team, rows, columns
        lanes = math.gcd(
            epilogue.product.n,
            epilogue.most_lanes,
            16 // epilogue.dtype.itemsize,
            rows * columns // team.size,
        )
        self.down = team.size // (columns // lanes)
        self.row, vector = divmod(team.member, columns // lanes)
        self.column = vector * lanes + tl.lane(lanes)
        self.running = Running(epilogue.totals, lanes)

    def run(self, staged: tl.Buffer, site: Callable[[tl.Index, tl.Index], Site]) -> None:
        """`site` says where a (row, column) of the tile belongs."""
        turns = self.rows // self.down
        is_narrow = self.column.lanes * staged.dtype.itemsize < 16
        most = (2 if self.epilogue.is_heavy else 4) * (2 if is_narrow else 1)
        together = max(n for n in range(1, most + 1) if turns % n == 0)
        with tl.loop("turn", turns // together) as turn:
            elements = []
            for each in range(together):
                row = (turn * together + each) * self.down + self.row
                value = tl.load(staged, row * (self.columns + ROW_PADDING) + self.column)
                elements.append((site(row, self.column), value))
            self.epilogue.run(elements, self.running)

    def save_totals(self, slot: tl.Index, corner: Site) -> None:
        """The kernel must have finished with all its shared memory."""
        epilogue = self.epilogue
        if epilogue.totals.fields:
            self.team.wait()
            with tl.reusing_local_memory():
                table = Partials(epilogue.totals, self.down, self.columns, local=True)
            table.store(self.row, self.column, self.running.get())
            merge_across(table, epilogue.totals, self.team, epilogue.saver(slot, corner))
