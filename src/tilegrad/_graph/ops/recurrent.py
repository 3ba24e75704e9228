"""Recurrent layers: a cell, scanned along each segment of rows, and the scan that is its gradient.

The gradient is a scan in the other direction, whose cell comes from differentiating the first. All
that does not depend on the step before, such as the weights' gradient, is an ordinary product.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilegrad._graph.composite import Composite
from tilegrad._graph.dtypes import Array
from tilegrad._graph.gradients import backward
from tilegrad._graph.node import (
    Gradients,
    Input,
    Node,
    Op,
    RequiresGrad,
    constant,
    reshape,
    sum_over,
    where,
)
from tilegrad._graph.ops.elementwise import apply
from tilegrad._graph.ops.gather import take
from tilegrad._graph.ops.movement import concat, iota, narrow, pad, transposed
from tilegrad._graph.ops.products import bmm
from tilegrad._graph.ops.segments import Segments, by_row
from tilegrad._graph.outputs import MultiOutput, Types, outputs_of
from tilegrad._graph.precision import FLOAT32, Precision
from tilegrad._graph.reference import evaluate

Nodes = Sequence[Node]


@dataclass(frozen=True)
class RecurrentCell:
    """`step(x, z, states)` gives the next states, of which the first is the output.

    For each gate, `x` is the projection of the input, and `z` that of the previous output. If the
    cell `adds` them, and uses only their sum, the two have the same gradient.
    """

    name: str
    gates: int
    states: int
    step: Callable[[Nodes, Nodes, Nodes], Nodes] = field(repr=False)
    adds: bool = True


def _lstm(x: Nodes, z: Nodes, states: Nodes) -> Nodes:
    input_gate, forget_gate, output_gate = (
        apply("sigmoid", x[gate] + z[gate]) for gate in (0, 1, 3)
    )
    c = forget_gate * states[1] + input_gate * apply("tanh", x[2] + z[2])
    return output_gate * apply("tanh", c), c


def _gru(x: Nodes, z: Nodes, states: Nodes) -> Nodes:
    reset, update = (apply("sigmoid", x[gate] + z[gate]) for gate in (0, 1))
    new = apply("tanh", x[2] + reset * z[2])
    return [new + update * (states[0] - new)]


def _tanh(x: Nodes, z: Nodes, states: Nodes) -> Nodes:
    return [apply("tanh", x[0] + z[0])]


def _relu(x: Nodes, z: Nodes, states: Nodes) -> Nodes:
    return [apply("relu", x[0] + z[0])]


LSTM_CELL = RecurrentCell("lstm", 4, 2, _lstm)
GRU_CELL = RecurrentCell("gru", 3, 1, _gru, adds=False)
TANH_CELL = RecurrentCell("tanh", 1, 1, _tanh)
RELU_CELL = RecurrentCell("relu", 1, 1, _relu)


@dataclass(frozen=True)
class _Forward:
    """A row holds the states and, if they are `kept` for the gradient, the gates' `z`."""

    cell: RecurrentCell
    kept: bool

    def __call__(self, sums: Nodes, before: Nodes, given: Nodes) -> Nodes:
        return [*self.cell.step(given, sums, before[: self.cell.states]), *sums[: self._extra]]

    @property
    def _extra(self) -> int:
        return self.cell.gates if self.kept else 0

    @property
    def fields(self) -> int:
        return self.cell.states + self._extra


@dataclass(frozen=True)
class _Backward:
    """A row holds the gradients of `z`, of the states before and, if it differs, of `x`.

    It is given the step's `x`, `z`, the states before, and the gradients of the states after.
    """

    cell: RecurrentCell

    def __call__(self, sums: Nodes, before: Nodes, given: Nodes) -> Nodes:
        gates, count = self.cell.gates, self.cell.states
        inputs = [x.over([x], RequiresGrad(None)) for x in given[:-count]]
        x, z, states = inputs[:gates], inputs[gates : 2 * gates], inputs[2 * gates :]
        seeds = [
            own + carried for own, carried in zip(given[-count:], before[gates:], strict=False)
        ]
        seeds[0] += sums[0]
        terms = [a * b for a, b in zip(self.cell.step(x, z, states), seeds, strict=True)]
        found = backward(sum(terms[1:], terms[0]), constant(1, x[0].shape, x[0].dtype))
        wanted = [*z, *states, *(() if self.cell.adds else x)]
        return [found.get(each, constant(0, each.shape, each.dtype)) for each in wanted]

    @property
    def fields(self) -> int:
        return self.cell.gates * (1 if self.cell.adds else 2) + self.cell.states


