"""Recurrent layers: a cell, scanned along each run of rows, and the scan that is its gradient.

The gradient is a scan in the other direction, whose cell comes from differentiating the first. All
that does not depend on the step before, such as the weights' gradient, is an ordinary product.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tilegrad._graph import gradients, ops, shapes
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, apply, constant, detach, reshape, where, with_derivative
from tilegrad._graph.runs import Runs, by_row

Nodes = Sequence[Node]


@dataclass(frozen=True)
class Cell:
    """`step(x, z, states)` gives the next states, of which the first is the output.

    For each gate, `x` has the input's share and `z` the share of the output before. If the cell
    `adds` them, and uses nothing else of them, the two have the same gradient.
    """

    name: str
    gates: int
    states: int
    step: Callable[[Nodes, Nodes, Nodes], Nodes] = field(repr=False)
    adds: bool = True


def _lstm(x: Nodes, z: Nodes, states: Nodes) -> Nodes:
    enter, forget, emit = (apply("sigmoid", x[gate] + z[gate]) for gate in (0, 1, 3))
    memory = forget * states[1] + enter * apply("tanh", x[2] + z[2])
    return emit * apply("tanh", memory), memory


def _gru(x: Nodes, z: Nodes, states: Nodes) -> Nodes:
    reset, keep = (apply("sigmoid", x[gate] + z[gate]) for gate in (0, 1))
    new = apply("tanh", x[2] + reset * z[2])
    return [new + keep * (states[0] - new)]


def _tanh(x: Nodes, z: Nodes, states: Nodes) -> Nodes:
    return [apply("tanh", x[0] + z[0])]


def _relu(x: Nodes, z: Nodes, states: Nodes) -> Nodes:
    return [apply("relu", x[0] + z[0])]


LSTM = Cell("lstm", 4, 2, _lstm)
GRU = Cell("gru", 3, 1, _gru, adds=False)
TANH = Cell("tanh", 1, 1, _tanh)
RELU = Cell("relu", 1, 1, _relu)


@dataclass(frozen=True)
class _Forward:
    """A row holds the states and, if they are `kept` for the gradient, the gates' `z`."""

    cell: Cell
    kept: bool

    def __call__(self, sums: Nodes, before: Nodes, given: Nodes) -> Nodes:
        return [*self.cell.step(given, sums, before[: self.cell.states]), *sums[: self._extra]]

    @property
    def _extra(self) -> int:
        return self.cell.gates * self.kept

    @property
    def fields(self) -> int:
        return self.cell.states + self._extra


@dataclass(frozen=True)
class _Backward:
    """A row holds the gradients of `z`, of the states before and, if it differs, of `x`.

    It is given the step's `x`, `z`, the states before, and the gradients of the states after.
    """

    cell: Cell

    def __call__(self, sums: Nodes, before: Nodes, given: Nodes) -> Nodes:
        gates, count = self.cell.gates, self.cell.states
        inputs = [Node(ops.Variable(None), [x], x.shape, x.dtype) for x in given[:-count]]
        x, z, states = inputs[:gates], inputs[gates : 2 * gates], inputs[2 * gates :]
        seeds = [
            own + carried for own, carried in zip(given[-count:], before[gates:], strict=False)
        ]
        seeds[0] += sums[0]
        terms = [a * b for a, b in zip(self.cell.step(x, z, states), seeds, strict=True)]
        found = gradients.backward(sum(terms[1:], terms[0]), constant(1, x[0].shape))
        wanted = [*z, *states, *(() if self.cell.adds else x)]
        return [found.get(each, constant(0, each.shape)) for each in wanted]

    @property
    def fields(self) -> int:
        return self.cell.gates * (1 if self.cell.adds else 2) + self.cell.states


def _scan(
    step: _Forward | _Backward, operands: Nodes, initial: Node, runs: Runs, *, reverse: bool
) -> Node:
    weights, bias, given = operands
    initial = shapes.pad(initial, (0, 0, 0), (runs.count, step.fields, given.shape[2]))
    inputs = map(detach, (weights, bias, given, initial, runs.starts, runs.lengths))
    shape = given.shape[0] + runs.count, *initial.shape[1:]
    return Node(ops.Scan(step, reverse), list(inputs), shape, DType.float32)


