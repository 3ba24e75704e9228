"""Functions as graphs, each with a list that says what memory its inputs are.

A graph is made as Python would make it for the same call, so that its kernels give the same bits.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilegrad._compiler.frozen import FrozenGraph, Write, freeze, state_order
from tilegrad._errors import InputError
from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import (
    Constant,
    Node,
    Operand,
    Shape,
    cast,
    constant,
    detach,
    toposort,
    where,
)
from tilegrad._runtime import effects
from tilegrad._runtime.calls import GradientUse
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.context import Context
from tilegrad._runtime.entries import evaluate
from tilegrad._runtime.operations import NumberType
from tilegrad._runtime.programs import LARGEST_UNFROZEN
from tilegrad._runtime.storage import leaf
from tilegrad._runtime.tape import flush, lock, needs_python, thread
from tilegrad._tensor.recording import slot_of
from tilegrad._tensor.tensor import Tensor, new_state
from tilegrad.native._signature import Example, Port
from tilegrad.native._tracing import Rehearsal, Undo, refusal, rehearsed


@dataclass(frozen=True, eq=False)
class Buffer:
    """The memory of one tensor, with its axes in `order`.

    If it `lasts` from call to call, it starts out with its `values`, or else as zeros.
    """

    shape: Shape
    dtype: DType
    order: Shape
    lasts: bool = True
    values: Array | None = None

    @staticmethod
    def holding(array: Array) -> "Buffer":
        order = tuple(range(array.ndim))
        return Buffer(array.shape, dtypes.held_exactly(array.dtype), order, values=array)

    @property
    def nbytes(self) -> int:
        return leaf(self).nbytes


@dataclass(frozen=True)
class Function:
    """`slots` are the graph's inputs. If there are `checks`, its last output is zero, or one more
    than the position of the message for the check that failed.
    """

    name: str
    graph: FrozenGraph
    slots: list[Buffer]
    inputs: list[tuple[Port, Buffer]]
    outputs: list[Port]
    checks: list[str]


@dataclass
class Capture:
    """What the functions share. `cells` are the tensors that outlive a call, and `accumulated` the
    gradients that do, by their parameters' ids.
    """

    functions: list[Function] = field(default_factory=list)
    reached: dict[int, object] = field(default_factory=dict)
    cells: dict[Cell, Buffer] = field(default_factory=dict)
    written: set[Cell] = field(default_factory=set)
    accumulated: dict[int, Buffer] = field(default_factory=dict)
    random: Buffer | None = None

    def buffer_of(self, cell: Cell) -> Buffer:
        if cell not in self.cells:
            storage = cell.current() if cell.storage is None else cell.storage
            self.cells[cell] = Buffer(tuple(storage.shape), storage.dtype, storage.order)
        return self.cells[cell]


@contextlib.contextmanager
def captured(examples: Sequence[Example]) -> Iterator[Capture]:
    """Within the block, optimizers have all the state that their steps would make.

    No tensor changes, and afterwards all is as it was.
    """
    needs_python("a model is exported")
    undo: Undo = []
    with lock:
        flush()
        outer, thread.call = thread.call, None
        try:
            yield _capture(examples, undo)
        finally:
            thread.call = outer
            while undo:
                undo.pop()()


def _capture(examples: Sequence[Example], undo: Undo) -> Capture:
    """The first round finds the gradients that one call leaves for another to read."""
    uses: list[GradientUse] = []
    left: set[int] = set()
    for example in examples:
        with rehearsed(example, undo) as run:
            uses += run.gradients
            left |= {id(use.tensor) for use in run.gradients if use.tensor._grad is not None}
        for use in run.gradients:
            _set_gradient(use.tensor, undo, is_present=False)

    capture = Capture()
    for use in uses:
        if use.was_read and id(use.tensor) in left:
            capture.accumulated[id(use.tensor)] = _gradient_buffer(use.tensor, lasts=True)
    for example in examples:
        for use in uses:
            _set_gradient(use.tensor, undo, is_present=id(use.tensor) in capture.accumulated)
        with rehearsed(example, undo) as run:
            capture.reached |= {id(each): each for each in run.reached}
            capture.functions.append(_Tape(example, run, capture).function())
    return capture


def _set_gradient(tensor: Tensor, undo: Undo, *, is_present: bool) -> None:
    undo.append(functools.partial(setattr, tensor, "_grad", tensor._grad))
    shape = tuple(tensor.shape)
    tensor._grad = new_state(tensor._cell.device, shape, tensor.dtype) if is_present else None


def _gradient_buffer(tensor: Tensor, *, lasts: bool) -> Buffer:
    return Buffer(tuple(tensor.shape), tensor.dtype, state_order(tensor.ndim), lasts)


class _Tape:
    """Turns one rehearsal's tape into a graph."""

    def __init__(self, example: Example, run: Rehearsal, capture: Capture) -> None:
        self.example, self.run, self.capture = example, run, capture
        self.inputs = [(Port.of(name, x), _argument_buffer(x)) for name, x in run.inputs.items()]
        self.given = [x._cell for x in run.inputs.values()]
        self.buffers = dict(zip(self.given, (buffer for _, buffer in self.inputs), strict=True))
        for use in run.gradients:
            if use.found is not None:
                self.buffers[use.found] = capture.accumulated[id(use.tensor)]
        self.weights: set[Buffer] = set()
        self.leaf = functools.cache(leaf)

    def _refusal(self, reason: str) -> InputError:
        return refusal(self.example.name, f"{self.run.start}: {reason}")

    def _slot(self, tensor: Tensor) -> int:
        return slot_of(tensor, self.run.tape, tracked=False)

    def _buffer(self, cell: Any) -> Buffer:
        if cell not in self.buffers:
            if cell in self.run.cells:
                self.buffers[cell] = self.capture.buffer_of(cell)
            elif cell in self.run.observed.made:
                self.buffers[cell] = Buffer.holding(cell.storage.download())
            else:
                raise self._refusal("it uses a tensor that was not seen to come from anywhere")
        if cell.is_state:
            self.weights.add(self.buffers[cell])
        return self.buffers[cell]

    def _writes(self) -> dict[Buffer, int]:
        """The slot of each buffer's next value. Nobody sees a write to an argument."""
        pending = self.run.tape.pending_cells()
        written = [cell for cell in pending if cell in self.run.cells and cell not in self.given]
        self.capture.written.update(written)
        targets = {cell: self._buffer(cell) for cell in written}
        last = {}
        for use in self.run.gradients:
            gradient, kept = use.tensor._grad, self.capture.accumulated.get(id(use.tensor))
            if gradient is None:
                if kept:
                    raise InputError(
                        f"{self.run.start}: {self.example.name!r} drops a gradient that passes "
                        "from call to call, so C would have to know whether it is there; clear it "
                        "with zero_grad(set_to_none=False), or before every backward()"
                    )
            elif gradient._cell.tape is not None and gradient._cell not in targets:
                if kept and gradient._views:
                    last[kept] = self._slot(gradient)
                elif kept or gradient._cell.is_state:
                    targets[gradient._cell] = kept or _gradient_buffer(use.tensor, lasts=False)
            elif kept and gradient._cell is not use.found:
                last[kept] = self._slot(gradient)
        return {targets[cell]: cell.slot for cell in pending if cell in targets} | last

    def _evaluate(self, seen: effects.Effects) -> list[Node]:
        tape, sources = self.run.tape, self.run.observed.inputs
        slots = (n for n, entry in enumerate(tape.entries) if isinstance(entry[0], NumberType))
        given: dict[int, Operand] = dict(zip(slots, tape.numbers, strict=True))
        given |= {n: self.leaf(self._buffer(sources.get(n))) for n in tape.inputs.values()}
        with effects.collecting(seen):
            return evaluate(tape.entries, given)

    def _random(self) -> Buffer:
        if self.capture.random is None:
            state = Context.of(self.run.tape.device).random
            self.capture.random = Buffer.holding(state.download())
        return self.capture.random

    def function(self) -> Function:
        returned = list(self.example.outputs_in(self.run.result))
        slots, written = [self._slot(tensor) for _, tensor in returned], self._writes()
        values = self._evaluate(seen := effects.Effects())
        if seen.messages:
            raise self._refusal("it sums over ranks")

        checks, failed = _numbered_checks(seen.checks)
        outputs = [detach(values[slot]) for slot in slots] + ([failed] if checks else [])
        writes = [Write(self.leaf(x), detach(values[slot]), failed) for x, slot in written.items()]
        if seen.draws:
            advance = ops.iota((2,), 0) * constant(seen.draws, (), DType.int32)
            writes.append(Write(seen.random, seen.random + advance, failed))
        graph, used = freeze(outputs, writes, lambda data: data.order)

        def buffer_for(data: Any) -> Buffer:
            if isinstance(data, effects.Table):
                return Buffer.holding(data.array)
            return data if isinstance(data, Buffer) else self._random()

        buffers, unwritten = list(map(buffer_for, used)), self.weights - written.keys()
        is_frozen = [x in unwritten and leaf(x).size > LARGEST_UNFROZEN for x in buffers]
        graph = graph._replace(
            winograd=self.run.options.winograd,
            frozen_weights=frozenset(slot for slot, frozen in enumerate(is_frozen) if frozen),
            memory_limit=self.run.options.memory_limit,
        )
        ports = [Port.of(name, tensor) for name, tensor in returned]
        return Function(self.example.name, graph, buffers, self.inputs, ports, checks)


def _argument_buffer(tensor: Tensor) -> Buffer:
    return Buffer(tuple(tensor.shape), tensor.dtype, tuple(range(tensor.ndim)), lasts=False)


def _numbered_checks(checks: Sequence[Node]) -> tuple[list[str], Node]:
    """The checks' messages, and a scalar that is zero or one more than a failed one's position."""
    messages: dict[str, int] = {}
    failed = leaf(Buffer((), DType.int32, ()))
    for check in checks:
        number = messages.setdefault(_message_of(check), len(messages) + 1)
        failed = ops.apply("maximum", failed, cast(where(check > 0, number, 0), DType.int32))
    return list(messages), failed


def _message_of(check: Node) -> str:
    """A check selects between its message's code and zero, by a truth value."""
    nodes = toposort([check], lambda node: () if node.dtype is DType.bool else node.inputs)
    codes = (int(node.op.value) for node in nodes if isinstance(node.op, Constant))
    return next(effects.MESSAGES[code] for code in codes if code in effects.MESSAGES)
