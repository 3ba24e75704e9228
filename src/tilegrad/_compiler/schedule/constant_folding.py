"""Sets apart the kernels that depend only on weights which the program never changes.

For inference, and for frozen layers, those round, transform and pack the weights and work out
batch norm's scale and shift. They run once, and again only after the weights have changed.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from tilegrad import _lang as tl


class ConstantFolding:
    """`frozen` buffers are the same at every call. Those `outside` are never folded."""

    def __init__(self, frozen: Iterable[tl.Buffer], outside: Collection[tl.Buffer]) -> None:
        self.frozen, self.outside = set(frozen), outside
        self.kernels: list[tl.Kernel] = []
        self.once: list[tl.Kernel] = []
        self.always: list[tl.Kernel] = []

    def sort(self, kernels: Sequence[tl.Kernel]) -> None:
        """Take the next group's kernels."""
        self.kernels += kernels
        writers = Counter(buffer for kernel in kernels for buffer in kernel.written)
        for kernel in kernels:
            reads = set(kernel.buffers) - kernel.written
            own = all(writers[each] == 1 and each not in self.outside for each in kernel.written)
            if own and reads and reads <= self.frozen:
                self.frozen |= kernel.written
                self.once.append(kernel)
            else:
                self.always.append(kernel)

    def kept(self) -> list[tl.Buffer]:
        """The folded buffers that every call reads."""
        folded = {buffer for kernel in self.once for buffer in kernel.written}
        used = (buffer for kernel in self.always for buffer in kernel.buffers)
        return [buffer for buffer in dict.fromkeys(used) if buffer in folded]