@dataclass(frozen=True)
class Scan(Op):
    """Along each segment, row = step(the row before @ weights + bias, the row before, given).

    The inputs are weights [depth, gates, hidden], bias [gates, hidden], given [rows, *, hidden],
    initial [segments, fields, hidden], starts and lengths. The result is [rows + segments, fields,
    hidden]: the initial rows come last, and filler rows are undefined. The product takes the first
    `depth` elements of a row. `step` is elementwise, on lists with a node for each field.
    A target may round the product's operands as `precision` says, and the reference does not.
    """

    step: _Forward | _Backward
    reverse: bool
    precision: Precision

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        raise NotImplementedError(
            "a recurrent layer has no second derivative; for create_graph=True, call nn.RNNCell, "
            "nn.GRUCell or nn.LSTMCell in a loop over the steps"
        )

    def reference(self, node: Node, *inputs: Array) -> Array:
        weights, bias, given, initial, starts, lengths = inputs
        result = np.concatenate([np.zeros((len(given), *initial.shape[1:])), initial])
        for before, start, length in zip(initial, starts, lengths, strict=True):
            rows = range(start, start + length)
            for row in reversed(rows) if self.reverse else rows:
                sums = np.tensordot(before.ravel()[: len(weights)], weights, 1) + bias
                parts = [
                    {Node(Input(), (), x.shape, node.dtype): x for x in fields}
                    for fields in (sums, before, given[row])
                ]
                result[row] = evaluate(self.step(*map(list, parts)), parts[0] | parts[1] | parts[2])
                before = result[row]
        return result

    def along(
        self, segments: Segments, weights: Node, bias: Node, given: Node, first: Node
    ) -> Node:
        """`first` may leave out the last fields of the initial rows, which are then zero."""
        initial = pad(first, (0, 0, 0), (segments.count, self.step.fields, given.shape[2]))
        inputs = weights, bias, given, initial, segments.starts, segments.lengths
        return Node(
            self, inputs, (given.shape[0] + segments.count, *initial.shape[1:]), given.dtype
        )


def _flat(x: Node) -> Node:
    return reshape(x, (x.shape[0], x.shape[1] * x.shape[2]))


def _steps(scanned: Node, segments: Segments) -> Node:
    """A scan's own rows, with zeros for filler."""
    own = narrow(scanned, 0, 0, scanned.shape[0] - segments.count)
    return own if segments.are_equal else where(by_row(segments.locate(own.shape[0])[2], 3), own, 0)


def _last(scanned: Node, segments: Segments, *, reverse: bool) -> Node:
    """The row that each segment ends on: its initial one, if it is empty."""
    end = segments.starts if reverse else segments.starts + segments.lengths - 1
    initial = iota((segments.count,), 0) + (scanned.shape[0] - segments.count)
    return take(scanned, where(segments.lengths > 0, end, initial))


