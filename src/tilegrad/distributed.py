"""Data-parallel training over MPI: start the script with `mpiexec -n 2 python script.py`.

Every rank must make the same calls in the same order. Without mpiexec there is one rank, and the
same script runs unchanged.
"""

from collections.abc import Iterable

import numpy as np

from tilegrad._backends import registry
from tilegrad._graph.node import Node, constant, detach, reshape, widen
from tilegrad._runtime import effects
from tilegrad._runtime.averaging import averaged
from tilegrad._runtime.ranks import world
from tilegrad._runtime.trace import refuse_while_tracing
from tilegrad._tensor.core import read, result
from tilegrad._tensor.devices import named
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._module import Module

__all__ = [
    "average",
    "average_gradients",
    "barrier",
    "broadcast_state",
    "get_device",
    "get_rank",
    "get_world_size",
]


def get_rank() -> int:
    return ranks.rank if (ranks := world()) else 0


def get_world_size() -> int:
    return ranks.size if (ranks := world()) else 1


def get_device(device: str = "auto") -> str:
    """This rank's own device of that kind. The ranks of a machine take its GPUs in turn."""
    if (ranks := world()) is None or ":" in device:
        return named(device).name
    names = registry.alike(device)
    return named(names[ranks.local_rank % len(names)]).name


def barrier() -> None:
    """Wait until every rank has come this far."""
    refuse_while_tracing("ranks wait for each other", "Call barrier() outside.")
    if ranks := world():
        ranks.total(0)


def broadcast_state(model: Module) -> None:
    """Give every rank the parameters and buffers of rank 0's model."""
    refuse_while_tracing("a model is broadcast", "Do that before the first call.")
    if ranks := world():
        state = {name: np.array(x.numpy()) for name, x in model.state_dict().items()}
        for array in state.values():
            ranks.broadcast(array)
        model.load_state_dict(state)


def _weight(samples: float | Tensor) -> Node:
    if isinstance(samples, Tensor):
        return widen(reshape(detach(read(samples)), ()))
    if not samples >= 0:
        raise ValueError(f"samples is the size of this rank's share of the batch, not {samples}")
    return constant(samples)


def average(tensor: Tensor, samples: float | Tensor = 1) -> Tensor:
    """The mean of every rank's `tensor`, each counted `samples` times. It has no gradient."""
    x, weight = widen(detach(read(tensor))), _weight(samples)
    return result(averaged([x], weight)[0] if world() else x, tensor)


def average_gradients(parameters: Iterable[Tensor], samples: float | Tensor = 1) -> None:
    """Replace each gradient with its mean over the ranks, each counted `samples` times.

    Call it between `backward()` and the optimizer's step, with the size of this rank's share of the
    batch. In a compiled step, each gradient is on its way while the backward pass goes on.
    """
    weight = _weight(samples)
    found = ((each._gradient_cell(), each._read_gradient()) for each in list(parameters)[::-1])
    gradients = {cell: gradient for cell, gradient in found if gradient is not None}
    if world() and gradients:
        effects.write(dict(zip(gradients, averaged([*gradients.values()], weight), strict=True)))
