"""Our sliding windows, spelled with ONNX's operators and their padding on both sides."""

from typing import Any

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad.onnx._writing.graph import Call, Form, call, scalar


def _overhang(window: ops.Window, image: ops.Shape) -> list[int]:
    """How far the last window reaches past the image. Below zero, pixels are left over."""
    spans = zip(window.positions, window.stride, window.size, window.dilation, strict=True)
    ends = [
        (count - 1) * stride + dilation * (size - 1) + 1 for count, stride, size, dilation in spans
    ]
    return [
        end - before - size for end, before, size in zip(ends, window.padding, image, strict=True)
    ]


def sliding(window: ops.Window, image: ops.Shape) -> dict[str, Any]:
    """The attributes of a window. Its padding is even wherever that gives the same positions."""
    axes = zip(window.padding, _overhang(window, image), window.stride, strict=True)
    after = [before if 0 <= before - over < step else max(over, 0) for before, over, step in axes]
    dilations = {} if window.dilation == (1, 1) else {"dilations": window.dilation}
    return {"pads": [*window.padding, *after], "strides": window.stride, **dilations}


def patches(node: Node, op: ops.Patches) -> Form:
    (x,), window = node.inputs, op.window
    top, left, bottom, right = sliding(window, x.shape[2:])["pads"]
    form: Form = call(
        "Pad", x, [0, 0, top, left, 0, 0, bottom, right], scalar(op.fill.value, x.dtype)
    )
    for axis in 1, 0:
        starts = np.arange(window.positions[axis])[:, None] * window.stride[axis]
        pixels = starts + np.arange(window.size[axis]) * window.dilation[axis]
        form = call("Gather", form, pixels, axis=2 + axis)
    return call("Reshape", call("Transpose", form, perm=[0, 1, 2, 4, 3, 5]), node.shape)


def fold(node: Node, window: ops.Window) -> Form:
    (x,), image = node.inputs, node.shape[2:]
    n, c, p, q, taps = x.shape
    columns = call("Reshape", call("Transpose", x, perm=[0, 1, 4, 2, 3]), (n, c * taps, p * q))
    return call("Col2Im", columns, image, window.size, **sliding(window, image))


def convolution(node: Node, *bias: Node) -> Call:
    op, (x, weight) = node.op, node.inputs
    assert isinstance(op, ops.ConvPass)
    shared = {"group": op.groups, "kernel_shape": op.window.size}
    if isinstance(op, ops.Conv):
        return call("Conv", x, weight, *bias, **shared, **sliding(op.window, x.shape[2:]))
    attributes, over = sliding(op.window, node.shape[2:]), _overhang(op.window, node.shape[2:])
    extra = [after - each for after, each in zip(attributes["pads"][2:], over, strict=True)]
    if any(each >= stride for each, stride in zip(extra, op.window.stride, strict=True)):
        raise ValueError("ONNX's runtimes need an output_padding below the stride; use less")
    return call("ConvTranspose", x, weight, *bias, **shared, **attributes, output_padding=extra)
