"""Layer, group and RMS normalisation, and the scale and shift that all norms share."""

from collections.abc import Sequence

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, constant, widen
from tilegrad._graph.ops import clamped
from tilegrad._runtime import effects
from tilegrad._tensor.arguments import Dims, axes_of, floats, integers, operand
from tilegrad._tensor.axis_orders import input_format, like_input, ordered
from tilegrad._tensor.emulation import lay_out
from tilegrad._tensor.operations.reductions import vector_norm
from tilegrad._tensor.ragged import Batch, Ragged
from tilegrad._tensor.tensor import Tensor, record, recorded
from tilegrad.nn import init
from tilegrad.nn._module import Layer
from tilegrad.nn._parameter import Parameter, for_weight

_MACHINE_EPSILON = {DType.float32: 2.0**-23, DType.float64: 2.0**-52}


def with_channels(input: Node, what: str) -> Node:
    """`input`, checked to be floats of shape [batch, channels, ...]."""
    x = floats(input, what)
    if x.rank < 2:
        raise ValueError(f"{what} takes [batch, channels, ...], not shape {list(x.shape)}")
    return x


def channel_values(values: Node | None, default: float, x: Node) -> Node:
    """One value for each channel of `x`, widened and shaped to broadcast. None gives `default`."""
    if values is not None and operand(values).shape != x.shape[1:2]:
        raise ValueError(
            f"a normalisation of {values.size} channels cannot take shape {list(x.shape)}, "
            f"which has {x.shape[1]}; give it the previous layer's number of outputs"
        )
    vector = constant(default, x.shape[1:2]) if values is None else widen(operand(values))
    return ops.per_channel(vector, x.rank)


def layer_norm(
    input: Batch,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Batch:
    """Normalise over the trailing dimensions, which must be `normalized_shape`."""
    if isinstance(input, Ragged):
        steps = input._ending_in(integers([normalized_shape]), "layer norm")
        return input._with(layer_norm(steps, normalized_shape, weight, bias, eps))
    return record(
        _layer_norm, for_weight(input, weight), integers([normalized_shape]), weight, bias, eps
    )


def _layer_norm(
    input: Node, shape: ops.Shape, weight: Node | None, bias: Node | None, eps: float
) -> Node:
    x = floats(input, "layer norm")
    given = [x.shape[-len(shape) :], *(each.shape for each in (weight, bias) if each is not None)]
    if any(each != shape for each in given):
        raise ValueError(
            f"layer norm over {list(shape)} needs a weight and bias of that shape, and an input "
            f"that ends in it, unlike {list(x.shape)}; change normalized_shape"
        )
    scale, shift = (None if each is None else operand(each) for each in (weight, bias))
    effects.saves_operands(weight)
    effects.saves_operands(bias, how=effects.Saved.NOT)
    y, _, _ = ops.norm(x, range(x.rank - len(shape), x.rank), scale, shift, eps)
    return y


def rms_norm(
    input: Batch,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Batch:
    """Divide by the root mean square of the trailing dimensions, which are `normalized_shape`.

    It computes in float32 at least, and returns the input's type. `eps` defaults to the machine
    epsilon of the type that it computes in.
    """
    shape = integers([normalized_shape])
    if isinstance(input, Ragged):
        return input._with(rms_norm(input._ending_in(shape, "RMS norm"), shape, weight, eps))
    if not input.is_floating_point():
        raise TypeError(f"RMS norm takes floats, not {input.dtype}; use .float()")
    if not shape or input.shape[-len(shape) :] != shape:
        raise ValueError(
            f"RMS norm over {list(shape)} needs an input that ends in those sizes, unlike "
            f"{list(input.shape)}; change normalized_shape"
        )
    if weight is not None and weight.shape != shape:
        raise ValueError(
            f"RMS norm over {list(shape)} needs a weight of that shape, not {list(weight.shape)}"
        )
    x = input.float() if input.element_size() < 4 else input
    mean_square = (x * x).mean(tuple(range(-len(shape), 0)), keepdim=True)
    y = x * (mean_square + (_MACHINE_EPSILON[x.dtype] if eps is None else eps)).rsqrt()
    return lay_out((y if weight is None else y * weight).to(input.dtype), input_format, input)


def _check_groups(groups: int, channels: int) -> None:
    if groups < 1 or channels % groups:
        raise ValueError(f"num_groups={groups} must divide the {channels} channels")


@recorded
@ordered(input_format)
def group_norm(
    input: Node,
    num_groups: int,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
) -> Node:
    """Normalise each sample's groups of channels."""
    x = with_channels(input, "group norm")
    scale, shift = channel_values(weight, 1, x), channel_values(bias, 0, x)
    _check_groups(num_groups, x.shape[1])
    effects.saves_operands(weight)
    effects.saves_operands(bias, how=effects.Saved.NOT)
    y, _, _ = ops.norm(x, range(2, x.rank), scale, shift, eps, group=x.shape[1] // num_groups)
    return y


@recorded
@ordered(like_input)
def normalize(input: Node, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Node:
    """Scale to a p-norm of one along `dim`."""
    x = floats(input, "normalize")
    length = clamped(vector_norm(x, p, axes_of(dim, x.shape)), eps, None)
    return cast(widen(x) / length, x.dtype)


class Affine(Layer):
    """A normalisation's optional scale and shift."""

    def _add_affine(
        self,
        shape: tuple[int, ...],
        affine: bool,
        bias: bool,
        device: str | None,
        dtype: DType | None,
    ) -> None:
        for name, value, present in ("weight", 1, affine), ("bias", 0, affine and bias):
            parameter = Parameter._filled(value, shape, device, dtype) if present else None
            self.register_parameter(name, parameter)

    def reset_parameters(self) -> None:
        for parameter, value in (self.weight, 1), (self.bias, 0):
            if parameter is not None:
                init.constant_(parameter, value)


class LayerNorm(Affine):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = integers([normalized_shape]), eps
        self.elementwise_affine = elementwise_affine
        self._add_affine(self.normalized_shape, elementwise_affine, bias, device, dtype)
        self.reset_parameters()

    def forward(self, input: Batch) -> Batch:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Layer):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = integers([normalized_shape]), eps
        self.elementwise_affine = elementwise_affine
        self.register_parameter("weight", None)
        if elementwise_affine:
            self.weight = Parameter._filled(1, self.normalized_shape, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            init.ones_(self.weight)

    def forward(self, x: Batch) -> Batch:
        weight = self.weight
        return rms_norm(for_weight(x, weight), self.normalized_shape, weight, self.eps)


class GroupNorm(Affine):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        _check_groups(num_groups, num_channels)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self._add_affine((num_channels,), affine, bias, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        return group_norm(for_weight(input, weight), self.num_groups, weight, self.bias, self.eps)
