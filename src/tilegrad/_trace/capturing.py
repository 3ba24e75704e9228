"""A function's operations as a graph, for writers of other formats. Nothing runs."""

from collections.abc import Callable, Sequence
from typing import Any

from tilegrad._backends import registry
from tilegrad._backends.interface import Device
from tilegrad._graph.node import Node, Operand, toposort
from tilegrad._runtime import effects
from tilegrad._runtime.calls import Call, Observations
from tilegrad._runtime.entries import evaluate
from tilegrad._runtime.storage import Storage, leaf
from tilegrad._runtime.tape import Tape, flush, lock, needs_python, thread
from tilegrad._tensor.recording import slot_of
from tilegrad._tensor.tensor import Tensor


def captured(
    function: Callable[..., Any], inputs: Sequence[Tensor], device: Device
) -> tuple[list[Node], list[Node]]:
    """The nodes of the inputs and the outputs. A leaf's data is a cell or a storage."""
    needs_python("a model is exported")
    with lock:
        flush()
        tape, observed, outer = thread.tape(device), Observations(), thread.call
        thread.call = Call(device=device, watched=observed, refusal="which cannot be exported")
        try:
            slots = [slot_of(each, tape, tracked=False) for each in inputs]
            given = function(*inputs)
            outputs = given if isinstance(given, list | tuple) else [given]
            if not outputs or not all(isinstance(each, Tensor) for each in outputs):
                raise TypeError(
                    "to be exported, a model must return a tensor, or a list of tensors"
                )
            slots += [slot_of(each, tape, tracked=False) for each in outputs]
            own = {*observed.made, *(each._cell for each in inputs)}
            if any(cell.storage is not None and cell not in own for cell in tape.pending_cells()):
                raise ValueError(
                    "the model changes its state in eval mode, which cannot be exported"
                )
            values = _nodes(tape, observed)
        finally:
            thread.call = outer
            for each in thread.tapes.values():
                each.discard()
    nodes = [values[slot] for slot in slots]
    for node in toposort(nodes):
        if isinstance(node.data, effects.Table):
            node.data = Storage.of(node.data.array, registry.device("cpu"))
    return nodes[: len(inputs)], nodes[len(inputs) :]


def _nodes(tape: Tape, observed: Observations) -> list[Node]:
    given: dict[int, Operand] = {slot: x.value for slot, x in tape.numbers_by_slot().items()}
    for snapshot, slot in tape.inputs.items():
        given[slot] = node = leaf(snapshot.storage)
        node.data = observed.inputs[slot]
    with effects.collecting(effects.Effects()):
        return evaluate(tape.entries, given)
