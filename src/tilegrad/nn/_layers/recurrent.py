"""Recurrent layers, over padded tensors, ragged batches and packed sequences."""

import math
from typing import Any, TypeVar

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, constant, reshape, widen
from tilegrad._graph.ops import Segments
from tilegrad._runtime import effects
from tilegrad._tensor.axis_orders import first_two_swapped
from tilegrad._tensor.emulation import lay_out
from tilegrad._tensor.functions import cat, stack
from tilegrad._tensor.ragged import Batch, Ragged, RaggedNodes, record_on_batch
from tilegrad._tensor.tensor import Tensor, checked_tensor
from tilegrad.nn import init
from tilegrad.nn._layers.dropout import check_probability, dropout
from tilegrad.nn._layers.linear import linear
from tilegrad.nn._module import Layer
from tilegrad.nn._packed import PackedSequence
from tilegrad.nn._parameter import Parameter

Steps = TypeVar("Steps", Tensor, Ragged, PackedSequence)


def checked_state(hx: Any, count: int, shape: tuple[int, ...], what: str) -> list[Tensor]:
    """`hx` as a list of `count` tensors of `shape`: [h], or for an LSTM [h, c]."""
    parts = [checked_tensor(part) for part in (hx if isinstance(hx, tuple | list) else [hx])]
    if [part.shape for part in parts] != [shape] * count:
        kind = "a tensor" if count == 1 else "a pair (h, c), each"
        raise ValueError(
            f"{what} is {kind} of shape {list(shape)}, "
            f"not {' and '.join(str(list(part.shape)) for part in parts)}"
        )
    return parts


def check_nonlinearity(nonlinearity: str) -> None:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")


