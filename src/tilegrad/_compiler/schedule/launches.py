"""The order of launches, and which must wait for which."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilegrad import _lang as tl
from tilegrad._kernels.machine import Machine

SMALL_BYTES = 8 << 20
"""A kernel that touches less takes about as long as its launch."""


def hazards(kernels: Sequence[tl.Kernel]) -> list[set[int]]:
    """For each kernel, the earlier ones that write what it uses or use what it writes."""
    writer: dict[tl.Buffer, int] = {}
    readers: defaultdict[tl.Buffer, list[int]] = defaultdict(list)
    result = []
    for number, kernel in enumerate(kernels):
        earlier = {writer[each] for each in kernel.buffers if each in writer}
        for buffer in kernel.buffers:
            if buffer in kernel.written:
                earlier.update(readers.pop(buffer, ()))
                writer[buffer] = number
            else:
                readers[buffer].append(number)
        result.append(earlier)
    return result


def direct_only(waits: Sequence[Iterable[int]]) -> list[tuple[int, ...]]:
    """The same order, without the waits that follow from others."""
    ancestors: list[int] = []
    result = []
    for earlier in waits:
        reached, direct = 0, []
        for number in sorted(earlier, reverse=True):
            if not reached >> number & 1:
                direct.append(number)
                reached |= ancestors[number] | 1 << number
        ancestors.append(reached)
        result.append(tuple(direct))
    return result


def bundled(kernels: Sequence[tl.Kernel], machine: Machine) -> list[tl.Kernel]:
    """The same work in fewer launches."""
    if not machine.gpu:
        return list(kernels)
    kernels = _cooperating_in_pairs(kernels, machine)
    runs = (_riding_along if machine.in_order else _first_and_last)(kernels, machine)
    return [launch for run in runs for launch in _bundles(run, machine)]


def _cooperating_in_pairs(kernels: Sequence[tl.Kernel], machine: Machine) -> list[tl.Kernel]:
    """Cooperative launches never overlap, though they mostly wait. So if two are independent, as
    the directions of a recurrent layer are, they become one with two groups on each unit.
    """
    result: list[tl.Kernel] = []
    held: list[tl.Kernel] = []  # A cooperative kernel, and those since that must follow it.
    used: set[tl.Buffer] = set()
    written: set[tl.Buffer] = set()
    for kernel in kernels:
        follows = bool(used & kernel.written) or not written.isdisjoint(kernel.buffers)
        if kernel.cooperative and held and not follows and _fit_together(held[0], kernel, machine):
            pair = replace(tl.bundle([held[0], kernel]), residents=2, cooperative=True)
            result += [pair, *held[1:]]
            held, used, written = [], set(), set()
        elif kernel.cooperative:
            result += held
            held, used, written = [kernel], set(kernel.buffers), set(kernel.written)
        elif follows:
            held.append(kernel)
            used.update(kernel.buffers)
            written |= kernel.written
        else:
            result.append(kernel)
    return result + held


def _fit_together(a: tl.Kernel, b: tl.Kernel, machine: Machine) -> bool:
    has_room = 2 * max(a.local_bytes, b.local_bytes) + 1024 <= machine.local_bytes
    return has_room and a.threads == b.threads and a.groups + b.groups <= 2 * machine.units


def _can_share(kernel: tl.Kernel, machine: Machine) -> bool:
    small = sum(each.nbytes for each in kernel.buffers) <= SMALL_BYTES
    miscompiled = machine.emulated and (kernel.has_barriers or kernel.locals)
    return small and kernel.threads == machine.threads and not miscompiled


def _first_and_last(kernels: Sequence[tl.Kernel], machine: Machine) -> list[list[tl.Kernel]]:
    """Small kernels share a first launch if they wait for nothing. If no product waits for them,
    they share the launches after the last product, as those of a clipped update do.

    Bundles in between would tie branches together that can run side by side.
    """
    waits = hazards(kernels)
    awaited = set().union(*waits)
    end = max((n for n, x in enumerate(kernels) if x.operations), default=-1)
    first, middle, last, hurried = [], [], [], set[int]()
    for number, kernel in reversed(list(enumerate(kernels))):
        is_small = not kernel.operations and _can_share(kernel, machine)
        if is_small and number in awaited and not waits[number]:
            first.append(kernel)
        elif number > end or (is_small and number not in hurried):
            last.append(kernel)
        else:
            middle.append([kernel])
            hurried |= waits[number]
    return [first[::-1], *middle[::-1], *_riding_along(last[::-1], machine)]


def _riding_along(kernels: Sequence[tl.Kernel], machine: Machine) -> list[list[tl.Kernel]]:
    """A small kernel shares its launch with every other one that is ready.

    Small kernels with no readers are held back, to share one launch at the end.
    """
    waits = hazards(kernels)
    followers: list[list[int]] = [[] for _ in kernels]
    for number, earlier in enumerate(waits):
        for each in earlier:
            followers[each].append(number)
    small = {number for number, kernel in enumerate(kernels) if _can_share(kernel, machine)}
    order = sorted(range(len(kernels)), key=lambda n: n in small and not followers[n])
    ready = [number for number in small if not waits[number]]
    done: set[int] = set()
    runs = []
    for number in order:
        if number not in done:
            run, ready = (sorted(ready), []) if number in small else ([number], ready)
            done.update(run)
            runs.append([kernels[each] for each in run])
            for finished in run:
                for later in followers[finished]:
                    waits[later].remove(finished)
                    if later in small and not waits[later]:
                        ready.append(later)
    return runs


def _bundles(kernels: Sequence[tl.Kernel], machine: Machine) -> list[tl.Kernel]:
    runs: list[list[tl.Kernel]] = []
    buffers: set[tl.Buffer] = set()
    for kernel in sorted(kernels, key=lambda each: -each.operations):
        buffers.update(kernel.buffers)
        if not runs or len(buffers) > machine.most_arguments:
            runs.append([])
            buffers = set(kernel.buffers)
        runs[-1].append(kernel)
    return [tl.bundle(run) for run in runs]
