"""One description for dense layers and all three passes of convolution.

    C[m, n] = sum over k of A[m, k] * B[k, n]        for each of some groups

B is a strided matrix. A is the matrix of an image's windows, with a row for each (image, p, q) and
a column for each (r, s, channel), or the transpose of that. It is never materialised. A plain
matrix is the case of 1x1 images.

    forward           A = windows of the images          B = weights
    input gradient    A = windows of the gradient        B = weights, flipped
    weight gradient   A = windows of the images, turned  B = gradient

A strided input gradient is one such product for each phase (h mod stride, w mod stride), over just
the taps that reach the phase. Every output pixel is gathered, and none meets a zero.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilegrad import _lang as tl
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node
from tilegrad._graph.ops import Pair, Shape, Window
from tilegrad._graph.precision import Precision
from tilegrad._kernels.views import BufferView, Coordinates

POINT = Window((1, 1), (1, 1), (0, 0), (1, 1), (1, 1))


@dataclass(frozen=True)
class Axes:
    """Several strided axes, counted through as one."""

    shape: Shape
    strides: Shape

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    def locate(self, position: tl.Integer) -> tl.Index:
        merged = self.merged()
        return tl.dot(tl.unravel(position, merged.shape), merged.strides)

    def merged(self) -> "Axes":
        """The same positions in the fewest axes, and at least one."""
        shape: list[int] = []
        strides: list[int] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if shape and strides[-1] == size * stride:
                shape[-1], strides[-1] = shape[-1] * size, stride
            elif size != 1:
                shape.append(size)
                strides.append(stride)
        return Axes(tuple(shape) or (1,), tuple(strides) or (0,))


@dataclass(frozen=True, kw_only=True)
class Windows:
    """`shape` and `strides` are one group's, as (images, channels, height, width)."""

    buffer: tl.Buffer
    offset: int
    groups: Axes
    shape: Shape
    strides: Shape
    window: Window = POINT

    @cached_property
    def rows(self) -> Axes:
        steps = (self.strides[2 + axis] * self.window.stride[axis] for axis in range(2))
        return Axes((self.shape[0], *self.window.positions), (self.strides[0], *steps))

    @cached_property
    def columns(self) -> Axes:
        steps = (self.strides[2 + axis] * self.window.dilation[axis] for axis in range(2))
        return Axes((*self.window.size, self.shape[1]), (*steps, self.strides[1]))

    @cached_property
    def corner(self) -> int:
        """The offset of the first window's first tap, which may lie in the padding."""
        top, left = self.window.padding
        return self.offset - top * self.strides[2] - left * self.strides[3]

    def locate(
        self, group: tl.Index, row: tl.Index, column: tl.Index
    ) -> tuple[tl.Index, tl.Condition]:
        """An element's offset, and whether it lies in the image rather than in the padding."""
        window = self.window
        _, *position = tl.unravel(row, self.rows.shape)
        tap = tl.unravel(column, self.columns.shape)
        tests = []
        for axis, (before, after) in enumerate(overhang(window, self.shape[2:])):
            if before or after:
                pixel = position[axis] * window.stride[axis] + tap[axis] * window.dilation[axis]
                tests.append((pixel - window.padding[axis]).within(self.shape[2 + axis]))
        offset = self.groups.locate(group) + self.rows.locate(row) + self.columns.locate(column)
        return offset + self.corner, tl.all_of(*tests)


def overhang(window: Window, image: Sequence[int]) -> list[Pair]:
    """How far the windows reach before and after the image, along each axis."""
    result = []
    for axis, size in enumerate(image):
        reach = (window.positions[axis] - 1) * window.stride[axis] - window.padding[axis]
        reach += (window.size[axis] - 1) * window.dilation[axis]
        result.append((max(0, window.padding[axis]), max(0, reach + 1 - size)))
    return result


@dataclass(frozen=True, kw_only=True)
class Matrix:
    buffer: tl.Buffer
    offset: int
    groups: Axes
    rows: Axes
    columns: Axes

    def locate(self, group: tl.Index, row: tl.Index, column: tl.Index) -> tl.Index:
        offset = self.groups.locate(group) + self.rows.locate(row) + self.columns.locate(column)
        return offset + self.offset


