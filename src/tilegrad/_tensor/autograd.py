"""The backward pass, and the gradients that it leaves in tensors.

Within a tape the whole pass is one entry. Where values come from earlier tapes, each of those
subgraphs adds one more.
"""

import heapq
from collections.abc import Sequence
from sys import getrefcount
from typing import Any

from tilegrad._graph.node import Node, cast, constant
from tilegrad._runtime import entries
from tilegrad._runtime.calls import GradientUse
from tilegrad._runtime.cell import UNSHARED, Cell
from tilegrad._runtime.history import (
    Expected,
    History,
    Pass,
    Subgraph,
    Transfer,
    gradients_of,
    through_subgraph,
)
from tilegrad._runtime.operations import (
    FLOAT,
    FLOAT_BESIDE_NARROW,
    Number,
    TensorType,
    operation_for,
)
from tilegrad._runtime.storage import undisturbed
from tilegrad._runtime.tape import Tape, lock, thread
from tilegrad._tensor import recording
from tilegrad._tensor.base import LEAF, TensorBase
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.operations.arithmetic import binary
from tilegrad._tensor.recording import assign, record, record_on

_FREED = "an earlier backward() freed this graph; give that call retain_graph=True"


def _note(tensor: TensorBase, *, setting: bool) -> None:
    """Tell a compiled function that is running what is done with the tensor's gradient."""
    call = thread.call
    if call is None:
        return
    found = tensor._grad
    if setting and call.undo is not None and id(tensor) not in call.restored:
        call.restored.add(id(tensor))
        call.undo.append(lambda: setattr(tensor, "_grad", found))
    if call.watched is not None and not setting and found is not None and found._views:
        call.needs_python("a gradient is a view of another tensor")
    if call.watched is not None:
        cell = None if setting or found is None else found._cell
        use = call.watched.gradients.setdefault(id(tensor), GradientUse(tensor, not setting, cell))
        use.was_set |= setting


def gradient_of(tensor: TensorBase) -> Any:
    undisturbed.replay = None
    if thread.call is not None:
        _note(tensor, setting=False)
    return tensor._grad


def _is_reusable(tensor: TensorBase) -> bool:
    """Whether its gradient is one of ours, and nothing else refers to that or to its memory."""
    if getrefcount(tensor._grad) > UNSHARED or getrefcount(tensor._grad._cell) > UNSHARED:
        return False
    gradient = tensor._grad
    cell = gradient._cell
    is_plain = gradient._type is tensor._type and not gradient._views and gradient._origin is None
    is_state = cell.storage is not None and cell.storage.layout.is_state
    return is_plain and is_state and cell.exposure is None and cell.device is tensor._cell.device


def set_gradient(tensor: TensorBase, gradient: TensorBase | None) -> None:
    undisturbed.replay = None
    if thread.call is not None:
        _note(tensor, setting=True)
    if gradient is None and tensor._grad is not None and _is_reusable(tensor):
        tensor._spare, tensor._grad._cell.tape = tensor._grad, None
    tensor._grad = gradient


def _blank_gradient(kind: type[TensorBase], tensor: TensorBase) -> Any:
    """Memory for a parameter's next gradient: that of its last, if that was let go of."""
    spare, tensor._spare = tensor._spare, None
    if spare is not None:
        return spare
    return kind._over(Cell.of_state(tensor._cell.device, tensor._type.shape, tensor._type.dtype))


def renewed_gradients(kind: type[TensorBase], tensors: Sequence[TensorBase]) -> list[Cell]:
    """Give parameters gradients that are about to be overwritten, and return their cells."""
    cells = []
    for tensor in tensors:
        if tensor._grad is None or not _is_reusable(tensor):
            tensor._grad = _blank_gradient(kind, tensor)
        cells.append(tensor._grad._cell)
    return cells


