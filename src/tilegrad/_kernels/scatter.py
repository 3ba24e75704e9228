"""out[row] = the sum of values[i] over all i with indices[i] = row: an embedding's gradient.

Each group owns a band of rows and searches all the indices for them. So every element has one
writer, who adds in a fixed order, and there are no atomics.
"""

import math

from tilegrad import _lang as tl
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._kernels.machine import Machine, ceil_div, power_of_two_above
from tilegrad._kernels.pointwise import Evaluator
from tilegrad._lang import maths


class Scatter:
    def __init__(self, node: Node, evaluator: Evaluator, out: tl.Buffer, machine: Machine) -> None:
        self.values, self.indices = node.inputs
        self.rows, self.width = node.shape
        self.evaluator, self.out, self.machine = evaluator, out, machine
        self.lanes = math.gcd(self.width, machine.lanes)
        self.vectors = self.width // self.lanes
        self.band = ceil_div(self.rows, machine.units * (2 if machine.gpu else 4))

    def kernel(self) -> tl.Kernel:
        with tl.kernel(
            "scatter_add", ceil_div(self.rows, self.band), self.machine.threads
        ) as kernel:
            first = tl.group_index() * self.band
            (self._on_gpu if self.machine.gpu else self._on_cpu)(first)
        return kernel

    def _row(self, token: tl.Index, guard: tl.Condition = True) -> tl.Index:
        row = maths.clamp(self.evaluator.at(self.indices, (token,), guard), 0, self.rows - 1)
        return tl.symbol(row.to(tl.Type.INDEX), self.rows)

    def _column(self, vector: tl.Index) -> tl.Index:
        return vector * self.lanes + tl.lane(self.lanes)

    def _clear(self, row: tl.Index, vector: tl.Index) -> None:
        tl.store(self.out, row * self.width + self._column(vector), tl.literal(0, tl.Type.F32))

    def _add(self, token: tl.Index, row: tl.Index, vector: tl.Index) -> None:
        column = self._column(vector)
        total = tl.load(self.out, row * self.width + column)
        total += self.evaluator.at(self.values, (token, column))
        tl.store(self.out, row * self.width + column, total)

    def _on_cpu(self, first: tl.Index) -> None:
        with tl.loop("row", tl.least(first + self.band, self.rows), start=first) as row:
            with tl.loop("vector", self.vectors) as vector:
                self._clear(row, vector)
        with tl.loop("token", self.indices.size) as token:
            row = self._row(token)
            with (
                tl.when((row - first).within(self.band)),
                tl.loop("vector", self.vectors) as vector,
            ):
                self._add(token, row, vector)

    def _on_gpu(self, first: tl.Index) -> None:
        """The group forms crews, each as wide as a row, that share out the band's rows.

        In a round, every thread looks at 32 tokens and marks, in one word for each crew, those
        that are the crew's. Then each crew walks its marks.
        """
        threads, thread, tokens = self.machine.threads, tl.thread_index(), self.indices.size
        crew_size = min(threads, max(32, power_of_two_above(self.vectors)))
        crew, member = divmod(thread, crew_size)
        crews = threads // crew_size
        marks = tl.local(DType.int32, crews * threads, "marks")

        with tl.loop("row", self.band, start=crew, step=crews) as own:
            with tl.when(first + own < self.rows):
                with tl.loop("vector", self.vectors, start=member, step=crew_size) as vector:
                    self._clear(first + own, vector)
        with tl.loop("round", ceil_div(tokens, 32 * threads)) as round_:
            for each in range(crews):
                tl.store(marks, thread + each * threads, tl.literal(0, tl.Type.I32))
            with tl.loop("batch", min(4, ceil_div(tokens, 8 * threads))) as batch:
                bits = [batch * 8 + bit for bit in range(8)]
                seen = [(round_ * 32 + bit) * threads + thread for bit in bits]
                found = [self._row(token, token < tokens) - first for token in seen]
                for bit, token, own in zip(bits, seen, found, strict=True):
                    with tl.when(tl.all_of(token < tokens, own.within(self.band))):
                        word = own % crews * threads + thread
                        mark = tl.literal(1, tl.Type.U32) << bit.value().to(tl.Type.U32)
                        tl.store(marks, word, tl.load(marks, word) | mark.to(tl.Type.I32))
            tl.barrier()
            with tl.loop("looker", threads, unroll=2) as looker:
                word_marks = tl.load(marks, crew * threads + looker).to(tl.Type.U32)
                left = tl.Variable(word_marks, "left")
                count = tl.compute("count_ones", word_marks).to(tl.Type.INDEX)
                with tl.loop("mark", tl.symbol(count, 33)):
                    top = 31 - tl.compute("leading_zeros", left.get())
                    left.set(left.get() ^ (tl.literal(1, tl.Type.U32) << top))
                    token = (round_ * 32 + tl.symbol(top.to(tl.Type.INDEX), 32)) * threads + looker
                    row = self._row(token)
                    with tl.loop("vector", self.vectors, start=member, step=crew_size) as vector:
                        self._add(token, row, vector)
            tl.barrier()
