"""The elementwise functions that kernels compute directly, beyond those of Python's operators."""

import math
from typing import Any

import numpy as np

from tilegrad._graph import node as core
from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import Elementwise, Node, Operand, where

_SERIES = 16
"""The cost of a function that is summed from a series."""


def apply(name: str, *operands: Operand) -> Node:
    """The elementwise function `name`, with broadcasting and type promotion."""
    return FUNCTIONS[name](*operands)


def _extremum_gradient(g: Node, wins: Node, a: Node, b: Node) -> Node:
    """Equal operands of a maximum or minimum get half of the gradient each."""
    return where(apply("eq", a, b), g * 0.5, where(wins, g, 0))


def _power_base(g: Node, _: Node, base: Node, exponent: Node) -> Node:
    return where(apply("eq", exponent, 0), 0, g * exponent * apply("pow", base, exponent - 1))


def _power_exponent(g: Node, y: Node, base: Node, exponent: Node) -> Node:
    return where(apply("eq", base, 0) & (exponent >= 0), 0, g * y * apply("log", base))


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _erf_slope(g: Node, _: Node, x: Node) -> Node:
    return g * apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))


_ALL = (
    *(core.CAST, core.NEG, core.ADD, core.SUB, core.MUL, core.DIV),
    *(core.LT, core.LE, core.AND, core.OR, core.WHERE),
    Elementwise("eq", np.equal, comparison=True),
    Elementwise("ne", np.not_equal, comparison=True),
    Elementwise("xor", np.bitwise_xor, takes="integers"),
    Elementwise("abs", np.abs, (lambda g, y, x: where(x > 0, g, where(x < 0, -g, 0)),)),
    Elementwise("relu", lambda x: np.maximum(x, 0), (lambda g, y, x: where(y <= 0, 0, g),)),
    Elementwise("floor", np.floor, (lambda g, y, x: g * 0,)),
    Elementwise("floordiv", np.floor_divide, (lambda g, y, a, b: g * 0,) * 2),
    Elementwise(
        "maximum",
        np.maximum,
        (
            lambda g, y, a, b: _extremum_gradient(g, a > b, a, b),
            lambda g, y, a, b: _extremum_gradient(g, b > a, a, b),
        ),
    ),
    Elementwise(
        "minimum",
        np.minimum,
        (
            lambda g, y, a, b: _extremum_gradient(g, a < b, a, b),
            lambda g, y, a, b: _extremum_gradient(g, b < a, a, b),
        ),
    ),
    Elementwise(
        "fma",
        lambda a, b, c: a * b + c,
        (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, lambda g, y, a, b, c: g),
        "floats",
    ),
    Elementwise("sqrt", np.sqrt, (lambda g, y, x: g / (y * 2),), "floats"),
    Elementwise("exp", np.exp, (lambda g, y, x: g * y,), "floats", cost=_SERIES),
    Elementwise("expm1", np.expm1, (lambda g, y, x: g * (y + 1),), "floats", cost=_SERIES),
    Elementwise("log", np.log, (lambda g, y, x: g / x,), "floats", cost=_SERIES),
    Elementwise("log1p", np.log1p, (lambda g, y, x: g / (x + 1),), "floats", cost=_SERIES),
    Elementwise("tanh", np.tanh, (lambda g, y, x: g * (1 - y * y),), "floats", cost=_SERIES),
    Elementwise(
        "sigmoid",
        _sigmoid,
        (lambda g, y, x: g * y * (1 - y),),
        "floats",
        cost=_SERIES,
    ),
    Elementwise(
        "erf", np.vectorize(math.erf, otypes=[float]), (_erf_slope,), "floats", cost=_SERIES
    ),
    Elementwise("sin", np.sin, (lambda g, y, x: g * apply("cos", x),), "floats", cost=_SERIES),
    Elementwise("cos", np.cos, (lambda g, y, x: -g * apply("sin", x),), "floats", cost=_SERIES),
    # Far cheaper forms, for results that are rounded to 16 bits, or whose tails matter little.
    Elementwise("rough_exp", np.exp, (lambda g, y, x: g * y,), "floats", cost=4),
    Elementwise("rough_reciprocal", np.reciprocal, (lambda g, y, x: -g * y * y,), "floats", cost=2),
    Elementwise("rough_sigmoid", _sigmoid, (lambda g, y, x: g * y * (1 - y),), "floats", cost=6),
    Elementwise("pow", np.power, (_power_base, _power_exponent), "floats", cost=_SERIES),
)
FUNCTIONS = {each.name: each for each in _ALL}
RELU = FUNCTIONS["relu"]
