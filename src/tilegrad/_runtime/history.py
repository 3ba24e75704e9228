"""Where tracked values came from, once their tape has run.

A flush keeps no activations. What is still to be differentiated becomes a subgraph: the tape's
entries, with snapshots of the inputs that they need. Its backward pass computes them again.
Where that happened last time, as it does if a loop reads its loss first, the flush computes the
gradients at once instead, and the subgraph keeps them.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Container, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar, NamedTuple

from tilegrad._backends.interface import Device
from tilegrad._graph import gradients, ops
from tilegrad._graph.node import Node, Operand, constant, detach
from tilegrad._runtime import effects, entries
from tilegrad._runtime.calls import DEFAULTS
from tilegrad._runtime.cell import Cell, Pending
from tilegrad._runtime.entries import Entry
from tilegrad._runtime.operations import Number, Operation
from tilegrad._runtime.overwrites import Overwrites, Uses
from tilegrad._runtime.storage import Snapshot

FREED = "an earlier backward() freed this graph; give that call retain_graph=True"

_serials = itertools.count()


class Tap:
    """Marks a tracked value in a graph, so that it can have hooks or its gradient be asked for.

    `hooks` may replace its gradient, and a leaf's `post_accumulate_hooks` run once that is in its
    `grad`. A `retained` tensor gets it too. If it is a result of a `function` of the user's own,
    that computes the operands' gradients. Most taps have none of these.
    """

    hooks: dict[int, Callable[..., Any]] | None = None
    post_accumulate_hooks: dict[int, Callable[..., Any]] | None = None
    retained: "weakref.ref[Any] | None" = None
    function: Any = None


def calls_python(taps: Mapping[int, Tap], path: Container[int]) -> bool:
    """Whether a backward pass along `path` meets a hook, a retained gradient or a Function."""
    return any(slot in path for slot, x in taps.items() if x.hooks or x.retained or x.function)


class History:
    """A tracked value's `slot` of `tape`, and later of `subgraph`. With neither, it is freed."""

    __slots__ = ("__weakref__", "slot", "subgraph", "tape")

    def __init__(self, tape: Pending | None, slot: int) -> None:
        self.tape, self.slot = tape, slot
        self.subgraph: Subgraph | Transfer | None = None

    @property
    def is_freed(self) -> bool:
        return self.tape is None and self.subgraph is None


class Transfer:
    """A move from `device`, where the gradient goes back to `source`, a history or a leaf.

    It is like a subgraph whose only slot is that source.
    """

    entries: Sequence[Entry] = ()

    def __init__(self, device: Device, source: Any) -> None:
        self.device, self.sources, self.serial = device, {0: source}, next(_serials)
        self.taps: dict[int, Tap] = {}


class SpeculativePass(NamedTuple):
    """A backward pass, whose `operation` takes the slots of a `loss` and of its `sources`."""

    operation: Operation
    loss: int
    sources: list[int]


class Structure:
    """A tape's entries, as a setting that is quick to hash. `expected` followed their last run."""

    def __init__(self, entries: tuple[Entry, ...]) -> None:
        self.entries = entries
        self.expected: SpeculativePass | None = None


structure_of = functools.lru_cache(maxsize=512)(Structure)


