"""What each operation means, in NumPy: floats are float64, and nothing here is meant to be fast."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilegrad._graph import dtypes, ops, philox
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node, ancestry
from tilegrad._graph.ops import Shape

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "floor", "exp", "expm1", "log", "log1p")},
    **{name: getattr(np, name) for name in ("sqrt", "tanh", "sin", "cos", "maximum", "minimum")},
    "cast": lambda x: x,
    "neg": np.negative,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "pow": np.power,
    "fma": lambda a, b, c: a * b + c,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "where": np.where,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "max": np.max,
    "mean": np.mean,
    "variance": np.var,
    "argmax": lambda x, axes, keepdims: np.argmax(x, *axes, keepdims=keepdims),
}


def evaluate(outputs: Sequence[Node], given: Mapping[Node, Array]) -> list[Array]:
    """The values of `outputs`, from those of the nodes `given`."""
    values = {node: held_as(array, node.dtype) for node, array in given.items()}
    for node in ancestry(outputs, lambda node: () if node in given else node.inputs):
        if node not in given:
            values[node] = compute(node, [values[each] for each in node.inputs])
    return [values[node] for node in outputs]


def compute(node: Node, inputs: Sequence[Array]) -> Array:
    """The value of one node, from those of its inputs."""
    with np.errstate(all="ignore"):
        if isinstance(node.op, ops.Constant):  # Keeps its digits, even if it is bfloat16.
            return np.full(node.shape, node.op.value, _numpy_type(node.dtype))
        result = held_as(_compute(node, inputs), node.dtype)
    assert result.shape == node.shape, f"{node} came out with shape {result.shape}"
    return result


def held_as(value: Any, dtype: DType) -> Array:
    """bfloat16 rounds and integers wrap around, but float32 keeps all of float64's digits."""
    array = np.asarray(value)
    if dtype is DType.bfloat16:
        array = array.astype(np.float32).astype(dtypes.to_numpy(dtype))
    return array.astype(_numpy_type(dtype))


def _numpy_type(dtype: DType) -> np.dtype[Any]:
    return np.dtype(np.float64) if dtype.is_floating_point else dtypes.to_numpy(dtype)


def _compute(node: Node, inputs: Sequence[Array]) -> Any:
    x = inputs[0] if inputs else np.empty(0)
    match node.op:
        case ops.Iota(axis):
            return np.indices(node.shape)[axis]
        case ops.Random(draw, normal):
            return _random(node.shape, int(x[0]), int(x[1]) + draw, normal)
        case ops.Elementwise(name):
            return _FUNCTIONS[name](*inputs)
        case ops.Alias() | ops.Arrange():
            return x
        case ops.Reshape():
            return x.reshape(node.shape)
        case ops.Permute(axes):
            return x.transpose(axes)
        case ops.Expand():
            return np.broadcast_to(x, node.shape)
        case ops.Slice(starts, steps):
            return x[_grid(starts, steps, node.shape)]
        case ops.Pad(starts, steps, fill):
            result = np.full(node.shape, fill.value, x.dtype)
            result[_grid(starts, steps, x.shape)] = x
            return result
        case ops.Concat(axis):
            return np.concatenate(inputs, axis)
        case ops.Patches(window, fill):
            return _patches(x, window, fill.value)
        case ops.Fold(window):
            return _fold(x, window, node.shape)
        case ops.Take():
            return np.take(x, inputs[1], axis=0, mode="clip")
        case ops.ScatterAdd():
            result = np.zeros(node.shape)
            np.add.at(result, np.clip(inputs[1].astype(np.int64), 0, node.shape[0] - 1), x)
            return result
        case ops.Reduce(kind, axes):
            return _REDUCTIONS[kind](x, axes, keepdims=True)
        case ops.ReduceRuns(kind):
            return [_reduce_run(kind, x, *run) for run in zip(*inputs[1:], strict=True)]
        case ops.Scan() as op:
            return _scan(op, *inputs)
        case ops.MatMul(precision):
            return held_as(x, precision) @ held_as(inputs[1], precision)
        case ops.ConvPass(precision) as op:
            return _convolution(
                op, held_as(x, precision), held_as(inputs[1], precision), node.shape
            )
    raise ValueError(f"{node} has no value of its own: it must be given")


