"""Reading and writing state, checking and drawing: run at once, or noted in the active trace."""

from collections.abc import Mapping, Sequence

from tilegrad._backends.interface import Device
from tilegrad._compiler.frozen import Write, freeze
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, constant, detach, expand, where
from tilegrad._graph.ops import apply
from tilegrad._graph.precision import FLOAT32, Precision
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.context import Context
from tilegrad._runtime.executable import shared_executable
from tilegrad._runtime.storage import Storage, leaf
from tilegrad._runtime.trace import active_trace


def precision() -> Precision:
    """What the operands of matrix products and convolutions are rounded to."""
    trace = active_trace.get()
    return trace.precision if trace else FLOAT32


def read(cell: Cell) -> Node:
    trace = active_trace.get()
    return trace.read(cell) if trace else cell.snapshot()


def is_present(cell: Cell) -> bool:
    trace = active_trace.get()
    return trace.is_present(cell) if trace else cell.present


def clear(cell: Cell) -> None:
    """Make a gradient's cell hold nothing."""
    if trace := active_trace.get():
        trace.presence[cell] = False
        trace.cleared.add(cell)
        trace.values.pop(cell, None)
    else:
        cell.clear()
        cell.set_present(False)


def write(values: Mapping[Cell, Node]) -> None:
    """Give cells new values, all at once. Nothing is written after a check has failed."""
    values = {c: expand(cast(detach(x), c.dtype), c.shape) for c, x in values.items()}
    if trace := active_trace.get():
        for cell in values:
            trace.leaf(cell)
            trace.presence[cell] = True
        trace.values.update(values)
        return
    for device in dict.fromkeys(cell.device for cell in values):
        own = {cell: x for cell, x in values.items() if cell.device is device}
        Context.of(device).updates += 1
        flag = leaf(Context.of(device).flag.storage)
        _run(device, [], [Write(leaf(cell.writable()), x, flag) for cell, x in own.items()])
    for cell in values:
        cell.set_present(True)


def compute(nodes: Sequence[Node], device: Device) -> None:
    """Outside a trace, give each node its data now."""
    waiting = []
    for node in nodes:
        source = node
        while source.data is None and isinstance(source.op, ops.Detach | ops.RequiresGrad):
            (source,) = source.inputs
        node.data = source.data
        if node.data is None:
            waiting.append(node)
    if waiting:
        for node, storage in zip(waiting, _run(device, waiting, []), strict=True):
            node.data = storage


def check(failed: Node, message: str, device: Device) -> None:
    """If any of `failed` is true, stop all updates, and raise `message` at the next read."""
    code = cast(where(ops.any_of(failed), Context.code_for(message), 0), DType.int32)
    if trace := active_trace.get():
        trace.checks.append(code)
        return
    context = Context.of(device)
    flag = leaf(context.flag.writable())
    _run(device, [], [Write(flag, apply("maximum", flag, code), None)])
    context.unchecked = True


def draw(shape: Sequence[int], device: Device, *, normal: bool = False) -> Node:
    """Fresh float32 random numbers: uniform in [0, 1), or standard normal."""
    if trace := active_trace.get():
        trace.draws += 1
        return Node(ops.Random(trace.draws - 1, normal), (trace.random,), shape, DType.float32)
    cell = Context.of(device).random
    state = cell.snapshot()
    _run(device, [], [Write(leaf(cell.writable()), advanced(state, 1), None)])
    return Node(ops.Random(0, normal), (state,), shape, DType.float32)


def advanced(random_state: Node, draws: int) -> Node:
    return random_state + ops.iota((2,), 0) * constant(draws, (), DType.int32)


def _run(device: Device, outputs: Sequence[Node], writes: Sequence[Write]) -> list[Storage]:
    request, inputs = freeze(outputs, writes, lambda storage: storage.order)
    return shared_executable(request, device).run_once([_on(device, each) for each in inputs])


def _on(device: Device, storage: Storage) -> Storage:
    if storage.device is device:
        return storage
    if storage.shape or storage.device.name != "cpu":
        raise RuntimeError(
            f"one operation uses tensors on {device.name} and on {storage.device.name}; "
            "move them to one device with .to()"
        )
    return Storage.of(storage.download(), device)
