"""A recurrence whose weights stay in shared memory, spread over a team of multiprocessors.

    row[t] = step(row[t - 1] @ weights + bias, row[t - 1], given[t])

A team takes 16 sequences from start to end. Each member has a few columns of every gate, and keeps
its states in registers. At each step it

    waits until the whole team has published the row before,
    multiplies that by its weights, with the sum over k split among its warps,
    adds up the warps' sums, applies the cell, and publishes its columns of the new row.

Rows are published in two alternating buffers, and counted in global memory. The launch is
cooperative, so every member is sure to be running while the others wait for it.
"""

import functools
import math
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._backends.cuda import ptx
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._kernels.machine import Machine, ceil_div, round_up
from tilegrad._kernels.scan.scanner import Scanner, ScanProblem, in_blocks
from tilegrad._lang import maths

ROWS, WARPS, THREADS = 16, 8, 256
LEAST_HIDDEN = 64
"""With fewer units, one multiprocessor reads all the weights sooner than a team can meet."""


@dataclass(frozen=True)
class TeamScanPlan:
    """A member has `columns` of each gate. Without `mma`, it multiplies in float32."""

    problem: ScanProblem
    mma: ptx.Mma | None
    columns: int
    machine: Machine
    width = 32

    @property
    def dtype(self) -> DType:
        return self.mma.dtype if self.mma else DType.float32

    @property
    def padded(self) -> int:
        return round_up(self.problem.hidden, self.width)

    @property
    def members(self) -> int:
        return self.padded // self.columns

    @property
    def k(self) -> int:
        return self.problem.multiplied * self.padded

    @property
    def n(self) -> int:
        return self.problem.gates * self.columns

    @property
    def pitch(self) -> int:
        """Of the warps' sums. It puts the rows that a warp writes at once on different banks."""
        return self.n + 8 if self.n % 16 == 0 else self.n

    @property
    def local_bytes(self) -> int:
        return self.k * self.n * self.dtype.itemsize + 4 * WARPS * ROWS * self.pitch + 256

    @property
    def tiles(self) -> int:
        return ceil_div(self.problem.count, ROWS)

    @property
    def residents(self) -> int:
        is_crowded = self.tiles * self.members > self.machine.units
        return 2 if is_crowded and 2 * self.local_bytes + 1024 <= self.machine.local_bytes else 1

    @property
    def teams(self) -> int:
        return min(self.tiles, self.residents * self.machine.units // self.members)

    def arranged(self, weights: Node) -> Node:
        return in_blocks(weights, self.width)

    def kernels(self, scanner: Scanner) -> list[tl.Kernel]:
        arrivals = tl.Buffer(DType.int32, self.tiles, "arrivals")
        with tl.kernel("clear_scan", ceil_div(self.tiles, THREADS), THREADS) as clear:
            tile = tl.group_index() * THREADS + tl.thread_index()
            tl.store(arrivals, tile, tl.literal(0, tl.Type.I32), tile < self.tiles)
        groups = self.teams * self.members
        with tl.kernel(scanner.name, groups, THREADS, residents=self.residents) as kernel:
            team, number = divmod(tl.group_index(), self.members)
            member = _Member(self, scanner, number, arrivals)
            with tl.loop("turn", (self.tiles + self.teams - 1 - team) // self.teams) as turn:
                member.scan(tl.minimum(turn * self.teams + team, self.tiles - 1))
        kernel.operations, kernel.cooperative = scanner.operations, True
        return [clear, kernel]


def scan_plan(problem: ScanProblem, mma: ptx.Mma | None, machine: Machine) -> TeamScanPlan | None:
    """There is none if the weights do not fit in the card's shared memory."""
    plans = [TeamScanPlan(problem, mma, columns, machine) for columns in (16, 8)]
    if plans[1].tiles * plans[1].members <= machine.units:
        plans.reverse()
    fitting = (x for x in plans if x.local_bytes <= machine.local_bytes and x.teams)
    return next(fitting, None) if problem.hidden >= LEAST_HIDDEN else None


class _Member:
    """A warp's lanes hold its sums as `mma.sync` does: rows `down` and 8 more, columns in pairs."""

    def __init__(
        self, plan: TeamScanPlan, scanner: Scanner, number: tl.Index, arrivals: tl.Buffer
    ) -> None:
        self.plan, self.scanner, self.arrivals = plan, scanner, arrivals
        self.left = number * plan.columns
        self.published = tl.Buffer(plan.dtype, plan.tiles * 2 * ROWS * plan.k, "published")
        self.weights = tl.local(plan.dtype, plan.k * plan.n, "weights")
        self.table = tl.local(DType.float32, WARPS * ROWS * plan.pitch, "sums")
        self.warp, self.lane = divmod(tl.thread_index(), 32)
        self.down, self.pair = divmod(self.lane, 4)
        self.chunk = 32 if plan.mma else 4
        chunks = plan.k // self.chunk
        self.warps = max(n for n in range(1, WARPS + 1) if chunks % n == 0)
        self.share = chunks // self.warps
        self._load_weights()

    def _load_weights(self) -> None:
        """They lie as [k / chunk][n][chunk], so that 16 bytes are a lane's next operands."""
        plan, problem = self.plan, self.plan.problem
        with tl.loop("weight", plan.k * plan.n // THREADS, unroll=8) as turn:
            k, n = divmod(turn * THREADS + tl.thread_index(), plan.n)
            (field, unit), (gate, column) = divmod(k, plan.padded), divmod(n, plan.columns)
            block, column = divmod(self.left + column, plan.width)
            at, inside = (block, field, unit, gate, column), unit < problem.hidden
            weight = tl.where(inside, self.scanner.inputs.at(self.scanner.weights, at, inside), 0)
            chunk, rest = divmod(k, self.chunk)
            tl.store(self.weights, (chunk * plan.n + n) * self.chunk + rest, weight)

    def scan(self, tile: tl.Index) -> None:
        plan, scanner = self.plan, self.scanner
        slot, own = divmod(tl.thread_index() % (ROWS * plan.columns), plan.columns)
        has_cell, column = tl.thread_index() < ROWS * plan.columns, self.left + own
        sequence = scanner.sequence(tile * ROWS + slot)
        lengths = (scanner.sequence(tile * ROWS + n).length for n in range(ROWS))
        longest = tl.symbol(functools.reduce(maths.maximum, lengths), scanner.rows + 1)
        biases = scanner.biases(column)
        states = [tl.Variable(x, "state") for x in scanner.initial_row(sequence.number, column)]

        def publish(step: tl.Index) -> None:
            first = ((tile * 2 + step % 2) * ROWS + slot) * plan.k + column
            for field, state in enumerate(states[: plan.problem.multiplied]):
                tl.store(self.published, first + field * plan.padded, state.get(), has_cell)
            tl.barrier()
            with tl.when(tl.thread_index().equals(0)):
                ptx.count_arrival((self.arrivals, tile))

        def store(row: tl.Index, wanted: tl.Condition) -> None:
            with tl.when(tl.all_of(has_cell, wanted)):
                scanner.store_row(row, column, [state.get() for state in states])

        publish(tl.ZERO)
        store(sequence.number + scanner.rows, sequence.exists)
        with tl.loop("step", longest) as step:
            running, row, _ = sequence.rows_at(step, reverse=scanner.scan.reverse)
            given = scanner.given_row(row, column)
            with tl.when(tl.thread_index().equals(0)):
                ptx.wait_for_arrivals((self.arrivals, tile), (step + 1) * plan.members)
            tl.barrier()
            with tl.when(self.warp < self.warps):
                self._multiply((tile * 2 + step % 2) * ROWS * plan.k)
            tl.barrier()
            sums = [
                sum(
                    (self._sum(n, slot, gate * plan.columns + own) for n in range(self.warps)), bias
                )
                for gate, bias in enumerate(biases)
            ]
            following = scanner.apply_cell(sums, [state.get() for state in states], given)
            for state, value in zip(states, following, strict=True):
                state.set(value)
            publish(step + 1)
            store(row, running)

    def _sum(self, warp: int, row: tl.Index, column: tl.Index) -> tl.Value:
        return tl.load(self.table, (warp * ROWS + row) * self.plan.pitch + column)

    def _multiply(self, first: tl.Index) -> None:
        """The warp's share of the sum, from the rows published at `first`, into the table."""
        plan = self.plan
        sums = [tl.zeros(4, "sum") for _ in range(plan.n // 8)]
        together = math.gcd(self.share, 8)
        first += self.down * plan.k + (self.pair * 8 if plan.mma else 0)
        with tl.loop("batch", self.share // together) as batch:
            chunks = [self.warp * self.share + batch * together + n for n in range(together)]
            places = [[first + x * self.chunk + row * plan.k for row in (0, 8)] for x in chunks]
            rows = [[ptx.load_from_l2((self.published, at)) for at in each] for each in places]
            advance = self._on_tensor_cores if plan.mma else self._in_float32
            for chunk, (upper, lower) in zip(chunks, rows, strict=True):
                for number, total in enumerate(sums):
                    advance(total, upper, lower, (chunk * plan.n + 8 * number) * self.chunk)
        for number, total in enumerate(sums):
            for half in range(2):
                row = self.warp * ROWS + self.down + 8 * half
                at = row * plan.pitch + 8 * number + self.pair * 2 + tl.lane(2)
                tl.store(self.table, at, tl.shuffle([total.get()], [2 * half, 2 * half + 1]))

    def _on_tensor_cores(
        self, total: tl.Variable, upper: tl.Value, lower: tl.Value, first: tl.Index
    ) -> None:
        """Both operands take their k in the same shuffled order, which needs no `ldmatrix`."""
        assert self.plan.mma
        weights = ptx.load_words((self.weights, first + self.lane * 8))
        for n in 0, 2:
            left = tl.pack([upper[n], lower[n], upper[n + 1], lower[n + 1]])
            self.plan.mma.multiply(total, left, tl.shuffle([weights], [n, n + 1]))

    def _in_float32(
        self, total: tl.Variable, upper: tl.Value, lower: tl.Value, first: tl.Index
    ) -> None:
        a, b = (tl.load(self.weights, first + (self.pair * 2 + n) * 4 + tl.lane(4)) for n in (0, 1))
        for k in range(4):
            left = tl.pack([upper[k], upper[k], lower[k], lower[k]]).bits_as(tl.Type.F32)
            total.set(tl.fma(left, tl.pack([a[k], b[k], a[k], b[k]]), total.get()))
