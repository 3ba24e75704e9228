"""Generates the kernels of identical blocks once. The others run the same code on other buffers."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from tilegrad import _lang as tl
from tilegrad._compiler.rules.kernels import KernelSpec
from tilegrad._graph.node import Node
from tilegrad._kernels.fused import Fused
from tilegrad._kernels.views import BufferView


class KernelReuse:
    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[list[tl.Kernel], list[tl.Buffer]]] = {}

    def kernels(
        self,
        work: Sequence[Fused],
        generate: Callable[[], list[tl.Kernel]],
        spec: KernelSpec | None = None,
    ) -> list[tl.Kernel]:
        """`generate` must depend on nothing but `work`, `spec` and the target."""
        signature = _Signature(work, spec)
        if signature.key not in self._made:
            self._made[signature.key] = generate(), list(signature.buffers)
            return self._made[signature.key][0]
        kernels, buffers = self._made[signature.key]
        renamed = dict(zip(buffers, signature.buffers, strict=True))
        for scratch in {x for kernel in kernels for x in kernel.buffers} - renamed.keys():
            renamed[scratch] = replace(scratch)
        return [tl.rebound(kernel, renamed) for kernel in kernels]


class _Signature:
    """The work's structure as a `key`, with nodes and buffers numbered as they are met."""

    def __init__(self, work: Sequence[Fused], spec: KernelSpec | None) -> None:
        self.buffers: dict[tl.Buffer, int] = {}
        self._numbers: dict[Node, int] = {}
        self._met: list[Node] = []
        parts: list[Hashable] = [self._fused(each) for each in work]
        if spec:
            views = map(self._view, [*spec.operands, *spec.results])
            parts += [self._node(spec.head), *views, *(x in spec.frozen for x in self.buffers)]
        sources = {node: view for each in work for node, view in each.sources.items()}
        for node in self._met:  # The list grows meanwhile.
            parts += node.shape, node.dtype, node in sources and self._view(sources[node])
            if node not in sources:
                parts += node.op, *map(self._node, node.inputs)
        self.key = tuple(parts)

    def _node(self, node: Node) -> int:
        if node not in self._numbers:
            self._numbers[node] = len(self._met)
            self._met.append(node)
        return self._numbers[node]

    def _view(self, view: BufferView) -> Hashable:
        buffer = view.buffer
        number = self.buffers.setdefault(buffer, len(self.buffers))
        kind = buffer.dtype, buffer.size, buffer.name, buffer.streamed
        return number, kind, view.strides, view.offset

    def _fused(self, fused: Fused) -> Hashable:
        outputs = [
            (self._node(x.node), self._view(x.view), x.error_flag and self._node(x.error_flag))
            for x in fused.outputs
        ]
        reductions = tuple(map(self._node, fused.reductions))
        domain = fused.name, fused.shape, fused.order, fused.reduced
        return domain, tuple(outputs), reductions, fused.tail and self._fused(fused.tail)