def _random(shape: Shape, key: int, draw: int, normal: bool) -> Any:
    """A word's top 24 bits make a uniform number, and Box and Muller's method a normal one."""
    words = philox.words(key, np.arange(math.prod(shape)).reshape(shape), draw)
    first, second = (word // 256 / 2**24 for word in words)
    return np.sqrt(-2 * np.log(1 - first)) * np.cos(2 * np.pi * second) if normal else first


def _reduce_run(kind: str, x: Array, start: int, length: int) -> Any:
    if not length:
        return np.full(x.shape[1], -1 if kind == "argmax" else 0)
    (result,) = _REDUCTIONS[kind](x[start : start + length], (0,), keepdims=True)
    return result + start if kind == "argmax" else result


def _scan(op: ops.Scan, *inputs: Array) -> Array:
    weights, bias, given, initial, starts, lengths = inputs
    result = np.concatenate([np.zeros((len(given), *initial.shape[1:])), initial])
    for before, start, length in zip(initial, starts, lengths, strict=True):
        for row in range(start, start + length)[:: -1 if op.reverse else 1]:
            sums = np.tensordot(before.ravel()[: len(weights)], weights, 1) + bias
            parts = [
                {Node(ops.Input(), (), x.shape, DType.float32): x for x in fields}
                for fields in (sums, before, given[row])
            ]
            result[row] = evaluate(op.step(*map(list, parts)), parts[0] | parts[1] | parts[2])
            before = result[row]
    return result


def _grid(starts: Shape, steps: Shape, shape: Shape) -> Any:
    axes = zip(starts, steps, shape, strict=True)
    return np.ix_(*(start + step * np.arange(size) for start, step, size in axes))


def _taps(window: ops.Window, image: Shape) -> Iterator[tuple[Any, Any]]:
    """For each tap, the index of the positions at which it lies inside, and that of the pixels."""
    for tap, offsets in enumerate(itertools.product(*map(range, window.size))):
        positions, pixels = [], []
        for axis, offset in enumerate(offsets):
            start = offset * window.dilation[axis] - window.padding[axis]
            pixel = start + window.stride[axis] * np.arange(window.positions[axis])
            inside = (pixel >= 0) & (pixel < image[axis])
            positions.append(np.flatnonzero(inside))
            pixels.append(pixel[inside])
        yield (..., *np.ix_(*positions), tap), (..., *np.ix_(*pixels))


def _patches(x: Array, window: ops.Window, fill: float = 0) -> Array:
    result = np.full((*x.shape[:2], *window.positions, window.taps), fill, x.dtype)
    for positions, pixels in _taps(window, x.shape[2:]):
        result[positions] = x[pixels]
    return result


def _fold(x: Array, window: ops.Window, shape: Shape) -> Array:
    result = np.zeros(shape, x.dtype)
    for positions, pixels in _taps(window, shape[2:]):
        result[pixels] += x[positions]
    return result


def _convolution(op: ops.ConvPass, a: Array, b: Array, shape: Shape) -> Any:
    """n: sample, g: group, c: input channel, k: output channel, p and q: position, t: tap."""
    window, groups = op.window, op.groups

    def grouped(x: Array) -> Array:
        return x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])

    def filters(x: Array) -> Array:
        return x.reshape(groups, x.shape[0] // groups, x.shape[1], window.taps)

    if isinstance(op, ops.ConvInputGrad):
        terms = np.einsum("ngkpq,gkct->ngcpqt", grouped(a), filters(b), optimize=True)
        return _fold(terms.reshape(*shape[:2], *terms.shape[3:]), window, shape)
    seen = grouped(_patches(a, window))
    if isinstance(op, ops.ConvWeightGrad):
        return np.einsum("ngcpqt,ngkpq->gkct", seen, grouped(b), optimize=True).reshape(shape)
    return np.einsum("ngcpqt,gkct->ngkpq", seen, filters(b), optimize=True).reshape(shape)