@dataclass(frozen=True, kw_only=True)
class Product:
    """`place(group, m, n)` gives an element's coordinates in the result's node.

    Groups that are a `batch` share their columns. A convolution's each have their own.
    The epilogue reads and writes so many bytes for each element. If `winograd` is set, the main
    loop is to use Winograd's algorithm, with tiles of that side.
    """

    name: str
    a: Windows
    b: Matrix
    transposed: bool
    precision: Precision
    dtype: DType
    place: Callable[[tl.Index, tl.Index, tl.Index], Coordinates]
    batch: bool = False
    may_split: bool = True
    b_is_frozen: bool = False
    epilogue_reads: int = 0
    epilogue_writes: int = 0
    winograd: int = 0

    @property
    def epilogue_cycles(self) -> float:
        """What an element's bytes cost a GPU's unit, beyond those of a bare bfloat16 result."""
        return 0.1 * max(0, self.epilogue_reads + self.epilogue_writes - 2)

    @property
    def nbytes(self) -> int:
        """What must come from memory and go there, whatever the plan."""
        operands = self.groups * (math.prod(self.a.shape) + self.k * self.n)
        result = self.groups * self.m * self.n * (self.epilogue_reads + self.epilogue_writes)
        return operands * self.precision.operands.itemsize + result

    @cached_property
    def groups(self) -> int:
        return self.a.groups.size

    @cached_property
    def m(self) -> int:
        return (self.a.columns if self.transposed else self.a.rows).size

    @cached_property
    def n(self) -> int:
        return self.b.columns.size

    @cached_property
    def k(self) -> int:
        return self.b.rows.size

    @cached_property
    def operations(self) -> int:
        return 2 * self.groups * self.m * self.n * self.k

    @cached_property
    def key(self) -> str:
        """Equal for products that the same plan suits."""
        a, b = self.a, self.b
        form = a.shape, a.strides, a.window, b.rows, b.columns, self.transposed, self.may_split
        return f"{self.name} {self.precision.name} {self.dtype.value} {self.groups} {form}"

    @cached_property
    def b_along_k(self) -> bool:
        """Whether B is contiguous along k rather than n."""
        return self.b.columns.strides != (1,) and self.b.rows.merged().strides[-1] == 1

    def locate_a(self, group: tl.Index, m: tl.Index, k: tl.Index) -> tuple[tl.Index, tl.Condition]:
        """An element's offset, and whether it is there to be read. If not, it counts as zero."""
        offset, inside = self.a.locate(group, *((k, m) if self.transposed else (m, k)))
        return offset, tl.all_of(m < self.m, k < self.k, inside)

    def locate_b(self, group: tl.Index, n: tl.Index, k: tl.Index) -> tuple[tl.Index, tl.Condition]:
        return self.b.locate(group, k, n), tl.all_of(n < self.n, k < self.k)


def products(node: Node, first: BufferView, second: BufferView) -> list[Product]:
    """The products that together give a contraction, whose inputs lie at `first` and `second`."""
    match node.op:
        case ops.MatMul():
            return [_dense(node, node.op, first, second)]
        case ops.Conv():
            return [_forward(node, node.op, first, second)]
        case ops.ConvWeightGrad():
            return [_weight_gradient(node, node.op, first, second)]
    assert isinstance(node.op, ops.ConvInputGrad)
    stride = node.op.window.stride
    phases = itertools.product(*(range(min(stride[a], node.shape[2 + a])) for a in range(2)))
    return [_input_gradient(node, node.op, first, second, phase) for phase in phases]


def column_axis(node: Node) -> int:
    """The axis of a contraction's result that its products' groups and columns run along."""
    if isinstance(node.op, ops.MatMul):
        return node.rank - 1
    return 0 if isinstance(node.op, ops.ConvWeightGrad) else 1


def _dense(node: Node, op: ops.MatMul, a: BufferView, b: BufferView) -> Product:
    batch, (m, k), n = node.shape[:-2], node.inputs[0].shape[-2:], node.shape[-1]
    transposed = a.strides[-2] == 1 and a.strides[-1] != 1 and m > 1
    turn = -1 if transposed else 1
    return Product(
        name=f"matmul_{m}x{n}x{k}",
        a=Windows(
            buffer=a.buffer,
            offset=a.offset,
            groups=Axes(batch, a.strides[:-2]),
            shape=(*(m, k)[::turn], 1, 1),
            strides=(*a.strides[-2:][::turn], 0, 0),
        ),
        b=Matrix(
            buffer=b.buffer,
            offset=b.offset,
            groups=Axes(batch, b.strides[:-2]),
            rows=Axes((k,), b.strides[-2:-1]),
            columns=Axes((n,), b.strides[-1:]),
        ),
        transposed=transposed,
        precision=op.precision,
        dtype=node.dtype,
        place=lambda group, row, column: (*tl.unravel(group, batch), row, column),
        batch=True,
    )


