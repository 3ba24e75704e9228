"""A backward pass, from its outputs through their tapes and on through earlier subgraphs.

Each of those is one entry if it can be (`whole`). It is taken an entry at a time (`steps`) where
the pass calls hooks or the user's own functions, is to be differentiated in its turn, is only
asked for some gradients, or meets values that were written through `.data` or NumPy.
"""

import heapq
from collections.abc import Hashable, Sequence
from typing import Any

from tilegrad._graph.node import constant
from tilegrad._runtime import entries
from tilegrad._runtime.history import FREED, History, Subgraph, Tap, Transfer, calls_python
from tilegrad._runtime.operations import literal
from tilegrad._runtime.pullbacks import Pullback, pulled_back
from tilegrad._runtime.tape import Tape, lock, thread
from tilegrad._tensor import recording
from tilegrad._tensor.autograd import whole
from tilegrad._tensor.autograd.hooks import hooked, retain_gradient
from tilegrad._tensor.autograd.leaves import accumulate
from tilegrad._tensor.autograd.overwritten import new_values
from tilegrad._tensor.autograd.reach import Reach, key_of
from tilegrad._tensor.autograd.scaling import LossScale
from tilegrad._tensor.autograd.steps import BackwardStep, StepMaker
from tilegrad._tensor.base import LEAF, TensorBase
from tilegrad._tensor.modes import set_grad_enabled
from tilegrad._tensor.operations.arithmetic import binary
from tilegrad._tensor.recording import record, record_on

Seeds = Sequence[tuple[TensorBase, TensorBase | None]]
"""Pairs of an output and its gradient, which is one if it is None."""


