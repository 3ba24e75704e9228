"""The operations. Each is plain data; a node adds its inputs, shape and type.

Shapes are logical and images are NCHW. Memory order is the compiler's business.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilegrad._graph.dtypes import DType

Pair = tuple[int, int]
Shape = tuple[int, ...]

TILE, TILED_TAPS = 4, (3, 4, 5)
"""Along an axis with so many taps, a convolution may compute TILE positions together, or half."""


@dataclass(frozen=True)
class Window:
    """A window sliding over height and width. `padding` is that before the first pixel.

    The padding after the last pixel follows from the number of `positions`.
    """

    size: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    positions: Pair

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]


@dataclass(frozen=True)
class Op:
    pass


@dataclass(frozen=True)
class Input(Op):
    """A value from outside the graph, held with its axes in `order`, outermost first."""

    slot: int = -1
    order: Shape = ()


@dataclass(frozen=True)
class Constant(Op):
    """One number everywhere. It is kept as text so that NaN equals NaN and -0.0 is not 0.0."""

    text: str

    @property
    def value(self) -> float:
        return int(self.text) if self.text.lstrip("-").isdigit() else float(self.text)


@dataclass(frozen=True)
class Iota(Op):
    """Each element's position along `axis`."""

    axis: int


@dataclass(frozen=True)
class Random(Op):
    """Draw number `counter + draw` of the stream `key`, given the int32 input [key, counter]."""

    draw: int
    normal: bool


@dataclass(frozen=True)
class Elementwise(Op):
    """A function of inputs that all have the result's shape."""

    name: str


@dataclass(frozen=True)
class Arrange(Op):
    """A copy, held with its axes in `order`."""

    order: Shape


@dataclass(frozen=True)
class Outgoing(Arrange):
    """The copy that is to be message `number`. Nothing else may read it."""

    number: int


@dataclass(frozen=True)
class Message(Op):
    """A stage in summing an outgoing copy over all ranks, in place."""


@dataclass(frozen=True)
class Send(Message):
    """(an outgoing copy, the Send before if there is one): all ranks must keep to one order."""


@dataclass(frozen=True)
class Receive(Message):
    """A Send's sum."""


@dataclass(frozen=True)
class After(Op):
    """The first input, but not to be computed before the second."""


@dataclass(frozen=True)
class View(Op):
    """Every element of the result is an element of the input."""


@dataclass(frozen=True)
class Reshape(View):
    pass


@dataclass(frozen=True)
class Permute(View):
    axes: Shape


@dataclass(frozen=True)
class Expand(View):
    pass


@dataclass(frozen=True)
class Slice(View):
    """result[i] = input[start + i * step]"""

    starts: Shape
    steps: Shape


@dataclass(frozen=True)
class Pad(Op):
    """result[start + i * step] = input[i], and `fill` elsewhere: the transpose of a slice."""

    starts: Shape
    steps: Shape
    fill: Constant


@dataclass(frozen=True)
class Concat(Op):
    axis: int


@dataclass(frozen=True)
class Patches(Op):
    """[n, c, h, w] to [n, c, p, q, taps]: what each position of a window sees."""

    window: Window
    fill: Constant


@dataclass(frozen=True)
class Fold(Op):
    """[n, c, p, q, taps] to [n, c, h, w], adding where windows overlap: Patches transposed."""

    window: Window


@dataclass(frozen=True)
class Take(Op):
    """(table [rows, ...], indices) to [*indices.shape, ...]. Indices are clamped to the table."""


@dataclass(frozen=True)
class ScatterAdd(Op):
    """(values [count, width], indices [count]) to [rows, width]: Take transposed."""


@dataclass(frozen=True)
class Reduce(Op):
    """sum, max, argmax (of one axis; the first wins), mean or variance. Axes stay, as ones."""

    kind: str
    axes: Shape


@dataclass(frozen=True)
class ReduceRuns(Op):
    """(values [rows, width], starts [runs], lengths [runs]) to [runs, width].

    The sum or max of each run of rows, or zero if it is empty; or argmax: the first row that holds
    the max, or -1.
    """

    kind: str


@dataclass(frozen=True)
class Scan(Op):
    """Along each run of rows, row = step(the row before @ weights + bias, the row before, given).

    The inputs are weights [depth, gates, hidden], bias [gates, hidden], given [rows, *, hidden],
    initial [runs, fields, hidden], starts and lengths. The result is [rows + runs, fields, hidden]:
    the initial rows come last, and rows outside every run are undefined. The product takes the
    first `depth` elements of a row. `step` is elementwise, on lists with a node for each field.
    """

    step: Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Sequence[Any]]
    reverse: bool


@dataclass(frozen=True)
class Contraction(Op):
    """Products of two inputs rounded to `precision`, summed in float32."""

    precision: DType


@dataclass(frozen=True)
class MatMul(Contraction):
    """[..., m, k] times [..., k, n], with equal leading axes."""


@dataclass(frozen=True)
class ConvPass(Contraction):
    window: Window
    groups: int


@dataclass(frozen=True)
class Conv(ConvPass):
    """(images [n, c, h, w], weights [k, c / groups, r, s]) to [n, k, p, q]."""


@dataclass(frozen=True)
class ConvInputGrad(ConvPass):
    """(gradient [n, k, p, q], weights) to [n, c, h, w]."""


@dataclass(frozen=True)
class ConvWeightGrad(ConvPass):
    """(images, gradient [n, k, p, q]) to [k, c / groups, r, s]."""


@dataclass(frozen=True)
class Alias(Op):
    """The value of the first input. Aliases only steer differentiation."""


@dataclass(frozen=True)
class Detach(Alias):
    pass


@dataclass(frozen=True, eq=False)
class Variable(Alias):
    """A value whose gradient `owner` wants."""

    owner: Any


@dataclass(frozen=True, eq=False)
class Derivative(Alias):
    """A value whose gradients, one for each further input, come from `rule`."""

    rule: Callable[[Any], Sequence[Any]]


@dataclass(frozen=True)
class Released(Op):
    """A computed value whose history a backward pass has freed."""
