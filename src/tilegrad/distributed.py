"""Data-parallel training over MPI: start the script with `mpiexec -n 2 python script.py`.

Every rank must make the same calls in the same order. Without mpiexec there is one rank, and the
same script runs unchanged.
"""

from collections.abc import Iterable

import numpy as np

from tilegrad._backends import registry
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, Operand, constant, reshape, widen
from tilegrad._runtime.distributed.averaging import averaged
from tilegrad._runtime.distributed.ranks import world
from tilegrad._runtime.tape import flush, needs_python, thread
from tilegrad._tensor.devices import named
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.recording import number
from tilegrad._tensor.tensor import Tensor, assign, checked_tensor, record, record_many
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
    needs_python("ranks wait for each other")
    flush()
    if ranks := world():
        ranks.total(0)


def broadcast_state(model: Module) -> None:
    """Give every rank the parameters and buffers of rank 0's model."""
    needs_python("a model is broadcast")
    flush()
    if ranks := world():
        state = {name: np.array(x) for name, x in model.state_dict().items()}
        for array in state.values():
            ranks.broadcast(array)
        model.load_state_dict(state)


def _weight(samples: float | Tensor) -> object:
    if isinstance(samples, Tensor):
        return samples
    if not samples >= 0:
        raise ValueError(f"samples is the size of this rank's share of the batch, not {samples}")
    return number(float(samples), DType.float32)


def _averaged(samples: Operand, *values: Node) -> list[Node]:
    weight = widen(reshape(samples, ())) if isinstance(samples, Node) else constant(samples)
    return averaged(values, weight)


def _exchange() -> None:
    """Start the recorded sums now, so that every rank sends at the same point."""
    if thread.call is None:
        flush()


def average(tensor: Tensor, samples: float | Tensor = 1) -> Tensor:
    """The mean of every rank's `tensor`, each counted `samples` times. It has no gradient."""
    weight = _weight(samples)
    with no_grad():
        if not world():
            return record(widen, checked_tensor(tensor))
        (mean,) = record_many(_averaged, weight, checked_tensor(tensor))
    _exchange()
    return mean


def average_gradients(parameters: Iterable[Tensor], samples: float | Tensor = 1) -> None:
    """Replace each gradient with its mean over the ranks, each counted `samples` times.

    Call it between `backward()` and the optimizer's step, with the size of this rank's share of the
    batch. In a compiled step, each gradient is on its way while the backward pass goes on.
    """
    weight = _weight(samples)
    if not world():
        return
    if thread.loss_scale is not None:  # A rank that overflowed adds zeros, and steps with the rest.
        thread.loss_scale.overflowed = None
    found = (each.grad for each in reversed(list(parameters)))
    if gradients := [each for each in found if each is not None]:
        with no_grad():
            assign(*zip(gradients, record_many(_averaged, weight, *gradients), strict=True))
        _exchange()