def _accumulate(kind: type[TensorBase], leaf: TensorBase, part: TensorBase) -> None:
    if leaf._origin is not LEAF:  # It was frozen after the forward pass.
        return
    if (total := gradient_of(leaf)) is not None:
        assign(kind, (total, record(kind, binary, "add", total, part)))
    elif leaf._cell.is_state or part._cell.device is not leaf._cell.device:
        assign(kind, (total := _blank_gradient(kind, leaf), part))
        set_gradient(leaf, total)
    else:
        set_gradient(leaf, part)


def _took_first_gradient(
    kind: type[TensorBase], leaf: Any, tape: Tape, slot: int, type: TensorType
) -> bool:
    """A short cut through `_accumulate`, for a parameter that has no gradient yet."""
    if isinstance(leaf, History) or leaf._origin is not LEAF or gradient_of(leaf) is not None:
        return False
    if leaf._type is not type or leaf._cell.device is not tape.device or not leaf._cell.is_state:
        return False
    gradient = _blank_gradient(kind, leaf)
    tape.write(gradient._cell, slot)
    set_gradient(leaf, gradient)
    return True


def _within_tape(output: Node, seed: Node | None, *sources: Node) -> list[Node]:
    given = constant(1, output.shape, output.dtype) if seed is None else cast(seed, output.dtype)
    return gradients_of([(output, given)], sources)


def _first_pass(
    kind: type[TensorBase], output: TensorBase, seed: TensorBase | None, retain: bool
) -> list[tuple[Any, TensorBase]]:
    """Pairs of a leaf or an earlier history, and its gradient.

    If it has work of its own, that runs apart from the subgraphs behind it. Their programs then
    stay the same where this one changes, as a loss over the elements of a mask does.
    """
    tape = recording.tape_for(output._cell.device)
    slot = recording.slot_of(output, tape, tracked=True)
    path = entries.gradient_path(tape.entries, [slot])
    if not tape.freed.isdisjoint(path):
        raise RuntimeError(_FREED)
    slots = sorted(path & tape.sources.keys())
    types = [tape.entries[each][0].results[0].tracked for each in slots]
    given = [] if seed is None else [recording.slot_of(seed, tape, tracked=False)]
    key = _within_tape, None, output._type.tracked, None if seed is None else seed._type, *types
    first = tape.add(operation := operation_for(key), [slot, *given, *slots])
    if not retain:
        tape.freed |= entries.saving(tape.entries, path)
    tape.tracking, tape.differentiated = False, True
    sources = [tape.sources[each] for each in slots]
    if any(type(each) is History and each.subgraph is None for each in sources):
        raise RuntimeError(_FREED)
    tape.due |= len(path) > len(slots) and any(type(each) is History for each in sources)
    parts = []
    for place, (source, result) in enumerate(zip(sources, operation.results, strict=True), first):
        if not _took_first_gradient(kind, source, tape, place, result):
            parts.append((source, recording.result(kind, tape, place, result, ())))
    return parts


def _expected(subgraph: Subgraph, loss: int, path: set[int]) -> Expected | None:
    """The pass to run ahead next time, unless gradients cost more to keep than activations."""
    own, sources = subgraph.structure.entries, sorted(path & subgraph.sources.keys())
    types = [entries.result_type(own, slot).tracked for slot in sources]
    saved = sum(entries.result_type(own, slot).nbytes for slot in entries.saving(own, path))
    if saved < sum(each.nbytes for each in types):
        return None
    key = _within_tape, None, entries.result_type(own, loss).tracked, None, *types
    return Expected(operation_for(key), loss, sources)


def _pass_ahead(
    kind: type[TensorBase], output: TensorBase, retain: bool
) -> list[tuple[Any, TensorBase]] | None:
    """What `_first_pass` gives for a loss that has been read, if its gradients came with it."""
    history = output._origin if output._base is None else None
    if type(history) is not History or not isinstance(subgraph := history.subgraph, Subgraph):
        return None
    path = entries.gradient_path(subgraph.structure.entries, [history.slot])
    if subgraph.ahead is None or subgraph.ahead[0].loss != history.slot:
        subgraph.structure.expected = _expected(subgraph, history.slot, path)
        return None
    (expected, cells), subgraph.ahead = subgraph.ahead, None
    subgraph.structure.expected = expected
    targets = [subgraph.sources[slot] for slot in expected.sources]
    if not retain:
        subgraph.free(path)
    tape = recording.tape_for(subgraph.device)
    tape.tracking, tape.differentiated = False, True
    return list(zip(targets, map(kind._over, cells), strict=True))