def _direction(
    projected: Node | RaggedNodes,
    cell: ops.RecurrentCell,
    count: int,
    index: int,
    reverse: bool,
    weight: Node,
    bias: Node | None,
    *initial: Node,
) -> list[Node]:
    """One layer's outputs and last states, in one direction, for `count` sequences.

    `projected` is the input times `weight_ih`, plus `bias_ih`. Row `index` of each tensor in
    `initial` is this layer's and direction's state.
    """
    if isinstance(projected, RaggedNodes):
        projected, segments = projected
    else:
        segments = Segments.equal(count, projected.shape[0] // count)
    hidden, wide = weight.shape[1], widen(weight).dtype
    parts = [reshape(ops.narrow(cast(x, wide), 0, index, 1), (count, 1, hidden)) for x in initial]
    first = ops.concat(parts, 1) if parts else constant(0, (count, cell.states, hidden), wide)
    bias = constant(0, weight.shape[:1], wide) if bias is None else bias
    operands = cell, widen(projected), weight, bias, first, segments
    return list(ops.recur(*operands, reverse=reverse, precision=effects.precision()))


class RNNBase(Layer):
    """Takes [length, batch, features], or with `batch_first` [batch, length, features]; one
    sequence [length, features]; or a ragged or packed batch of such. Gives (outputs, last states).
    """

    _cell: ops.RecurrentCell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        check_probability(dropout)
        if min(input_size, hidden_size, num_layers) < 1:
            raise ValueError(
                f"input_size={input_size}, hidden_size={hidden_size} and "
                f"num_layers={num_layers} must all be positive"
            )
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first = bias, batch_first
        self.dropout, self.bidirectional = dropout, bidirectional
        rows = self._cell.gates * hidden_size
        self._all_weights: list[list[str]] = []
        for layer in range(num_layers):
            inputs = hidden_size * self._directions if layer else input_size
            sizes = {"weight_ih": (rows, inputs), "weight_hh": (rows, hidden_size)}
            biases = {"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {}
            for suffix in self._suffixes(layer):
                for name, shape in [*sizes.items(), *biases.items()]:
                    setattr(self, name + suffix, Parameter._filled(0, shape, device, dtype))
                self._all_weights.append([name + suffix for name in (*sizes, *biases)])
        self.reset_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """For each layer and direction."""
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Nothing to do: a program packs the weights as its kernels need them."""

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _suffixes(self, layer: int) -> list[str]:
        """The endings of a layer's parameter names, one for each direction."""
        return [f"_l{layer}", f"_l{layer}_reverse"][: self._directions]

    def forward(self, input: Steps, hx: Any = None) -> tuple[Steps, Any]:
        if isinstance(input, PackedSequence):
            sequences, last = self._run(input._sequences(), hx)
            return input._holding(sequences), last
        return self._run(input, hx)

    def _run(self, input: Batch, hx: Any) -> tuple[Batch, Any]:
        if isinstance(input, Ragged):
            if input._values.ndim != 2:
                raise ValueError(
                    f"{type(self).__name__} takes ragged items of shape [length, features], "
                    f"not {input}"
                )
            steps = input._ending_in((self.input_size,), type(self).__name__)
            outputs, last = self._layers(steps, len(input), self._initial(hx, len(input)), input)
            return input._with(outputs), self._as_hx(last)
        shape = checked_tensor(input).shape
        if len(shape) not in (2, 3) or shape[-1] != self.input_size or 0 in shape:
            axes = "batch, length" if self.batch_first else "length, batch"
            raise ValueError(
                f"this {type(self).__name__} takes [{axes}, {self.input_size}] or "
                f"[length, {self.input_size}], not empty; the input is {list(shape)}"
            )
        if len(shape) == 2:
            first = self._initial(hx)
            outputs, last = self._layers(input, 1, first)
            return outputs, self._as_hx(last.squeeze(1))
        x = input if self.batch_first else input.transpose(0, 1)
        count, length, _ = x.shape
        first = self._initial(hx, count)
        outputs, last = self._layers(x.flatten(0, 1), count, first)
        outputs = lay_out(outputs.view(count, length, -1).clone(), first_two_swapped)
        return outputs if self.batch_first else outputs.transpose(0, 1), self._as_hx(last)

    def _initial(self, hx: Any, *batch: int) -> list[Tensor]:
        """The parts of the initial state, or an empty list if none is given."""
        if hx is None:
            return []
        shape = self.num_layers * self._directions, *batch, self.hidden_size
        what = f"the initial state of this {type(self).__name__}"
        return checked_state(hx, self._cell.states, shape, what)

    def _as_hx(self, last: Tensor) -> Any:
        """[..., states, hidden] as users get it: h, or for an LSTM (h, c)."""
        states = tuple(last[..., number, :].contiguous() for number in range(self._cell.states))
        return states if len(states) > 1 else states[0]

    def _layers(
        self, x: Tensor, count: int, initial: list[Tensor], ragged: Ragged | None = None
    ) -> tuple[Tensor, Tensor]:
        """`x` holds the steps of `count` sequences, which are equally long unless `ragged`."""
        finals: list[Tensor] = []
        for layer in range(self.num_layers):
            x = dropout(x, self.dropout, self.training) if layer else x
            outputs = []
            for suffix in self._suffixes(layer):
                w_ih, w_hh = (getattr(self, name + suffix) for name in ("weight_ih", "weight_hh"))
                b_ih, b_hh = (getattr(self, name + suffix, None) for name in ("bias_ih", "bias_hh"))
                projected = linear(x, w_ih, b_ih)
                settings = self._cell, count, len(finals), suffix.endswith("reverse")
                batch = projected if ragged is None else ragged._with(projected)
                output, final = record_on_batch(_direction, batch, *settings, w_hh, b_hh, *initial)
                outputs.append(output)
                finals.append(final)
            x = cat(outputs, 1)
        return x, stack(finals)


class RNN(RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        check_nonlinearity(nonlinearity)
        vars(self)["_cell"] = ops.TANH_CELL if nonlinearity == "tanh" else ops.RELU_CELL
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity


class GRU(RNNBase):
    _cell = ops.GRU_CELL


class LSTM(RNNBase):
    _cell = ops.LSTM_CELL
