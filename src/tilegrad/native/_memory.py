"""Compiles the functions, and gives every buffer its address.

Persistent buffers come first. Each function's arguments, results, folded weights and arenas follow,
and since one function runs at a time, theirs overlap.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilegrad._backends.interface import OutOfMemory, Target
from tilegrad._compiler.program import Program
from tilegrad._compiler.program_cache import program_for
from tilegrad._compiler.schedule.memory import ALIGNMENT
from tilegrad._errors import in_mib
from tilegrad._kernels.machine import round_up
from tilegrad.native._capture import CapturedFunction, StaticBuffer


class Address(NamedTuple):
    block: int
    offset: int

    def plus(self, nbytes: int) -> "Address":
        return Address(self.block, self.offset + nbytes)


class _Blocks:
    """Packs buffers into blocks of at most `largest` bytes, each into the first that has room."""

    def __init__(self, largest: int, sizes: Iterable[int] = ()) -> None:
        self.largest, self.sizes = largest, list(sizes)

    def take(self, nbytes: int) -> Address:
        nbytes = round_up(max(nbytes, 1), ALIGNMENT)
        fitting = (n for n, size in enumerate(self.sizes) if size + nbytes <= self.largest)
        if (block := next(fitting, None)) is None:
            block = len(self.sizes)
            self.sizes.append(0)
        self.sizes[block] += nbytes
        return Address(block, self.sizes[block] - nbytes)


@dataclass(frozen=True)
class PlacedFunction:
    """A function's program, with the addresses of its slots and of its inputs."""

    function: CapturedFunction
    program: Program
    slots: list[Address]
    inputs: list[Address]
    blocks: list[int]


@dataclass(frozen=True)
class MemoryMap:
    persistent: dict[StaticBuffer, Address]
    functions: list[PlacedFunction]

    @property
    def blocks(self) -> list[int]:
        sizes = (each.blocks for each in self.functions)
        return list(map(max, itertools.zip_longest(*sizes, fillvalue=0)))


def plan(
    functions: Sequence[CapturedFunction],
    state: Iterable[StaticBuffer],
    target: Target,
    limit: int | None,
) -> MemoryMap:
    """Place all buffers, within the lowest of `limit` and the functions' own memory limits."""
    limits = [limit, *(each.graph.memory_limit for each in functions)]
    limit = min(filter(None, limits), default=None)
    shared = _Blocks(target.machine.largest_allocation)
    used = (buffer for each in functions for buffer in each.slots if buffer.persistent)
    persistent = {x: shared.take(x.nbytes) for x in dict.fromkeys(itertools.chain(state, used))}
    placed = [_fit(each, persistent, shared, target, limit) for each in functions]
    memory = MemoryMap(persistent, placed)
    if limit is not None and (least := sum(memory.blocks)) > limit:
        refusal = OutOfMemory(
            f"this library needs {in_mib(least)} even if it recomputes all that it can, of which "
            f"{in_mib(sum(shared.sizes))} are state, and its memory limit is {in_mib(limit)}; "
            f"raise the limit to {least}, use a smaller batch, or train fewer layers"
        )
        refusal.least = least
        raise refusal
    return memory


def _fit(
    function: CapturedFunction,
    persistent: dict[StaticBuffer, Address],
    shared: _Blocks,
    target: Target,
    limit: int | None,
) -> PlacedFunction:
    """Compile and place a function, lowering its limit until other state and padding fit too."""
    own = sum(buffer.nbytes for buffer in function.slots if buffer.persistent)
    room = limit and limit - (sum(shared.sizes) - own)
    while True:
        graph = function.graph._replace(memory_limit=None if room is None else max(room, 1))
        placed = _place(function, program_for(graph, target), persistent, shared)
        if limit is None or room is None or placed.program.peak_bytes > room:
            return placed
        if (excess := sum(placed.blocks) - limit) <= 0:
            return placed
        room = placed.program.peak_bytes - excess


def _place(
    function: CapturedFunction,
    program: Program,
    persistent: dict[StaticBuffer, Address],
    shared: _Blocks,
) -> PlacedFunction:
    blocks, arguments = _Blocks(shared.largest, shared.sizes), [x for _, x in function.inputs]
    temporary = dict.fromkeys(x for x in (*arguments, *function.slots) if not x.persistent)
    addresses = persistent | {buffer: blocks.take(buffer.nbytes) for buffer in temporary}
    sizes = [*(result.nbytes for result in program.results), *program.kept, *program.arenas]
    slots = [addresses[buffer] for buffer in function.slots] + list(map(blocks.take, sizes))
    return PlacedFunction(function, program, slots, [addresses[x] for x in arguments], blocks.sizes)