class Subgraph:
    """`given` holds the inputs and numbers by slot, and `sources` the histories and leaves.

    A gradient only flows to subgraphs with lower serials. `speculated` is a backward pass that
    has run already, with its gradients. `recomputations` are called before each backward pass.
    `cells` are those that it computed or wrote, with their slots.
    """

    alive: ClassVar[weakref.WeakSet["Subgraph"]] = weakref.WeakSet()
    _unindexed: ClassVar[weakref.WeakSet["Subgraph"]] = weakref.WeakSet()
    _index: ClassVar[MutableMapping[object, weakref.WeakSet["Subgraph"]]] = (
        weakref.WeakKeyDictionary()
    )

    def __init__(
        self,
        device: Device,
        structure: Structure,
        given: Mapping[int, Snapshot | Number],
        sources: Mapping[int, Any],
        taps: dict[int, Tap],
        random: Snapshot | None,
        histories: Collection[History],
        overwrites: Overwrites,
        cells: Collection[Cell],
    ) -> None:
        self.device, self.structure, self.serial = device, structure, next(_serials)
        self.entries: Sequence[Entry] = structure.entries
        self.given, self.sources, self.taps, self.random = given, sources, taps, random
        self.recomputations: list[Callable[[], None]] = []
        self.options = DEFAULTS
        self.speculated: tuple[SpeculativePass, list[Cell]] | None = None
        self._histories = list(map(weakref.ref, histories))
        self.overwrites = overwrites
        self._cells = {weakref.ref(cell): cell.slot for cell in cells}
        self._inputs: dict[Snapshot | Number, int] | None = None
        self._keep_for(histories)
        Subgraph.alive.add(self)
        Subgraph._unindexed.add(self)

    @classmethod
    def using(cls, cell: Cell) -> set["Subgraph"]:
        """Those that may hold the cell's values. Each is indexed when that is first asked."""
        while cls._unindexed:
            subgraph = cls._unindexed.pop()
            cells = [*subgraph._cells, *(own for own, _ in subgraph.overwrites.copies.values())]
            for key in *(each() for each in cells), *subgraph.given.values():
                if isinstance(key, Cell | Snapshot):
                    if key not in cls._index:
                        cls._index[key] = weakref.WeakSet()
                    cls._index[key].add(subgraph)
        keys = cell, cell.storage and cell.storage.held_snapshot
        return {each for key in keys if key is not None for each in cls._index.get(key, ())}

    def uses_of(self, cell: Cell) -> Uses:
        if self._inputs is None:
            self._inputs = {x: slot for slot, x in self.given.items()}
        snapshot = cell.storage and cell.storage.held_snapshot
        slots = self._cells.get(weakref.ref(cell)), snapshot and self._inputs.get(snapshot)
        found = [slot for slot in slots if slot is not None and slot in self._needed]
        return self.overwrites.with_copies(cell, found)

    def numbers_by_slot(self) -> dict[int, Number]:
        return {slot: x for slot, x in self.given.items() if isinstance(x, Number)}

    def history(self, slot: int) -> History:
        """A new history, for a slot that this subgraph's results are computed from."""
        history = History(None, slot)
        history.subgraph = self
        self._histories.append(weakref.ref(history))
        return history

    def _keep_for(self, histories: Collection[History]) -> None:
        needed = entries.ancestors(self.entries, (each.slot for each in histories))
        self._needed, self._inputs = needed, None
        self.overwrites.keep(needed)
        self.given = {slot: x for slot, x in self.given.items() if slot in needed}
        self.sources = {slot: x for slot, x in self.sources.items() if slot in needed}
        self.taps = {slot: x for slot, x in self.taps.items() if slot in needed}

    def free(self, path: Collection[int]) -> None:
        """After a backward pass along `path`, let go of all that no other pass can use."""
        own, self.speculated, self.recomputations = self.entries, None, []
        alive = [x for each in self._histories if (x := each()) and x.subgraph is self]
        usable = entries.differentiable(own, (x.slot for x in alive), entries.saving(own, path))
        for history in alive:
            if history.slot not in usable:
                history.subgraph = None
        self._keep_for([each for each in alive if each.slot in usable])


class Pass(NamedTuple):
    """A backward pass through a subgraph, from the slots `outputs` to the slots `sources`."""

    structure: Structure
    given: tuple[int, ...]
    outputs: tuple[int, ...]
    sources: tuple[int, ...]


def gradients_of(seeds: Sequence[tuple[Node, Node]], sources: Sequence[Node]) -> list[Node]:
    """From pairs of an output and its gradient, the gradient of each source."""
    found = gradients.vjp(seeds, lambda node: isinstance(node.op, ops.RequiresGrad))
    return [detach(found[x]) if x in found else constant(0, x.shape, x.dtype) for x in sources]


def through_subgraph(backward: Pass, random: Node | None, *operands: Any) -> list[Node]:
    """The operands are the values that are `given`, followed by the outputs' gradients."""
    own, count = backward.structure.entries, len(backward.given)
    given: dict[int, Operand] = dict(zip(backward.given, operands, strict=False))
    wanted = entries.ancestors(own, backward.outputs)
    with effects.collecting(effects.Effects(messages=effects.current().messages)) as again:
        again.random = random or again.random
        values = entries.evaluate(own, given, wanted)
    effects.current().weight = len(wanted)
    seeds = [(values[slot], g) for slot, g in zip(backward.outputs, operands[count:], strict=True)]
    return gradients_of(seeds, [values[slot] for slot in backward.sources])
