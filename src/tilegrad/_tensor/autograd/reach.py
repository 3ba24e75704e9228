"""The part of a graph that leads to the tensors whose gradients are wanted."""

from collections.abc import Hashable, Iterable

from tilegrad._runtime import entries
from tilegrad._runtime.history import History, Subgraph, Transfer
from tilegrad._runtime.tape import Tape
from tilegrad._tensor.base import LEAF, TensorBase
from tilegrad._tensor.recording import tap_of


def key_of(tensor: TensorBase) -> Hashable:
    """What stands for a tracked tensor in a graph: a leaf, a tap, or a history that was freed."""
    return tensor if tensor._origin is LEAF else tap_of(tensor) or tensor._origin


class Reach:
    def __init__(self, tensors: Iterable[TensorBase]) -> None:
        self.wanted = set(map(key_of, tensors))
        self._wants_leaves = any(isinstance(each, TensorBase) for each in self.wanted)
        self._slots: dict[Subgraph | Transfer, set[int]] = {}

    def slots(self, graph: Tape | Subgraph | Transfer) -> set[int]:
        """Those whose gradient is wanted, or flows to something whose gradient is."""
        if not isinstance(graph, Tape) and graph in self._slots:
            return self._slots[graph]
        earlier, waiting = set(), [graph]
        while waiting:
            for source in waiting.pop().sources.values():
                subgraph = source.subgraph if isinstance(source, History) else None
                if subgraph is not None and subgraph not in earlier and subgraph not in self._slots:
                    earlier.add(subgraph)
                    waiting.append(subgraph)
        for subgraph in sorted(earlier, key=lambda each: each.serial):
            self._slots[subgraph] = self._sweep(subgraph)
        return self._sweep(graph)

    def leads(self, source: object) -> bool:
        """For a source of a graph whose slots are known. A leaf may lie behind what was freed."""
        if not isinstance(source, History):
            return source in self.wanted
        if source.subgraph is None:
            return source in self.wanted or self._wants_leaves
        return source.slot in self._slots[source.subgraph]

    def _sweep(self, graph: Tape | Subgraph | Transfer) -> set[int]:
        own = graph.entries
        found = {slot for slot, tap in graph.taps.items() if tap in self.wanted}
        found |= {slot for slot, source in graph.sources.items() if self.leads(source)}
        for slot in range(min(found, default=len(own)), len(own)):
            targets = entries.gradient_targets(own, slot) if entries.is_result(own[slot]) else ()
            if not found.isdisjoint(targets):
                found.add(slot)
        return found