@dataclass(frozen=True)
class Recurrence(Composite, MultiOutput):
    """(x, weight, bias, initial, starts, lengths) to (outputs, last states, the whole scan).

    `x` is [rows, gates * hidden], `weight` [gates * hidden, hidden], `bias` [gates * hidden] and
    `initial` [segments, states, hidden]. The outputs are [rows, hidden].
    """

    step: _Forward
    reverse: bool
    precision: Precision

    def types(self, *inputs: Node) -> Types:
        x, initial = inputs[0], inputs[3]
        rows, (count, _, hidden) = x.shape[0], initial.shape
        shapes = (rows, hidden), initial.shape, (rows + count, self.step.fields, hidden)
        return [(shape, x.dtype) for shape in shapes]

    def decompose(self, node: Node) -> list[Node]:
        (x, weight, bias, initial, *bounds), gates = node.inputs, self.step.cell.gates
        segments, (_, count, hidden) = Segments(bounds[0], bounds[1]), initial.shape
        scanned = Scan(self.step, self.reverse, self.precision).along(
            segments,
            reshape(transposed(weight), (hidden, gates, hidden)),
            reshape(bias, (gates, hidden)),
            reshape(x, (x.shape[0], gates, hidden)),
            initial,
        )
        outputs = _flat(_steps(narrow(scanned, 1, 0, 1), segments))
        return [
            outputs,
            _last(narrow(scanned, 1, 0, count), segments, reverse=self.reverse),
            scanned,
        ]

    def gradients(self, node: Node, given: Gradients) -> Gradients:
        *results, scanned = outputs_of(node)
        seeds = [g or constant(0, y.shape, y.dtype) for y, g in zip(results, given, strict=False)]
        op = RecurrenceBackward(self.step.cell, self.reverse, self.precision)
        return [*op(*node.inputs, scanned, *seeds), None, None]


@dataclass(frozen=True)
class RecurrenceBackward(Composite, MultiOutput):
    """(a recurrence's inputs, its scan, its results' gradients) to the inputs' gradients."""

    cell: RecurrentCell
    reverse: bool
    precision: Precision

    def types(self, *inputs: Node) -> Types:
        return [(x.shape, x.dtype) for x in inputs[:4]]

    def decompose(self, node: Node) -> list[Node]:
        x, weight, bias, initial, starts, lengths, scanned, of_outputs, of_last = node.inputs
        segments, rows, (_, count, hidden) = Segments(starts, lengths), x.shape[0], initial.shape
        gates, (segment, position, inside) = self.cell.gates, segments.locate(rows)

        first = apply("eq", position, take(lengths, segment) - 1 if self.reverse else 0)
        neighbour = iota((rows,), 0) + (1 if self.reverse else -1)
        earlier = where(inside, where(first, segment + rows, neighbour), rows)
        before = take(narrow(scanned, 1, 0, count), earlier)
        z = narrow(narrow(scanned, 0, 0, rows), 1, count, gates)
        of_states = pad(reshape(of_outputs, (rows, 1, hidden)), (0, 0, 0), (rows, count, hidden))
        back = Scan(_Backward(self.cell), not self.reverse, self.precision).along(
            segments,
            reshape(weight, (gates * hidden, 1, hidden)),
            constant(0, (1, hidden), x.dtype),
            concat([reshape(x, (rows, gates, hidden)), z, before, of_states], 1),
            pad(of_last, (0, gates, 0), (segments.count, gates + count, hidden)),
        )

        steps, ends = _steps(back, segments), _last(back, segments, reverse=not self.reverse)
        dz = _flat(narrow(steps, 1, 0, gates))
        through_z = bmm(_flat(narrow(ends, 1, 0, gates)), weight, self.precision, x.dtype)
        through_z = pad(reshape(through_z, (segments.count, 1, hidden)), (0, 0, 0), initial.shape)
        return [
            dz if self.cell.adds else _flat(narrow(steps, 1, gates + count, gates)),
            bmm(transposed(dz), _flat(narrow(before, 1, 0, 1)), self.precision, x.dtype),
            reshape(sum_over(dz, [0]), bias.shape),
            narrow(ends, 1, gates, count) + through_z,
        ]


def recur(
    cell: RecurrentCell,
    x: Node,
    weight: Node,
    bias: Node,
    initial: Node,
    segments: Segments,
    *,
    reverse: bool,
    precision: Precision = FLOAT32,
) -> tuple[Node, Node]:
    """The outputs and each segment's last states, as in `Recurrence`. All inputs are widened."""
    step = _Forward(cell, any(each.tracked for each in (x, weight, bias, initial)))
    inputs = x, weight, bias, initial, segments.starts, segments.lengths
    outputs, last, _ = Recurrence(step, reverse, precision)(*inputs)
    return outputs, last
