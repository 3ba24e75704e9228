"""A tensor's gradient, and the backward pass that adds to it."""

from typing import Any

from tilegrad._graph import gradients, ops
from tilegrad._graph.node import Node, cast, constant, detach
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.trace import active_trace
from tilegrad._tensor import handles
from tilegrad._tensor.base import TensorBase
from tilegrad._tensor.grad_mode import enable_grad


class Autograd(TensorBase):
    def _gradient_cell(self) -> Cell:
        if self._gradient is None:
            value = self._value
            self._gradient = Cell(self._device, value.shape, value.dtype, present=False)
            if self._trace is not None:  # Each call makes this tensor anew, without a gradient.
                self._trace.presence[self._gradient] = False
        return self._gradient

    def _read_gradient(self) -> Node | None:
        cell = self._gradient_cell()
        return effects.read(cell) if effects.is_present(cell) else None

    @property
    def grad(self) -> Any:
        """The gradient, or None. It follows later backward passes until it is assigned."""
        cell = self._gradient_cell()
        return handles.lend(self._plain_class(), cell, "grad") if effects.is_present(cell) else None

    @grad.setter
    def grad(self, gradient: "TensorBase | None") -> None:
        cell = self._gradient_cell()
        if gradient is None:
            handles.recall(cell)
            effects.clear(cell)
        elif gradient._value.shape != cell.shape:
            raise ValueError(
                f"a gradient of shape {list(gradient._value.shape)} does not fit {list(cell.shape)}"
            )
        elif gradient._value is not cell:
            handles.recall(cell)
            effects.write({cell: gradient._read()})

    def backward(
        self, gradient: "TensorBase | None" = None, retain_graph: bool | None = None
    ) -> None:
        """Add this tensor's gradient to the `grad` of every leaf that it comes from."""
        with enable_grad():
            output = self._read()
        totals: dict[Cell, Node] = {}
        for variable, part in gradients.backward(output, _seed(output, gradient)).items():
            assert isinstance(variable.op, ops.RequiresGrad)
            owner = variable.op.owner
            if not owner.requires_grad:  # It was frozen after the forward pass.
                continue
            before = totals.get(owner._gradient_cell()) or owner._read_gradient()
            totals[owner._gradient_cell()] = part if before is None else before + part
        effects.write(totals)
        if not retain_graph and not active_trace.get():
            for node in gradients.history(output):
                if node.data is not None and not isinstance(node.op, ops.RequiresGrad):
                    node.op, node.inputs = ops.Released(), ()


def _seed(output: Node, gradient: TensorBase | None) -> Node:
    if not output.tracked:
        raise RuntimeError(
            "backward() needs a tensor that comes from one that requires grad. The results of a "
            "compiled function do not: call backward() inside it"
        )
    if gradient is None:
        if output.size != 1:
            raise RuntimeError(
                f"backward() on shape {list(output.shape)} needs a gradient; or call .sum() first"
            )
        return constant(1, output.shape, output.dtype)
    if gradient._value.shape != output.shape:
        raise ValueError(
            f"a gradient of shape {list(gradient._value.shape)} does not fit {list(output.shape)}"
        )
    return cast(detach(gradient._read()), output.dtype)