def _windows(images: Node, view: BufferView, window: Window, groups: int) -> Windows:
    count, channels, height, width = images.shape
    return Windows(
        buffer=view.buffer,
        offset=view.offset,
        groups=Axes((groups,), (channels // groups * view.strides[1],)),
        shape=(count, channels // groups, height, width),
        strides=view.strides,
        window=window,
    )


def _name(kind: str, op: ops.ConvPass, weights: Shape) -> str:
    outputs, inputs, r, s = weights
    return f"{kind}_{r}x{s}_{inputs * op.groups}_to_{outputs}_at_{op.window.positions[0]}"


def _forward(node: Node, op: ops.Conv, images: BufferView, weights: BufferView) -> Product:
    outputs, inputs, r, s = node.inputs[1].shape
    n, (by_output, by_input, by_r, by_s) = outputs // op.groups, weights.strides

    def place(group: tl.Index, row: tl.Index, column: tl.Index) -> Coordinates:
        image, p, q = tl.unravel(row, (node.shape[0], *op.window.positions))
        return image, group * n + column, p, q

    return Product(
        name=_name("conv", op, node.inputs[1].shape),
        a=_windows(node.inputs[0], images, op.window, op.groups),
        b=Matrix(
            buffer=weights.buffer,
            offset=weights.offset,
            groups=Axes((op.groups,), (n * by_output,)),
            rows=Axes((r, s, inputs), (by_r, by_s, by_input)),
            columns=Axes((n,), (by_output,)),
        ),
        transposed=False,
        precision=op.precision,
        dtype=node.dtype,
        place=place,
        winograd=op.winograd,
    )


def _weight_gradient(
    node: Node, op: ops.ConvWeightGrad, images: BufferView, gradient: BufferView
) -> Product:
    outputs, inputs, r, s = node.shape
    n, (by_image, by_output, by_p, by_q) = outputs // op.groups, gradient.strides

    def place(group: tl.Index, row: tl.Index, column: tl.Index) -> Coordinates:
        *tap, channel = tl.unravel(row, (r, s, inputs))
        return group * n + column, channel, *tap

    return Product(
        name=_name("conv_weight_grad", op, node.shape),
        a=_windows(node.inputs[0], images, op.window, op.groups),
        b=Matrix(
            buffer=gradient.buffer,
            offset=gradient.offset,
            groups=Axes((op.groups,), (n * by_output,)),
            rows=Axes((node.inputs[0].shape[0], *op.window.positions), (by_image, by_p, by_q)),
            columns=Axes((n,), (by_output,)),
        ),
        transposed=True,
        precision=op.precision,
        dtype=node.dtype,
        place=place,
        winograd=op.winograd,
    )


@dataclass(frozen=True)
class Phase:
    """Along one axis, the stride-1 window over the gradient that gives every `stride`th pixel.

    Its tap j is the original window's tap `last_tap - j * tap_step`.
    """

    size: int
    padding: int
    dilation: int
    positions: int
    last_tap: int
    tap_step: int

    @staticmethod
    def of(window: Window, axis: int, pixels: int, phase: int) -> "Phase":
        stride, dilation = window.stride[axis], window.dilation[axis]
        shift, common = phase + window.padding[axis], math.gcd(stride, dilation)
        taps = [tap for tap in range(window.size[axis]) if (shift - tap * dilation) % stride == 0]
        last = taps[-1] if taps else 0
        padding = (last * dilation - shift) // stride if taps else 0
        positions = len(range(phase, pixels, stride))
        return Phase(len(taps), padding, dilation // common, positions, last, stride // common)


def phase_window(rows: Phase, columns: Phase) -> Window:
    return Window(
        (rows.size, columns.size),
        (1, 1),
        (rows.padding, columns.padding),
        (rows.dilation, columns.dilation),
        (rows.positions, columns.positions),
    )


def _input_gradient(
    node: Node,
    op: ops.ConvInputGrad,
    gradient: BufferView,
    weights: BufferView,
    phase: Sequence[int],
) -> Product:
    outputs, n, _, _ = node.inputs[1].shape
    by_output, by_input, by_r, by_s = weights.strides
    rows, columns = (Phase.of(op.window, a, node.shape[2 + a], phase[a]) for a in range(2))
    window, stride, depth = phase_window(rows, columns), op.window.stride, outputs // op.groups

    def place(group: tl.Index, row: tl.Index, column: tl.Index) -> Coordinates:
        image, i, j = tl.unravel(row, (node.shape[0], *window.positions))
        return image, group * n + column, i * stride[0] + phase[0], j * stride[1] + phase[1]

    return Product(
        name=_name("conv_input_grad", op, node.inputs[1].shape),
        a=_windows(node.inputs[0], gradient, window, op.groups),
        b=Matrix(
            buffer=weights.buffer,
            offset=weights.offset + rows.last_tap * by_r + columns.last_tap * by_s,
            groups=Axes((op.groups,), (depth * by_output,)),
            rows=Axes(
                (*window.size, depth), (-rows.tap_step * by_r, -columns.tap_step * by_s, by_output)
            ),
            columns=Axes((n,), (by_input,)),
        ),
        transposed=False,
        precision=op.precision,
        dtype=node.dtype,
        place=place,
        may_split=stride == (1, 1),
        winograd=op.winograd,
    )
