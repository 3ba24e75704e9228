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
from tilegrad.native._signature import FunctionSpec, TensorSpec
from tilegrad.native._tracing import Trace, Undo, export_error, traced


@dataclass(frozen=True, eq=False)
class StaticBuffer:
    """The memory of one tensor in the library, with its axes in `order`.

    A `persistent` one is kept from call to call, and starts with its `values` or else as zeros.
    """

    shape: Shape
    dtype: DType
    order: Shape
    persistent: bool = True
    values: Array | None = None

    @staticmethod
    def holding(array: Array) -> "StaticBuffer":
        order = tuple(range(array.ndim))
        return StaticBuffer(array.shape, dtypes.held_exactly(array.dtype), order, values=array)

    @property
    def nbytes(self) -> int:
        return leaf(self).nbytes


@dataclass(frozen=True)
class CapturedFunction:
    """`slots` are the graph's inputs. If there are `checks`, its last output is zero, or one more
    than the position of the message for the check that failed.
    """

    name: str
    graph: FrozenGraph
    slots: list[StaticBuffer]
    inputs: list[tuple[TensorSpec, StaticBuffer]]
    outputs: list[TensorSpec]
    checks: list[str]


@dataclass
class Capture:
    """What the functions share. `cells` are the tensors that outlive a call, and `accumulated` the
    gradients that do, by their parameters' ids.
    """

    functions: list[CapturedFunction] = field(default_factory=list)
    reached: dict[int, object] = field(default_factory=dict)
    cells: dict[Cell, StaticBuffer] = field(default_factory=dict)
    written: set[Cell] = field(default_factory=set)
    accumulated: dict[int, StaticBuffer] = field(default_factory=dict)
    random: StaticBuffer | None = None

    def buffer_of(self, cell: Cell) -> StaticBuffer:
        if cell not in self.cells:
            storage = cell.current() if cell.storage is None else cell.storage
            self.cells[cell] = StaticBuffer(tuple(storage.shape), storage.dtype, storage.order)
        return self.cells[cell]


