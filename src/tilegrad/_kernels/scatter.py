"""out[row] = the sum of values[i] over all i with indices[i] = row: an embedding's gradient.

First the positions i are sorted by row. That needs only the indices, so it runs beside the forward
pass. Then each row gathers its own terms, in a fixed order and without atomics, inside whichever
kernel reads the gradient.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._kernels.machine import Machine, ceil_div
from tilegrad._lang import maths


@dataclass(frozen=True)
class SortByRow(ops.Op):
    """indices [count] to int32 [rows + 1 + 3 * count].

    These are: where each row's positions start, and the last row's end; the sorted positions; and
    room for the kernel to work in.
    """

    rows: int


@dataclass(frozen=True)
class SumRows(ops.Op):
    """(values [count, width], the result of SortByRow) to [rows, width].

    So many of a row's `loads` are on their way at once.
    """

    loads: int


def sum_row(
    row: tl.Index,
    shape: tuple[int, int],
    entry: Callable[[tl.Index], tl.Value],
    term: Callable[[tl.Index], tl.Value],
    total: tl.Variable,
    loads: int,
) -> tl.Value:
    """`shape` is (rows, count). `entry` reads the sorted table, and `term` a row of the values.

    The terms are added to `total`.
    """
    rows, count = shape
    start, stop = (tl.symbol(entry(row + each), count + 1) for each in range(2))
    with tl.loop("term", stop, start=start, unroll=loads) as place:
        total.set(total.get() + term(tl.symbol(entry(place + rows + 1), count)))
    return total.get()


def _zero() -> tl.Value:
    return tl.literal(0, tl.Type.I32)


class Sort:
    """`index(i, guard)` reads indices[i]."""

    def __init__(
        self, rows: int, index: Callable[[tl.Index, tl.Condition], tl.Value], out: tl.Buffer
    ) -> None:
        self.rows, self.index, self.out = rows, index, out
        self.count = (out.size - rows - 1) // 3

    def kernel(self, machine: Machine) -> tl.Kernel:
        groups = ceil_div(self.rows + 1, machine.threads) if machine.gpu else 1
        with tl.kernel("sort_by_row", groups, machine.threads) as kernel:
            if machine.gpu:
                self._on_gpu(machine.threads)
            else:
                self._on_cpu()
        return kernel

    def _row(self, position: tl.Index, guard: tl.Condition = True) -> tl.Index:
        return tl.symbol(maths.clamp(self.index(position, guard), 0, self.rows - 1), self.rows)

    def _put(self, area: int, place: tl.Value, position: tl.Index) -> None:
        offset = tl.symbol(place, self.count) + self.rows + 1 + area * self.count
        tl.store(self.out, offset, position.value().to(tl.Type.I32))

    def _on_cpu(self) -> None:
        """A counting sort. Each row's entry is first its end, and steps back as the row fills."""
        out = self.out
        with tl.loop("row", self.rows + 1) as row:
            tl.store(out, row, _zero())
        with tl.loop("position", self.count) as position:
            tl.store(out, self._row(position), tl.load(out, self._row(position)) + 1)
        with tl.loop("row", self.rows) as row:
            tl.store(out, row + 1, tl.load(out, row + 1) + tl.load(out, row))
        with tl.loop("turn", self.count) as turn:
            position = self.count - 1 - turn
            place = tl.load(out, self._row(position)) - 1
            tl.store(out, self._row(position), place)
            self._put(0, place, position)

    def _on_gpu(self, threads: int) -> None:
        """A group owns a row for each thread. It collects their positions, then deals them out."""
        thread, first = tl.thread_index(), tl.group_index() * threads
        shared = tl.local(DType.int32, 2 * threads, "shared")

        tl.comment("Count the positions of earlier groups, and of this one")
        earlier, own = tl.Variable(_zero(), "earlier"), tl.Variable(_zero(), "own")
        for _, exists, row in self._scan(threads):
            earlier.set(earlier.get() + _count(exists, row < first))
            own.set(own.get() + _count(exists, (row - first).within(threads)))
        tl.store(shared, thread * 2 + tl.lane(2), tl.pack([earlier.get(), own.get()]))
        tl.barrier()
        base, size, ahead = (tl.Variable(_zero(), name) for name in ("base", "size", "ahead"))
        with tl.loop("other", threads, unroll=16) as other:
            theirs = tl.load(shared, other * 2 + tl.lane(2))
            base.set(base.get() + theirs[0])
            size.set(size.get() + theirs[1])
            ahead.set(ahead.get() + _count(other < thread) * theirs[1])

        tl.comment("Collect")
        place = tl.Variable(base.get() + ahead.get(), "place")
        for position, exists, row in self._scan(threads):
            with tl.when(tl.all_of(exists, (row - first).within(threads))):
                self._put(1, place.get(), position)
                self._put(2, place.get(), row)
                place.set(place.get() + 1)

        tl.comment("Deal")
        collected = tl.symbol(base.get(), self.count + 1), tl.symbol(size.get(), self.count + 1)
        place.set(base.get())
        for _, row in self._recall(*collected, shared):
            place.set(place.get() + _count(row < first + thread))
        tl.store(self.out, first + thread, place.get(), first + thread < self.rows + 1)
        for position, row in self._recall(*collected, shared):
            with tl.when((row - first - thread).equals(0)):
                self._put(0, place.get(), position)
                place.set(place.get() + 1)

    def _scan(self, threads: int) -> Iterator[tuple[tl.Index, tl.Condition, tl.Index]]:
        """Loop over (position, whether it exists, its row) for this thread, many loads at once."""
        together = min(16, ceil_div(self.count, threads))
        with tl.loop("turn", ceil_div(self.count, threads * together)) as turn:
            start = turn * (together * threads) + tl.thread_index()
            positions = [start + each * threads for each in range(together)]
            yield from [(x, x < self.count, self._row(x, x < self.count)) for x in positions]

    def _recall(
        self, start: tl.Index, size: tl.Index, shared: tl.Buffer
    ) -> Iterator[tuple[tl.Index, tl.Index]]:
        """Every thread loops over all the collected (position, row), passed through `shared`."""
        threads, thread = shared.size // 2, tl.thread_index()
        with tl.loop("batch", (size + (threads - 1)) // threads) as batch:
            tl.barrier()
            own = batch * threads + thread
            places = [start + own + self.rows + 1 + area * self.count for area in (1, 2)]
            pair = tl.pack([tl.load(self.out, each, own < size) for each in places])
            tl.store(shared, thread * 2 + tl.lane(2), pair)
            tl.barrier()
            with tl.loop("each", tl.minimum(size - batch * threads, threads), unroll=8) as each:
                pair = tl.load(shared, each * 2 + tl.lane(2))
                yield tl.symbol(pair[0], self.count), tl.symbol(pair[1], self.rows)


def _count(*conditions: tl.Condition) -> tl.Value:
    return tl.literal(tl.all_of(*conditions), tl.Type.BOOL).to(tl.Type.I32)
