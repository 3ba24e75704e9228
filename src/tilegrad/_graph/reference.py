"""Evaluates a graph in NumPy, by each operation's own reference. Floats are float64."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Constant, Node, toposort
from tilegrad._graph.outputs import MultiOutput


def evaluate(outputs: Sequence[Node], given: Mapping[Node, Array]) -> list[Array]:
    """The values of `outputs`, from those of the nodes `given`."""
    values = {node: held_as(array, node.dtype) for node, array in given.items()}
    for node in toposort(outputs, lambda node: () if node in given else node.inputs):
        if node not in given:
            values[node] = compute(node, [values[each] for each in node.inputs])
    return [values[node] for node in outputs]


def compute(node: Node, inputs: Sequence[Array]) -> Any:
    """The value of one node, from those of its inputs. With several outputs, it is a list."""
    with np.errstate(all="ignore"):
        result = node.op.reference(node, *inputs)
        if isinstance(node.op, MultiOutput):
            return result
        if isinstance(node.op, Constant):  # It keeps its digits, even in a 16-bit type.
            return result.astype(_numpy_type(node.dtype))
        result = held_as(result, node.dtype)
    assert result.shape == node.shape, f"{node} came out with shape {result.shape}"
    return result


def held_as(value: Any, dtype: DType) -> Array:
    """Narrow floats round and integers wrap around, but float32 keeps all of float64's digits."""
    array = np.asarray(value)
    if dtype.is_floating_point and dtype.itemsize < 4:
        array = array.astype(np.float32).astype(dtypes.to_numpy(dtype))
    return array.astype(_numpy_type(dtype))


def _numpy_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype(np.float64) if dtype.is_floating_point else dtypes.to_numpy(dtype)
