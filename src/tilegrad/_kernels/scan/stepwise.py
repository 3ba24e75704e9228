"""A recurrence as one launch for each step: an ordinary product, with the cell as its epilogue.

    row[t] = step(row[t - 1] @ weights + bias, row[t - 1], given[t])

This spreads wide weights over the whole GPU without any group waiting for another, so it needs no
cooperative launch. The launches are counted out in advance, so all sequences must be equally long.

A unit's gates are neighbouring columns, which puts them in one vector of the epilogue. Each step
leaves its number and the next one's left operand in a `_Handover`. There are two, which swap roles
from launch to launch, so all steps run the same code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilegrad import _lang as tl
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast
from tilegrad._graph.precision import Precision
from tilegrad._kernels.accumulators import Totals
from tilegrad._kernels.fused import Element, Store
from tilegrad._kernels.machine import Machine, ceil_div, power_of_two_above, round_up
from tilegrad._kernels.matmul.epilogue import Epilogue, MatmulPlan, Site
from tilegrad._kernels.matmul.problem import Axes, Matrix, Product, Windows
from tilegrad._kernels.scan.scanner import Scanner, ScanProblem

LEAST_WEIGHTS = 1 << 17
"""A multiprocessor reads fewer than these in less time than a launch takes."""
MOST_STEPS = 2048


def suits(problem: ScanProblem, machine: Machine) -> bool:
    is_wide = problem.multiplied * problem.gates * problem.hidden**2 >= LEAST_WEIGHTS
    return machine.gpu and is_wide and 0 < (problem.length or 0) <= MOST_STEPS


class _Handover(NamedTuple):
    rows: tl.Buffer
    step: tl.Buffer


@dataclass(frozen=True)
class StepwisePlan:
    """`plans` gives the target's main loops, which multiply in `precision`."""

    problem: ScanProblem
    precision: Precision
    machine: Machine
    plans: Callable[[Product], Sequence[MatmulPlan]] = field(compare=False)
    width = 8

    @property
    def units(self) -> int:
        return round_up(self.problem.hidden, self.width)

    @property
    def gates(self) -> int:
        return power_of_two_above(self.problem.gates)

    @property
    def k(self) -> int:
        return self.problem.multiplied * self.units

    def arranged(self, weights: Node) -> Node:
        """As [fields, units, units, gates]."""
        shape = self.problem.multiplied, self.units, self.gates, self.units
        turned = ops.permute(ops.pad(weights, (0, 0, 0, 0), shape), (0, 1, 3, 2))
        rounded = cast(turned, self.precision.operands)
        return rounded.over([rounded], ops.Relayout((0, 1, 2, 3)))

    def kernels(self, scanner: Scanner) -> list[tl.Kernel]:
        size = self.problem.count * self.k
        even, odd = (
            _Handover(
                tl.Buffer(self.precision.operands, size, "rows"), tl.Buffer(DType.int32, 1, "step")
            )
            for _ in range(2)
        )
        product = self._product(scanner, even.rows)
        plan = min((x for x in self.plans(product) if x.fuses), key=lambda x: x.cycles())
        (step,) = plan.kernels(_Cell(self, scanner, product, even, odd))
        same = {each: each for each in step.buffers}
        swapped = same | dict(zip(even + odd, odd + even, strict=True))
        turns = range(1, self.problem.length or 0)
        later = [tl.rebound(step, swapped if turn % 2 else same) for turn in turns]
        return [self._first(scanner, even, odd), step, *later]

    def _product(self, scanner: Scanner, rows: tl.Buffer) -> Product:
        n, alone, weights = self.units * self.gates, Axes((), ()), scanner.weights_view
        shape, strides = (self.problem.count, self.k, 1, 1), (self.k, 1, 0, 0)
        return Product(
            name=scanner.name,
            a=Windows(buffer=rows, offset=0, groups=alone, shape=shape, strides=strides),
            b=Matrix(
                buffer=weights.buffer,
                offset=weights.offset,
                groups=alone,
                rows=Axes((self.k,), (n,)),
                columns=Axes((n,), (1,)),
            ),
            transposed=False,
            precision=self.precision,
            dtype=DType.float32,
            place=lambda _, row, column: (row, column),
            batch=True,
            may_split=False,
            epilogue_reads=4 * scanner.given.shape[1] // self.gates,
            epilogue_writes=4 * scanner.fields // self.gates,
        )

    def _first(self, scanner: Scanner, even: _Handover, odd: _Handover) -> tl.Kernel:
        """Stores the initial rows. It fills both handovers, which so live until the last step."""
        size, threads = self.problem.count * self.units, self.machine.threads
        with tl.kernel("begin_scan", ceil_div(size, threads), threads) as kernel:
            position = tl.group_index() * threads + tl.thread_index()
            with tl.when(position < size):
                number, unit = divmod(tl.minimum(position, size - 1), self.units)
                values = scanner.initial_row(number, unit)
                scanner.store_row(number + scanner.rows, unit, values)
                for handover in even, odd:
                    Element(self.stores(handover, tl.ZERO, number, unit, values)).store()
        return kernel

    def stores(
        self,
        handover: _Handover,
        step: tl.Index,
        number: tl.Index,
        unit: tl.Index,
        values: Sequence[tl.Value],
    ) -> list[Store]:
        """What hands a sequence's units over to `step`."""
        first = number * self.k + unit
        fields = enumerate(values[: self.problem.multiplied])
        return [
            *((handover.rows, first + n * self.units, value, True) for n, value in fields),
            (handover.step, tl.ZERO, step.value().to(tl.Type.I32), first.at_lane(0).equals(0)),
        ]


class _Cell(Epilogue):
    def __init__(
        self,
        plan: StepwisePlan,
        scanner: Scanner,
        product: Product,
        taken: _Handover,
        given: _Handover,
    ) -> None:
        self.plan, self.scanner, self.taken, self.given = plan, scanner, taken, given
        self.product, self.dtype, self.totals = product, DType.float32, Totals([])
        self.least_lanes = plan.gates

    def evaluate(self, site: Site, value: tl.Value, guard: tl.Condition = True) -> Element:
        """Outside the product, it works on the last sequence or the last units."""
        plan, scanner = self.plan, self.scanner
        lanes = value.lanes // plan.gates
        first = tl.minimum(site.column.at_lane(0) // value.lanes, plan.units // lanes - 1)
        unit, sequence = first * lanes + tl.lane(lanes), scanner.sequence(site.row)
        step = tl.symbol(tl.load(self.taken.step, 0), scanner.rows)
        _, row, before = sequence.rows_at(step, reverse=scanner.scan.reverse)
        sums = [
            tl.shuffle([value], range(gate, value.lanes, plan.gates)) + bias
            for gate, bias in enumerate(scanner.biases(unit))
        ]
        values = scanner.advance(sums, row, before, unit)
        stores = scanner.row_stores(row, unit, values)
        return Element(stores + plan.stores(self.given, step + 1, sequence.number, unit, values))
