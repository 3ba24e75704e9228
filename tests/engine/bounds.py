"""Running error analysis: how far float32 arithmetic may stray from each reference value.

Every node gets a bound for each element, from its inputs' bounds, its own rounding and the length
of its sum. Moving data and summing small integers add nothing, so those must come out exactly. A
decision that rounding could flip has an infinite bound.
"""

import itertools
import math

import numpy as np

from tilegrad._graph import ops, reference
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, toposort
from tilegrad._graph.precision import FLOAT32

ROUNDING, SMALLEST, LARGEST = 2.0**-24, 2.0**-126, float(np.finfo(np.float32).max)

# In roundings. OpenCL allows 2.5 units in the last place for division, and 3 for a square root.
_ROUNDINGS = {"add": 1, "sub": 1, "mul": 1, "fma": 1, "cast": 1, "div": 5, "sqrt": 6}
_ROUNDINGS |= dict.fromkeys(["exp", "sin", "cos"], 4) | dict.fromkeys(["log", "sigmoid", "erf"], 8)
_ROUNDINGS |= dict.fromkeys(["expm1", "log1p", "tanh", "pow"], 12)


def evaluate(outputs, given):
    """Each output's reference value and bound."""
    known = {n: (reference.held_as(x, n.dtype), np.zeros(n.shape)) for n, x in given.items()}
    _extend(known, outputs)
    return [known[node] for node in outputs]


def _extend(known, outputs):
    """A whole operation has the bounds of its decomposition."""
    for node in toposort(outputs, lambda node: () if node in known else node.inputs):
        if node in known:
            continue
        if isinstance(node.op, ops.Output):
            known[node] = known[node.inputs[0]][node.op.index]
        elif not isinstance(node.op, ops.Composite):
            with np.errstate(all="ignore"):
                known[node] = _step(node, [known[each] for each in node.inputs])
        elif isinstance(parts := node.op.decompose(node), Node):
            _extend(known, [parts])
            known[node] = known[parts]
        else:
            _extend(known, parts)
            known[node] = [known[each] for each in parts]


def _step(node, inputs):
    values, errors = [value for value, _ in inputs], [error for _, error in inputs]
    value = _unrounded(node, values)
    error = np.broadcast_to(_error(node, value, values, errors), node.shape)
    if node.dtype.is_floating_point:
        value = np.where(abs(value) > LARGEST, value * np.inf, value)
        inexact = any(np.isinf(each).any() for each in errors)
        error = np.where(np.isfinite(value), error, np.inf if inexact else 0)
    error = np.where(np.isnan(error), np.inf, error)
    return (value, error) if isinstance(node.op, ops.Constant) else _held(value, error, node.dtype)


def _unrounded(node, inputs, op=None):
    dtype = DType.float32 if node.dtype.is_floating_point or op else node.dtype
    return reference.compute(Node(op or node.op, (), node.shape, dtype), inputs)


def _held(value, error, dtype):
    """Rounding to 16 bits removes a small error, unless that could tip it to a neighbour."""
    if not dtype.is_floating_point or dtype.itemsize > 2:
        return value, error
    low, value, high = (reference.held_as(value + side * error, dtype) for side in (-1, 0, 1))
    return value, np.where(error > 0, np.maximum(high - value, value - low), 0)


def _summing(count, magnitude, *operands):
    """Roundings add up like a random walk (Higham and Mary, 2019). Small integers have none."""
    whole = all(np.array_equal(each, np.round(each)) for each in operands)
    if whole and magnitude.max(initial=0) <= 2**24:
        return 0
    return (2 + math.sqrt(count)) * ROUNDING * magnitude


def _error(node, value, values, errors):
    match node.op:
        case ops.Constant():
            return abs(value - value.astype(np.float32)) * node.dtype.is_floating_point
        case ops.Iota():
            return 0
        case ops.Random(_, kind):  # A radius below 6 times an angle below 2 pi.
            return 6 * (4 * math.pi + 12) * ROUNDING * (kind == "normal")
        case ops.Elementwise(name):
            return _elementwise(node, name, value, values, errors)
        case ops.Pad(starts, steps):
            return _unrounded(node, errors, ops.Pad(starts, steps, ops.Constant("0")))
        case ops.Patches(window):
            return _unrounded(node, errors, ops.Patches(window, ops.Constant("0")))
        case ops.Take():
            return _unrounded(node, [errors[0], values[1]], node.op)
        case ops.Reduce(axes, kind=kind):
            return _reduction(kind, axes, value, values[0], errors[0])
        case ops.Fold() | ops.ScatterAdd():
            x, *indices = values
            count = x.shape[-1] if isinstance(node.op, ops.Fold) else len(x)
            own = _summing(count, _unrounded(node, [abs(x), *indices], node.op), x)
            return own + _unrounded(node, [errors[0], *indices], node.op)
        case ops.SegmentReduce() | ops.Scan():
            is_exact = all(np.array_equal(x, x.round()) for x in (value, *values))
            assert is_exact and not any(map(np.any, errors)), "only small integers are bounded"
            return 0
        case ops.Contraction():
            return _contraction(node, values, errors)
    return _unrounded(node, errors, node.op)


