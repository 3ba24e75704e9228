"""One step of a recurrent layer, for loops that the user writes."""

import math
from typing import Any, ClassVar

from tilegrad._graph.dtypes import DType
from tilegrad._tensor.tensor import Tensor, checked_tensor
from tilegrad.nn import init
from tilegrad.nn._layers.linear import linear
from tilegrad.nn._layers.recurrent import check_nonlinearity, checked_state
from tilegrad.nn._module import Layer
from tilegrad.nn._parameter import Parameter, for_weight


class _Cell(Layer):
    """Takes [batch, features] or [features], and the last state or None. Gives the next state."""

    _gates: ClassVar[int]
    _states: ClassVar[int] = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        rows = self._gates * hidden_size
        self.weight_ih = Parameter._filled(0, (rows, input_size), device, dtype)
        self.weight_hh = Parameter._filled(0, (rows, hidden_size), device, dtype)
        for name in "bias_ih", "bias_hh":
            parameter = Parameter._filled(0, (rows,), device, dtype) if bias else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(max(self.hidden_size, 1))
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _projections(self, input: Tensor, hx: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The projections of the input and of h, and the old state: h, or for an LSTM c."""
        name, input = type(self).__name__, for_weight(checked_tensor(input), self.weight_ih)
        if input.ndim not in (1, 2) or input.shape[-1] != self.input_size:
            raise ValueError(
                f"this {name} takes [batch, {self.input_size}] or [{self.input_size}], "
                f"not {list(input.shape)}"
            )
        shape = (*input.shape[:-1], self.hidden_size)
        if hx is None:
            hx = [input.new_zeros(shape)] * self._states
        parts = checked_state(hx, self._states, shape, f"the state of this {name}")
        return (
            checked_tensor(linear(input, self.weight_ih, self.bias_ih)),
            checked_tensor(linear(parts[0], self.weight_hh, self.bias_hh)),
            for_weight(parts[-1], self.weight_hh),
        )


class RNNCell(_Cell):
    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        check_nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        x, h, _ = self._projections(input, hx)
        return (x + h).tanh() if self.nonlinearity == "tanh" else (x + h).relu()


class GRUCell(_Cell):
    _gates = 3

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        *projections, hidden = self._projections(input, hx)
        x, h = (each.chunk(3, -1) for each in projections)
        reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
        candidate = (x[2] + reset * h[2]).tanh()
        return candidate + update * (hidden - candidate)


class LSTMCell(_Cell):
    _gates, _states = 4, 2

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        x, h, c = self._projections(input, hx)
        input_gate, forget_gate, candidate, output_gate = (x + h).chunk(4, -1)
        c = forget_gate.sigmoid() * c + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * c.tanh(), c
