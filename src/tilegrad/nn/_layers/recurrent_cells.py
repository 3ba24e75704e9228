"""One step of a recurrent layer, for loops that the user writes."""

import math
from typing import Any, ClassVar

from tilegrad._graph.dtypes import DType
from tilegrad._tensor.tensor import Tensor, checked_tensor
from tilegrad.nn import init
from tilegrad.nn._layers.linear import linear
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
            made = Parameter._filled(0, (rows,), device, dtype) if bias else None
            self.register_parameter(name, made)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(max(self.hidden_size, 1))
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _shares(self, input: Tensor, hx: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The input's and the state's shares of the gates, and the last part of the state."""
        name, input = type(self).__name__, for_weight(checked_tensor(input), self.weight_ih)
        if input.ndim not in (1, 2) or input.shape[-1] != self.input_size:
            raise ValueError(
                f"this {name} takes [batch, {self.input_size}] or [{self.input_size}], "
                f"not {list(input.shape)}"
            )
        shape = (*input.shape[:-1], self.hidden_size)
        if hx is None:
            hx = [input.new_zeros(shape)] * self._states
        parts = [checked_tensor(x) for x in (hx if isinstance(hx, tuple | list) else [hx])]
        if [part.shape for part in parts] != [shape] * self._states:
            kind = "a tensor" if self._states == 1 else "a pair (h, c), each"
            raise ValueError(
                f"the state of this {name} is {kind} of shape {list(shape)}, "
                f"not {' and '.join(str(list(part.shape)) for part in parts)}"
            )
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
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        new, old, _ = self._shares(input, hx)
        return (new + old).tanh() if self.nonlinearity == "tanh" else (new + old).relu()


class GRUCell(_Cell):
    _gates = 3

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        *shares, hidden = self._shares(input, hx)
        new, old = (each.chunk(3, -1) for each in shares)
        reset, update = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
        candidate = (new[2] + reset * old[2]).tanh()
        return candidate + update * (hidden - candidate)


class LSTMCell(_Cell):
    _gates, _states = 4, 2

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        new, old, memory = self._shares(input, hx)
        admit, keep, candidate, emit = (new + old).chunk(4, -1)
        memory = keep.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
        return emit.sigmoid() * memory.tanh(), memory
