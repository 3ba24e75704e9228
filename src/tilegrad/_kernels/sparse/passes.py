"""The two passes. Each is a sum of scaled windows, one for each element of the gradient dy:

    dx[n, window at (p, q)] = sum over k of dy[n, k, p, q] * w[k]
    dw[k]                   = sum over (n, p, q) of dy[n, k, p, q] * x[n, window at (p, q)]

Images and weights alike lie with their channels last, so each row of a window is contiguous.
"""

from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad._kernels.views import BufferView


@dataclass(frozen=True)
class SparsePass(ops.Op):
    """The inputs are the gradient and the dense operand. Windows are neither padded nor dilated.

    The terms are `rare` if there is only the odd one, as behind a maximum over time.
    """

    window: ops.Window
    rare: bool

    def corner(self, images: BufferView, image: tl.Index, p: tl.Index, q: tl.Index) -> tl.Index:
        """Where the window at (p, q) begins."""
        return images.locate((image, 0, p * self.window.stride[0], q * self.window.stride[1]))


@dataclass(frozen=True)
class SparseInputGrad(SparsePass):
    pass


@dataclass(frozen=True)
class SparseWeightGrad(SparsePass):
    """On a GPU the sum comes in pieces, whose results follow each other along the first axis."""


def kernel_name(family: str, node: Node) -> str:
    kind = "weight" if isinstance(node.op, SparseWeightGrad) else "input"
    return f"{family}_{kind}_grad_{'x'.join(map(str, node.shape))}"
