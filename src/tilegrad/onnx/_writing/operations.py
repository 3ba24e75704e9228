"""Each of our operations, spelled with ONNX's operators."""

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, broadcast_shapes
from tilegrad.onnx._types import code_of
from tilegrad.onnx._writing import windows
from tilegrad.onnx._writing.graph import Call, Form, call, scalar

_SAME = "abs neg floor exp log sqrt tanh sigmoid erf sin cos relu add sub mul div pow where"
_FUNCTIONS = {name: name.title() for name in _SAME.split()}
_FUNCTIONS |= {"maximum": "Max", "minimum": "Min", "lt": "Less", "le": "LessOrEqual", "eq": "Equal"}
_LOGICAL = {"and": "And", "or": "Or", "xor": "Xor", "mul": "And", "add": "Or"}
_LOGICAL |= {"minimum": "And", "maximum": "Or"}


def _converted(form: Form, dtype: DType) -> Call:
    return call("Cast", form, to=code_of(dtype))


def unexpanded(x: Node) -> Node:
    """The smallest tensor that broadcasts to `x`."""
    if isinstance(x.op, ops.Constant):
        return Node(x.op, (), (), x.dtype)
    if isinstance(x.op, ops.Expand):
        (x,) = x.inputs
        inner = x.inputs[0] if isinstance(x.op, ops.Reshape) and x.data is None else x
        return inner if (1,) * (x.rank - inner.rank) + inner.shape == x.shape else x
    return x


def _log1p(x: Node) -> Call:
    """Near zero, what rounding takes from 1 + x is added back."""
    total = call("Add", x, scalar(1))
    lost = call("Sub", x, call("Sub", total, scalar(1)))
    is_small = call("Less", call("Abs", x), scalar(0.1))
    return call("Add", call("Log", total), call("Where", is_small, lost, scalar(0)))


def _function(name: str, operands: list[Node], dtype: DType) -> Form:
    a, b, c, *_ = operands * 3
    if dtype is DType.bool and name in _LOGICAL:
        return call(_LOGICAL[name], a, b)
    match name:
        case "cast":
            return _converted(a, dtype)
        case "and" | "or" | "xor":
            return call(f"Bitwise{name.title()}", a, b)
        case "ne":
            return call("Not", call("Equal", a, b))
        case "lt" | "le" if a.dtype is DType.bool:
            return call(_FUNCTIONS[name], _converted(a, DType.int32), _converted(b, DType.int32))
        case "neg" if dtype is DType.uint8:
            return call("Sub", scalar(0, dtype), a)
        case "expm1":  # Unlike exp(a) - 1, this keeps its digits near zero.
            half = call("Tanh", call("Mul", a, scalar(0.5)))
            return call("Mul", half, call("Add", call("Exp", a), scalar(1)))
        case "log1p":
            return _log1p(a)
        case "fma":
            return call("Add", call("Mul", a, b), c)
        case "floordiv" if dtype.is_floating_point:
            return call("Floor", call("Div", a, b))
        case "floordiv":
            return call("Div", call("Sub", a, call("Mod", a, b)), b)
        case "where" if dtype is DType.bool:
            return call("Or", call("And", a, b), call("And", call("Not", a), c))
        case "relu" if not dtype.is_floating_point:
            return call("Max", a, scalar(0, dtype))
    return call(_FUNCTIONS[name], *operands)


def _elementwise(node: Node, name: str) -> Form:
    operands = [unexpanded(each) for each in node.inputs]
    form = _function(name, operands, node.dtype)
    grown = broadcast_shapes(*(each.shape for each in operands)) == node.shape
    return form if grown else call("Expand", form, node.shape)


def _slice(x: Form, starts: ops.Shape, steps: ops.Shape, shape: ops.Shape) -> Call:
    ends = [start + step * size for start, step, size in zip(starts, steps, shape, strict=True)]
    ends = [end if end >= 0 else -(2**62) for end in ends]  # -1 would count from the other end.
    return call("Slice", x, starts, ends, range(len(shape)), steps)


def _pad(node: Node, op: ops.Pad) -> Form:
    """To make steps, every element first gets an axis of its own to be padded along."""
    (x,) = node.inputs
    form: Form = x
    fill, shape = scalar(op.fill.value, node.dtype), list(x.shape)
    for axis, step in enumerate(op.steps):
        if step != 1:
            gaps = [0] * (x.rank + 2 + axis) + [step - 1] + [0] * (x.rank - 1 - axis)
            form = call("Pad", call("Unsqueeze", form, [axis + 1]), gaps, fill)
            shape[axis] *= step
            form = call("Reshape", form, tuple(shape))
    after = [
        size - start - own for size, start, own in zip(node.shape, op.starts, shape, strict=True)
    ]
    return call("Pad", form, [*op.starts, *after], fill)


def _reduce(x: Node, op: ops.Reduce) -> Form:
    if op.kind == "variance":
        centred = call("Sub", x, call("ReduceMean", x, op.axes))
        return call("ReduceMean", call("Pow", centred, scalar(2)), op.axes)
    small = x.dtype.itemsize == 1  # Runtimes reduce neither truth values nor bytes.
    source = _converted(x, DType.int32) if small else x
    if op.kind == "argmax":
        return _converted(call("ArgMax", source, axis=op.axes[0]), DType.int32)
    form = call(f"Reduce{op.kind.title()}", source, op.axes)
    return _converted(form, x.dtype) if small else form


def _iota(node: Node, axis: int) -> Form:
    places = call("Range", *(scalar(each, DType.int64) for each in (0, node.shape[axis], 1)))
    lined = call("Reshape", _converted(places, node.dtype), [-1] + [1] * (node.rank - 1 - axis))
    return call("Expand", lined, node.shape)


def spelled(node: Node) -> Form:
    x = node.inputs[0] if node.inputs else node
    match node.op:
        case ops.Constant(value=value):
            number = scalar(value, node.dtype)
            return call("Expand", number, node.shape) if node.shape else number
        case ops.Iota(axis):
            return _iota(node, axis)
        case ops.Elementwise(name):
            return _elementwise(node, name)
        case ops.Alias():
            return x
        case ops.Reshape():
            return call("Reshape", x, node.shape, **({} if node.size else {"allowzero": 1}))
        case ops.Permute(axes):
            return call("Transpose", x, perm=axes)
        case ops.Expand():
            return call("Expand", x, node.shape)
        case ops.Slice(starts, steps):
            return _slice(x, starts, steps, node.shape)
        case ops.Pad():
            return _pad(node, node.op)
        case ops.Concat(axis):
            return call("Concat", *node.inputs, axis=axis)
        case ops.Patches():
            return windows.patches(node, node.op)
        case ops.Fold(window):
            return windows.fold(node, window)
        case ops.Take():
            return call("Gather", x, _converted(node.inputs[1], DType.int64))
        case ops.Reduce():
            return _reduce(x, node.op)
        case ops.MatMul():
            return call("MatMul", *node.inputs)
        case ops.Conv() | ops.ConvInputGrad():
            return windows.convolution(node)
    uses = {ops.Random: "random numbers", ops.ScatterAdd: "an assignment through indices"}
    what = uses.get(type(node.op), "a recurrent layer or a ragged batch")
    raise ValueError(f"the model uses {what} in eval mode, which cannot be exported")