class _Walk:
    """With a `reach`, it goes only where that says, and keeps the wanted gradients in `found`.

    Gradients that have reached the ends of subgraphs wait, and the latest subgraph goes first.
    Those of leaves with hooks wait until they are whole, and so do all under a loss scale.
    """

    def __init__(
        self,
        kind: type[TensorBase],
        retain_graph: bool | None,
        create_graph: bool,
        reach: Reach | None,
        *,
        accumulates: bool,
    ) -> None:
        self._kind, self._reach, self._accumulates = kind, reach, accumulates
        self._retain = bool(create_graph if retain_graph is None else retain_graph)
        self._create, self._may_be_whole = bool(create_graph), reach is None and not create_graph
        self._scale: LossScale | None = (
            thread.loss_scale if accumulates and not create_graph else None
        )
        self._order: list[tuple[int, Subgraph | Transfer]] = []
        self._seeds: dict[Subgraph | Transfer, dict[History, TensorBase]] = {}
        self._leaves: dict[TensorBase, TensorBase] = {}
        self.found: dict[Hashable, TensorBase] = {}

    def run(self, seeds: Seeds) -> None:
        for output, seed in seeds:
            _check_seed(output, seed)
            origin = output._root._origin
            if self._reach and type(origin) is History and origin.is_freed:
                raise RuntimeError(FREED)
        with lock, set_grad_enabled(self._create):
            if scale := self._scale:
                seeds = [(x, scale.rescaled(self._seed_for(x, g), is_up=True)) for x, g in seeds]
            self._through_tapes(seeds)
            is_first = True
            while self._order:
                _, subgraph = heapq.heappop(self._order)
                if isinstance(subgraph, Transfer):
                    self._through_transfer(subgraph)
                    continue
                if not is_first:  # Subgraphs often repeat, and then so do their programs.
                    thread.tape(subgraph.device).flush()
                self._through_subgraph(subgraph)
                is_first = False
            totals = list(self._leaves.values())
            totals = scale.finish_pass(totals) if scale and totals else totals
            for leaf, gradient in zip(self._leaves, totals, strict=True):
                self._finish_leaf(leaf, gradient)

    def _through_tapes(self, seeds: Seeds) -> None:
        if self._may_be_whole and len(seeds) == 1:
            (output, seed), kind, retain = seeds[0], self._kind, self._retain
            parts = whole.speculated_pass(kind, output, retain) if seed is None else None
            if parts or (parts := whole.first_pass(kind, output, seed, retain)) is not None:
                self._deliver(parts)
                return
        for device in dict.fromkeys(output._cell.device for output, _ in seeds):
            own = [(x, self._seed_for(x, seed)) for x, seed in seeds if x._cell.device is device]
            tape = recording.tape_for(device)
            slots = [(recording.slot_of(x, tape, tracked=True), seed) for x, seed in own]
            self._stepwise(tape, tape, slots)

    def _seed_for(self, output: TensorBase, seed: TensorBase | None) -> Any:
        device, shape, dtype = output._cell.device, output._type.shape, output._type.dtype
        if seed is None:
            return record_on(self._kind, device, constant, [literal(1), shape, dtype])
        if seed._cell.device is not device:
            seed = recording.moved(self._kind, seed, device)
        return record(self._kind, recording.fitted, seed, shape, dtype)

    def _through_transfer(self, transfer: Transfer) -> None:
        (gradient,) = self._seeds.pop(transfer).values()
        gradient, source = self._tapped(transfer.taps.get(0), gradient), transfer.sources[0]
        if self._reach is None or self._reach.leads(source):
            self._deliver([(source, recording.moved(self._kind, gradient, transfer.device))])

    def _through_subgraph(self, subgraph: Subgraph) -> None:
        for recompute in subgraph.recomputations:
            recompute()
        seeds = self._seeds.pop(subgraph)
        slots = [(history.slot, seed) for history, seed in seeds.items()]
        path = entries.gradient_path(subgraph.entries, [slot for slot, _ in slots])
        is_plain = self._may_be_whole and not calls_python(subgraph.taps, path)
        if is_plain and not new_values(subgraph, path):
            self._deliver(whole.subgraph_pass(self._kind, subgraph, seeds, self._retain))
        else:
            tape = recording.tape_for(subgraph.device)
            tape.options &= subgraph.options
            self._stepwise(subgraph, tape, slots)

    def _stepwise(
        self, graph: Tape | Subgraph, tape: Tape, seeds: Sequence[tuple[int, TensorBase]]
    ) -> None:
        own = graph.entries
        path = entries.gradient_path(own, [slot for slot, _ in seeds])
        if self._reach is not None:
            path &= self._reach.slots(graph)
        crossed = {x for x in path if not path.isdisjoint(entries.gradient_targets(own, x))}
        if isinstance(graph, Tape) and not graph.freed.isdisjoint(crossed):
            raise RuntimeError(FREED)
        steps = StepMaker(self._kind, graph, tape, tracked=self._create).steps(path, crossed)
        if not self._retain:
            graph.free(crossed)
        was_differentiated, tape.differentiated = tape.differentiated, True
        totals: dict[int, TensorBase] = {}
        for slot, seed in seeds:
            self._add(totals, slot, seed)
        while steps:
            self._take_step(steps.pop(), totals, path)
        tape.tracking = self._create
        tape.differentiated = was_differentiated or not self._create

    def _take_step(self, step: BackwardStep, totals: dict[int, TensorBase], path: set[int]) -> None:
        given = {
            n: self._tapped(tap, totals.pop(step.slot + n))
            for n, tap in enumerate(step.taps)
            if step.slot + n in totals
        }
        if given and step.source is not None:
            if self._reach is None or self._reach.leads(step.source):
                self._deliver([(step.source, given[0])])
        elif step.operands:
            for position, part in self._operands_gradients(step, given, path).items():
                if step.slots[position] in path:
                    self._add(totals, step.slots[position], part)

    def _operands_gradients(
        self, step: BackwardStep, given: dict[int, TensorBase], path: set[int]
    ) -> dict[int, TensorBase]:
        if step.function is not None:
            found: dict[int, TensorBase] = step.function.gradients(step, given)
            if step.operation.saves and not self._retain:
                step.function.release()
            return found
        reached = {position - 1 for n in given for position in step.operation.flows[n]}
        wanted = tuple(sorted(n for n in reached if step.slots[n] in path))
        if not wanted:
            return {}
        settings = tuple(given), wanted, self._create, step.overwritten
        pullback = Pullback(step.operation, step.draws, *settings)
        operands = *step.operands, *given.values(), *step.results
        parts = record(self._kind, pulled_back, pullback, step.random, *operands)
        return dict(zip(wanted, parts, strict=True))

    def _add(self, totals: dict[Any, TensorBase], key: Hashable, part: TensorBase) -> None:
        total = totals.get(key)
        totals[key] = part if total is None else record(self._kind, binary, "add", total, part)

    def _tapped(self, tap: Tap | None, gradient: TensorBase) -> TensorBase:
        if tap is not None:
            if self._scale is None:
                gradient = hooked(self._kind, tap, gradient)
            elif tap.hooks or tap.retained:
                true = hooked(self._kind, tap, self._scale.rescaled(gradient, is_up=False))
                gradient = self._scale.rescaled(true, is_up=True) if tap.hooks else gradient
            if self._reach is not None and tap in self._reach.wanted:
                self._add(self.found, tap, record(self._kind, recording.cloned, gradient))
        return gradient

    def _deliver(self, parts: whole.Parts) -> None:
        wanted = () if self._reach is None else self._reach.wanted
        if any(type(x) is History and x.subgraph is None and x not in wanted for x, _ in parts):
            raise RuntimeError(FREED)
        for target, part in parts:
            if isinstance(target, TensorBase):
                if target._tap is not None or self._scale or not self._accumulates:
                    self._add(self._leaves, target, part)
                elif target._origin is LEAF:  # Otherwise it was frozen after the forward pass.
                    accumulate(self._kind, target, part)
            elif (subgraph := target.subgraph) is None:
                self._add(self.found, target, part)
            else:
                if subgraph not in self._seeds:
                    heapq.heappush(self._order, (-subgraph.serial, subgraph))
                self._add(self._seeds.setdefault(subgraph, {}), target, part)

    def _finish_leaf(self, leaf: TensorBase, gradient: TensorBase) -> None:
        if leaf._origin is not LEAF:
            return
        if (tap := leaf._tap) is not None:
            gradient = hooked(self._kind, tap, gradient)
        if not self._accumulates:
            self.found[leaf] = gradient
            return
        accumulate(self._kind, leaf, gradient)
        hooks = tap and tap.post_accumulate_hooks
        for hook in list(hooks.values()) if hooks else ():
            if hook(leaf) is not None:
                raise RuntimeError("a hook that follows accumulation must return None")


