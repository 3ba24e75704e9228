"""Products in float64, which the main loops do not take, as plain sums. They are not fast."""

from tilegrad._graph import ops
from tilegrad._graph.node import MOST_ELEMENTS, Node, cast, reshape
from tilegrad._graph.precision import FLOAT64


def matmul_as_sums(node: Node) -> Node:
    """The sum runs in pieces, so that kernels can index all of a piece's terms."""
    a, b = (cast(each, FLOAT64.operands) for each in node.inputs)
    a, b = reshape(a, (*a.shape, 1)), reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    axis, depth, most = node.rank - 1, a.shape[-2], max(1, MOST_ELEMENTS // node.size)
    sums = []
    for start in range(0, depth, most):
        left, right = (ops.narrow(x, axis, start, min(most, depth - start)) for x in (a, b))
        sums.append(reshape(ops.sum_over(left * right, [axis]), node.shape))
    return cast(sum(sums[1:], sums[0]), node.dtype)


def convolution_as_matmul(node: Node, op: ops.ConvPass) -> Node:
    """A group has a matrix of windows [n * p * q, c * taps], and one of results [n * p * q, k]."""
    known = dict(zip(op.roles, (node, *node.inputs), strict=True))
    (count, _, *image), (outputs, channels, _, _) = known["images"].shape, known["weights"].shape
    groups, window = op.groups, op.window
    rows, depth = count * window.positions[0] * window.positions[1], channels * window.taps

    def windows() -> Node:
        seen = ops.permute(ops.patches(known["images"], window), (0, 2, 3, 1, 4))
        return ops.permute(reshape(seen, (rows, groups, depth)), (1, 0, 2))

    def results() -> Node:
        by_pixel = ops.permute(known["outputs"], (0, 2, 3, 1))
        return ops.permute(reshape(by_pixel, (rows, groups, outputs // groups)), (1, 0, 2))

    def product(a: Node, b: Node) -> Node:
        return ops.bmm(a, b, FLOAT64, node.dtype)

    if isinstance(op, ops.ConvWeightGrad):
        return reshape(product(ops.transposed(results()), windows()), node.shape)
    filters = reshape(known["weights"], (groups, outputs // groups, depth))
    if isinstance(op, ops.Conv):
        y = ops.permute(product(windows(), ops.transposed(filters)), (1, 0, 2))
        return ops.permute(reshape(y, (count, *window.positions, outputs)), (0, 3, 1, 2))
    terms = ops.permute(product(results(), filters), (1, 0, 2))
    terms = reshape(terms, (count, *window.positions, groups * channels, window.taps))
    return ops.fold(ops.permute(terms, (0, 3, 1, 2, 4)), window, image)