def _subgraph_pass(
    kind: type[TensorBase], subgraph: Subgraph, seeds: dict[History, TensorBase], retain: bool
) -> list[tuple[Any, TensorBase]]:
    own, ordered = subgraph.structure.entries, sorted(seeds, key=lambda history: history.slot)
    outputs = tuple(history.slot for history in ordered)
    path, needed = entries.gradient_path(own, outputs), entries.ancestors(own, outputs)
    sources = sorted(path & subgraph.sources.keys())
    given = sorted(needed & subgraph.given.keys())

    def argument(held: Any) -> Any:
        if isinstance(held, Number):
            return Number(held.value, FLOAT) if held.type is FLOAT_BESIDE_NARROW else held
        return None if held is None else kind._over(Cell.holding(held.storage))

    backward = Pass(subgraph.structure, tuple(given), outputs, tuple(sources))
    held = [subgraph.random, *(subgraph.given[slot] for slot in given)]
    arguments = [backward, *map(argument, held), *(seeds[history] for history in ordered)]
    parts = record_on(kind, subgraph.device, through_subgraph, arguments)
    targets = [subgraph.sources[slot] for slot in sources]
    if not retain:
        subgraph.free(path)
    tape = thread.tape(subgraph.device)
    tape.differentiated, tape.options = True, tape.options & subgraph.options
    return list(zip(targets, parts, strict=True))


class _Waiting:
    """Gradients that have reached the ends of subgraphs. The latest subgraph goes first."""

    def __init__(self, kind: type[TensorBase]) -> None:
        self._kind = kind
        self.order: list[tuple[int, Subgraph | Transfer]] = []
        self.seeds: dict[Subgraph | Transfer, dict[History, TensorBase]] = {}

    def deliver(self, parts: Sequence[tuple[Any, TensorBase]]) -> None:
        if any(isinstance(target, History) and target.subgraph is None for target, _ in parts):
            raise RuntimeError(_FREED)
        for target, part in parts:
            if isinstance(target, TensorBase):
                _accumulate(self._kind, target, part)
                continue
            if (subgraph := target.subgraph) not in self.seeds:
                heapq.heappush(self.order, (-subgraph.serial, subgraph))
            own = self.seeds.setdefault(subgraph, {})
            if target in own:
                part = record(self._kind, binary, "add", own[target], part)
            own[target] = part


def backward(
    kind: type[TensorBase], output: TensorBase, seed: TensorBase | None, retain: bool
) -> None:
    """Add the gradient of `output` to that of every leaf that it comes from."""
    shape = output._type.shape
    if output._root._origin is None:
        raise RuntimeError("backward() needs a tensor that comes from one that requires grad")
    if seed is None and shape.numel() != 1:
        raise RuntimeError(
            f"backward() on shape {list(shape)} needs a gradient; or call .sum() first"
        )
    if seed is not None and seed._type.shape != shape:
        raise ValueError(f"a gradient of shape {list(seed._type.shape)} does not fit {list(shape)}")
    with lock, no_grad():
        waiting, passed = _Waiting(kind), 0
        ahead = _pass_ahead(kind, output, retain) if seed is None else None
        waiting.deliver(ahead or _first_pass(kind, output, seed, retain))
        while waiting.order:
            _, subgraph = heapq.heappop(waiting.order)
            seeds = waiting.seeds.pop(subgraph)
            if isinstance(subgraph, Transfer):
                (part,) = seeds.values()
                waiting.deliver([(subgraph.source, recording.moved(kind, part, subgraph.device))])
                continue
            if passed:  # Subgraphs often repeat, and then so do their programs.
                thread.tape(subgraph.device).flush()
            waiting.deliver(_subgraph_pass(kind, subgraph, seeds, retain))
            passed += 1
