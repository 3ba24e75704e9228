"""ONNX's operators, as functions of graph nodes.

A function's signature is the operator's: a `scope` if it needs one, then the inputs in order, then
the attributes by name. An input that is not a Node arrives as Python numbers, and a Tensor as the
state itself. Where a later opset turned an attribute into an input, one parameter takes either.
An attribute that is a choice among words lists them as a Literal; any other is refused on loading.
"""

from collections.abc import Callable
from typing import Any

from tilegrad.onnx._operators import elementwise, layers, reductions, resizing, shaping, windows

OPERATORS: dict[str, Callable[..., Any]] = {
    name: function
    for family in (elementwise, layers, reductions, resizing, shaping, windows)
    for name, function in family.OPERATORS.items()
}