def _elementwise(node, name, value, values, errors):
    if name == "where":
        (condition, a, b), (doubt, of_a, of_b) = values, errors
        gap = abs(a.astype(float) - b) + np.maximum(of_a, of_b)
        return np.where(doubt > 0, gap, np.where(condition, of_a, of_b))
    if name in ("lt", "le", "eq", "ne"):
        reach = errors[0] + errors[1]
        return np.where((reach > 0) & ~(abs(values[0] * 1.0 - values[1]) > reach), np.inf, 0)
    if not node.dtype.is_floating_point:
        return np.where(sum(errors) > 0, np.inf, 0)
    spread = np.zeros(node.shape)
    sides = [(-1, 1) if each.any() else (0,) for each in errors]
    for corner in itertools.product(*sides):
        moved = [x + side * e for x, side, e in zip(values, corner, errors, strict=True)]
        spread = np.maximum(spread, abs(_unrounded(node, moved) - value))
    if name == "div":  # The corners miss a pole between them.
        spread = np.where(errors[1] > abs(values[1]), np.inf, spread)
    roundings = _ROUNDINGS.get(name, 0)
    if name == "pow":  # The exponential magnifies the logarithm's error.
        roundings *= 1 + np.nan_to_num(abs(np.log(abs(value))), posinf=0)
    if name.startswith("rough_"):  # The exponent is a rounded product.
        roundings = 12 + 3 * np.minimum(abs(values[0]), 200)
    own = roundings * (ROUNDING * (abs(value) + spread) + SMALLEST)
    if name in ("sin", "cos"):  # Up to 2^22, the argument is reduced with 46 bits of pi.
        own = own + abs(values[0]) * 2.0**-46 * (abs(values[0]) <= 2**22)
    exact = (spread == 0) & (value == value.astype(np.float32)) & (np.max(roundings) == 1)
    return spread + np.where(exact, 0, own)


def _reduction(kind, axes, value, x, error):
    count = x.size // value.size
    if kind == "max":
        return error.max(axes, keepdims=True)
    if kind == "argmax":
        won = np.indices(x.shape)[axes[0]] == value
        rival = np.where(won, x - error, x + error).argmax(*axes, keepdims=True)
        return np.where((rival != value) & error.any(axes, keepdims=True), np.inf, 0)
    if kind == "sum":
        own = _summing(count, abs(x).sum(axes, keepdims=True), x) if x.dtype == float else 0
        return own + error.sum(axes, keepdims=True)
    # Moments are summed about one of their terms, which may be the farthest from the mean. So a
    # variance loses digits in proportion to the mean, and not to its square.
    growth, mean = (4 + math.sqrt(count)) * ROUNDING, x.mean(axes, keepdims=True)
    farthest = abs(x - mean).max(axes, keepdims=True)
    if kind == "mean":
        return (error + growth * (abs(x) + farthest)).mean(axes, keepdims=True)
    error = error + 2 * ROUNDING * abs(mean)
    passed_on = (error * (2 * abs(x - mean) + error)).mean(axes, keepdims=True)
    return passed_on + 2 * growth * (value + farthest**2)


def _contraction(node, values, errors):
    op = node.op
    (a, of_a), (b, of_b) = (
        _held(x, e, op.precision.operands) for x, e in zip(values, errors, strict=True)
    )
    fields = {**vars(op), "precision": FLOAT32}

    def product(left, right):
        return _unrounded(node, [left, right], type(op)(**fields))

    if isinstance(op, ops.MatMul):
        count = a.shape[-1]
    elif isinstance(op, ops.ConvWeightGrad):
        count = b.size // max(b.shape[1], 1)
    else:
        count = b.size // max(node.shape[1], 1)
    # Tensor cores truncate their sums, so their errors do not cancel.
    count = count + (count / 8) ** 2 if op.precision.is_mixed else count
    error = _summing(count, product(abs(a), abs(b)), a, b)
    if of_a.any() or of_b.any():
        error = error + product(abs(a) + of_a, of_b) + product(of_a, abs(b))
    return error