def _check_seed(output: TensorBase, seed: TensorBase | None) -> None:
    shape = output._type.shape
    if output._root._origin is None:
        raise RuntimeError("backward() needs a tensor that comes from one that requires grad")
    if seed is None and shape.numel() != 1:
        raise RuntimeError(
            f"backward() on shape {list(shape)} needs a gradient; or call .sum() first"
        )
    if seed is not None and seed._type.shape != shape:
        raise ValueError(f"a gradient of shape {list(seed._type.shape)} does not fit {list(shape)}")


def _reach_of(inputs: Sequence[TensorBase]) -> Reach:
    if not inputs:
        raise RuntimeError("`inputs` is empty; name the tensors whose gradients are wanted")
    for number, each in enumerate(inputs):
        if each._root._origin is None:
            raise RuntimeError(f"input {number} does not require grad, so it has no gradient")
    return Reach(inputs)


def backward(
    kind: type[TensorBase],
    seeds: Seeds,
    retain_graph: bool | None,
    create_graph: bool,
    inputs: Sequence[TensorBase] | None,
) -> None:
    """Add the outputs' gradients to the `grad` of `inputs`, or of all leaves behind them."""
    reach = None if inputs is None else _reach_of(inputs)
    for each in inputs or ():
        retain_gradient(each)
    _Walk(kind, retain_graph, create_graph, reach, accumulates=True).run(seeds)


def gradients(
    kind: type[TensorBase],
    seeds: Seeds,
    retain_graph: bool | None,
    create_graph: bool,
    inputs: Sequence[TensorBase],
) -> list[Any]:
    """Each input's gradient, or None if the outputs do not come from it."""
    walk = _Walk(kind, retain_graph, create_graph, _reach_of(inputs), accumulates=False)
    keys = list(map(key_of, inputs))
    walk.run(seeds)
    return [walk.found.get(key) for key in keys]