def _product(a: Node, b: Node) -> Node:
    return shapes.matmul(a, b, DType.float32, DType.float32)


def _flat(x: Node) -> Node:
    return reshape(x, (x.shape[0], x.shape[1] * x.shape[2]))


def recur(
    cell: Cell, x: Node, weight: Node, bias: Node, initial: Node, runs: Runs, *, reverse: bool
) -> tuple[Node, Node, Node]:
    """The scan, its outputs [rows, hidden], and each run's last states, shaped as `initial`.

    `x` is [rows, gates * hidden], `weight` [gates * hidden, hidden], `bias` [gates * hidden] and
    `initial` [runs, states, hidden], all float32.
    """
    rows, (_, count, hidden), gates = x.shape[0], initial.shape, cell.gates
    shares = reshape(x, (rows, gates, hidden))
    run, position, inside = runs.locate(rows)

    def of_runs(scanned: Node) -> Node:
        """The steps' own rows, with zeros for filler."""
        own = shapes.narrow(scanned, 0, 0, rows)
        return own if runs.are_equal else where(by_row(inside, 3), own, 0)

    def last(scanned: Node, *, backwards: bool) -> Node:
        end = runs.starts if backwards else runs.starts + runs.lengths - 1
        unstarted = shapes.iota((runs.count,), 0) + rows
        return shapes.take(scanned, where(runs.lengths > 0, end, unstarted))

    step = _Forward(cell, any(each.tracked for each in (x, weight, bias, initial)))
    operands = (
        reshape(shapes.transposed(weight), (hidden, gates, hidden)),
        reshape(bias, (gates, hidden)),
    )
    ahead = _scan(step, [*operands, shares], initial, runs, reverse=reverse)
    states = shapes.narrow(ahead, 1, 0, count)

    def gradient(g: Node) -> list[Node]:
        first = apply("eq", position, shapes.take(runs.lengths, run) - 1 if reverse else 0)
        neighbour = shapes.iota((rows,), 0) + (1 if reverse else -1)
        before = shapes.take(states, where(inside, where(first, run + rows, neighbour), rows))
        z = shapes.narrow(shapes.narrow(ahead, 0, 0, rows), 1, count, gates)
        outputs = shapes.pad(shapes.narrow(g, 0, 0, rows), (0, 0, 0), (rows, count, hidden))
        finals = reshape(shapes.narrow(g, 0, rows, runs.count * count), initial.shape)
        carried = shapes.pad(finals, (0, gates, 0), (runs.count, gates + count, hidden))
        given = shapes.concat([shares, z, before, outputs], 1)
        operands = reshape(weight, (gates * hidden, 1, hidden)), constant(0, (1, hidden)), given
        back = _scan(_Backward(cell), operands, carried, runs, reverse=not reverse)

        steps, ends = of_runs(back), last(back, backwards=not reverse)
        dz = _flat(shapes.narrow(steps, 1, 0, gates))
        dx = dz if cell.adds else _flat(shapes.narrow(steps, 1, gates + count, gates))
        through_z = _product(_flat(shapes.narrow(ends, 1, 0, gates)), detach(weight))
        through_z = shapes.pad(
            reshape(through_z, (runs.count, 1, hidden)), (0, 0, 0), initial.shape
        )
        return [
            dx,
            _product(shapes.transposed(dz), _flat(shapes.narrow(before, 1, 0, 1))),
            reshape(shapes.reduce("sum", dz, [0]), bias.shape),
            shapes.narrow(ends, 1, gates, count) + through_z,
        ]

    finals = reshape(last(states, backwards=reverse), (runs.count * count, 1, hidden))
    both = shapes.concat([shapes.narrow(of_runs(states), 1, 0, 1), finals], 0)
    both = with_derivative(both, [x, weight, bias, initial], gradient)
    outputs, finals = shapes.narrow(both, 0, 0, rows), shapes.narrow(both, 0, rows, finals.shape[0])
    return ahead, _flat(outputs), reshape(finals, initial.shape)