@contextlib.contextmanager
def captured(examples: Sequence[FunctionSpec]) -> Iterator[Capture]:
    """Capture the functions' graphs. No tensor changes, and afterwards all is as it was.

    Within the block, optimizers have all the state that their steps would make.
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


def _capture(examples: Sequence[FunctionSpec], undo: Undo) -> Capture:
    """Trace each function twice. The first round finds gradients that pass between calls."""
    uses: list[GradientUse] = []
    left: set[int] = set()
    for example in examples:
        with traced(example, undo) as trace:
            uses += trace.gradients
            left |= {id(use.tensor) for use in trace.gradients if use.tensor._grad is not None}
        for use in trace.gradients:
            _set_gradient(use.tensor, undo, is_present=False)

    capture = Capture()
    for use in uses:
        if use.was_read and id(use.tensor) in left:
            capture.accumulated[id(use.tensor)] = _gradient_buffer(use.tensor, persistent=True)
    for example in examples:
        for use in uses:
            _set_gradient(use.tensor, undo, is_present=id(use.tensor) in capture.accumulated)
        with traced(example, undo) as trace:
            capture.reached |= {id(each): each for each in trace.reached}
            capture.functions.append(_GraphBuilder(example, trace, capture).function())
    return capture


def _set_gradient(tensor: Tensor, undo: Undo, *, is_present: bool) -> None:
    undo.append(functools.partial(setattr, tensor, "_grad", tensor._grad))
    shape = tuple(tensor.shape)
    tensor._grad = new_state(tensor._cell.device, shape, tensor.dtype) if is_present else None


def _gradient_buffer(tensor: Tensor, *, persistent: bool) -> StaticBuffer:
    return StaticBuffer(tuple(tensor.shape), tensor.dtype, state_order(tensor.ndim), persistent)


class _GraphBuilder:
    """Turns one trace's tape into a graph."""

    def __init__(self, example: FunctionSpec, trace: Trace, capture: Capture) -> None:
        self.example, self.trace, self.capture = example, trace, capture
        self.inputs = [(TensorSpec.of(k, x), _argument_buffer(x)) for k, x in trace.inputs.items()]
        self.given = [x._cell for x in trace.inputs.values()]
        self.buffers = dict(zip(self.given, (buffer for _, buffer in self.inputs), strict=True))
        for use in trace.gradients:
            if use.found is not None:
                self.buffers[use.found] = capture.accumulated[id(use.tensor)]
        self.weights: set[StaticBuffer] = set()
        self.leaf = functools.cache(leaf)

    def _error(self, reason: str) -> InputError:
        return export_error(self.example.name, f"{self.trace.start}: {reason}")

    def _slot(self, tensor: Tensor) -> int:
        return slot_of(tensor, self.trace.tape, tracked=False)

    def _buffer(self, cell: Any) -> StaticBuffer:
        if cell not in self.buffers:
            if cell in self.trace.cells:
                self.buffers[cell] = self.capture.buffer_of(cell)
            elif cell in self.trace.observed.made:
                self.buffers[cell] = StaticBuffer.holding(cell.storage.download())
            else:
                raise self._error("it uses a tensor that was not seen to come from anywhere")
        if cell.is_state:
            self.weights.add(self.buffers[cell])
        return self.buffers[cell]

    def _writes(self) -> dict[StaticBuffer, int]:
        """The slot of each buffer's next value. Writes to arguments are dropped."""
        pending = self.trace.tape.pending_cells()
        written = [cell for cell in pending if cell in self.trace.cells and cell not in self.given]
        self.capture.written.update(written)
        targets = {cell: self._buffer(cell) for cell in written}
        last = {}
        for use in self.trace.gradients:
            gradient, kept = use.tensor._grad, self.capture.accumulated.get(id(use.tensor))
            if gradient is None:
                if kept:
                    raise InputError(
                        f"{self.trace.start}: {self.example.name!r} drops a gradient that passes "
                        "from call to call, so C would have to know whether it is there; clear it "
                        "with zero_grad(set_to_none=False), or before every backward()"
                    )
            elif gradient._cell.tape is not None and gradient._cell not in targets:
                if kept and gradient._views:
                    last[kept] = self._slot(gradient)
                elif kept or gradient._cell.is_state:
                    targets[gradient._cell] = kept or _gradient_buffer(use.tensor, persistent=False)
            elif kept and gradient._cell is not use.found:
                last[kept] = self._slot(gradient)
        return {targets[cell]: cell.slot for cell in pending if cell in targets} | last

    def _evaluate(self, seen: effects.Effects) -> list[Node]:
        tape, sources = self.trace.tape, self.trace.observed.inputs
        slots = (n for n, entry in enumerate(tape.entries) if isinstance(entry[0], NumberType))
        given: dict[int, Operand] = dict(zip(slots, tape.numbers, strict=True))
        given |= {n: self.leaf(self._buffer(sources.get(n))) for n in tape.inputs.values()}
        with effects.collecting(seen):
            return evaluate(tape.entries, given)

    def _random(self) -> StaticBuffer:
        if self.capture.random is None:
            state = Context.of(self.trace.tape.device).random
            self.capture.random = StaticBuffer.holding(state.download())
        return self.capture.random

    def function(self) -> CapturedFunction:
        returned = list(self.example.outputs_in(self.trace.result))
        slots, written = [self._slot(tensor) for _, tensor in returned], self._writes()
        values = self._evaluate(seen := effects.Effects())
        if seen.messages:
            raise self._error("it sums over ranks")

        checks, failed = _numbered_checks(seen.checks)
        outputs = [detach(values[slot]) for slot in slots] + ([failed] if checks else [])
        writes = [Write(self.leaf(x), detach(values[slot]), failed) for x, slot in written.items()]
        if seen.draws:
            advance = ops.iota((2,), 0) * constant(seen.draws, (), DType.int32)
            writes.append(Write(seen.random, seen.random + advance, failed))
        graph, used = freeze(outputs, writes, lambda data: data.order)

        def buffer_for(data: Any) -> StaticBuffer:
            if isinstance(data, effects.Table):
                return StaticBuffer.holding(data.array)
            return data if isinstance(data, StaticBuffer) else self._random()

        buffers, unwritten = list(map(buffer_for, used)), self.weights - written.keys()
        is_frozen = [x in unwritten and leaf(x).size > LARGEST_UNFROZEN for x in buffers]
        graph = graph._replace(
            winograd=self.trace.options.winograd,
            frozen_weights=frozenset(slot for slot, frozen in enumerate(is_frozen) if frozen),
            memory_limit=self.trace.options.memory_limit,
        )
        specs = [TensorSpec.of(name, tensor) for name, tensor in returned]
        return CapturedFunction(self.example.name, graph, buffers, self.inputs, specs, checks)


def _argument_buffer(tensor: Tensor) -> StaticBuffer:
    order = tuple(range(tensor.ndim))
    return StaticBuffer(tuple(tensor.shape), tensor.dtype, order, persistent=False)


def _numbered_checks(checks: Sequence[Node]) -> tuple[list[str], Node]:
    """The checks' messages, and a scalar that is zero or one more than a failed one's position."""
    messages: dict[str, int] = {}
    failed = leaf(StaticBuffer((), DType.int32, ()))
    for check in checks:
        number = messages.setdefault(_message_of(check), len(messages) + 1)
        failed = ops.apply("maximum", failed, cast(where(check > 0, number, 0), DType.int32))
    return list(messages), failed


def _message_of(check: Node) -> str:
    """The message of a check, which selects between that message's code and zero."""
    nodes = toposort([check], lambda node: () if node.dtype is DType.bool else node.inputs)
    codes = (int(node.op.value) for node in nodes if isinstance(node.op, Constant))
    return next(effects.MESSAGES[code] for code in codes if code in effects.MESSAGES)
