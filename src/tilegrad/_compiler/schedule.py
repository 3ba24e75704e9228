"""The order of launches, and which must wait for which."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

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
    """Small kernels share a first launch if they wait for nothing, and a last if nothing waits."""
    if not machine.gpu:
        return list(kernels)
    waits = hazards(kernels)
    awaited = set().union(*waits)
    first, middle, last = [], [], []
    for number, kernel in enumerate(kernels):
        if not _can_share(kernel, machine):
            middle.append(kernel)
        elif number not in awaited:
            last.append(kernel)
        else:
            (middle if waits[number] else first).append(kernel)
    return [*_bundles(first, machine), *middle, *_bundles(last, machine)]


def _can_share(kernel: tl.Kernel, machine: Machine) -> bool:
    if kernel.residents or kernel.threads != machine.threads:
        return False
    small = sum(each.nbytes for each in kernel.buffers) <= SMALL_BYTES
    return small and not (machine.emulated and kernel.locals)


def _bundles(kernels: Sequence[tl.Kernel], machine: Machine) -> list[tl.Kernel]:
    runs: list[list[tl.Kernel]] = []
    buffers: set[tl.Buffer] = set()
    for kernel in kernels:
        buffers.update(kernel.buffers)
        if not runs or len(buffers) > machine.most_arguments:
            runs.append([])
            buffers = set(kernel.buffers)
        runs[-1].append(kernel)
    return [tl.bundle(run) for run in runs]
