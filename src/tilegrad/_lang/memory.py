"""Loads and stores. An index with lanes gives a vector access, or a gather where it must."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilegrad._graph.dtypes import HALVES, DType
from tilegrad._lang import ir
from tilegrad._lang.control import when
from tilegrad._lang.index import Index, Integer, as_index
from tilegrad._lang.ir import REGISTER, Buffer
from tilegrad._lang.values import Condition, Value, building, emit, literal, pack, settled


def local(dtype: DType, size: int, name: str, *, align: int = 64) -> Buffer:
    """Memory that the group shares."""
    builder = building.get()
    start = -(-builder.local_end // align) * align
    buffer = Buffer(dtype, size, name, start)
    builder.local_end = start + buffer.nbytes
    builder.kernel.locals.append(buffer)
    return buffer


@contextmanager
def reusing_local_memory() -> Iterator[None]:
    """Lay the block's local buffers over the earlier ones, which the group has finished with."""
    builder = building.get()
    builder.local_end = 0
    yield
    builder.local_end = builder.kernel.local_bytes


def use(argument: Buffer | ir.Descriptor, *, written: bool = False) -> None:
    kernel = building.get().kernel
    if not isinstance(argument, Buffer) or argument.local_at is None:
        kernel.arguments[argument] = None
        if written:
            kernel.written.add(argument if isinstance(argument, Buffer) else argument.buffer)


def _lane_of(guard: Condition, number: int) -> Condition:
    return guard if isinstance(guard, bool) else guard[number]


def _run_start(offset: Index, guard: Condition) -> Index | None:
    return offset.run_start() if isinstance(guard, bool) or guard.lanes == 1 else None


def load(buffer: Buffer, offset: Integer, guard: Condition = True) -> Value:
    """The elements at `offset`. Where `guard` fails, zero, and the offset may be anything."""
    offset, guard, kind = as_index(offset), settled(guard), REGISTER[buffer.dtype]
    if guard is False:
        return literal(0, kind).spread(offset.lanes)
    start = _run_start(offset, guard)
    if start is None:
        lanes = max(offset.lanes, 1 if guard is True else guard.lanes)
        return pack([load(buffer, offset.at_lane(n), _lane_of(guard, n)) for n in range(lanes)])
    use(buffer)
    result = Value(kind, offset.lanes)
    if buffer.dtype in HALVES:
        building.get().unrounded[result, buffer.dtype] = result
    emit(ir.Load(result, buffer, start.value(), start.alignment, None if guard is True else guard))
    return result


def store(buffer: Buffer, offset: Integer, value: Value, guard: Condition = True) -> None:
    offset, guard = as_index(offset), settled(guard)
    if guard is False:
        return
    start = _run_start(offset, guard)
    if start is None:
        for n in range(max(offset.lanes, 1 if guard is True else guard.lanes)):
            store(buffer, offset.at_lane(n), value[n], _lane_of(guard, n))
        return
    assert value.type is REGISTER[buffer.dtype]
    use(buffer, written=True)
    value = building.get().unrounded.get((value, buffer.dtype), value)
    value, address = value.spread(offset.lanes), start.value()
    with when(guard):
        emit(ir.Store(value, buffer, address, start.alignment))


def prefetch(buffer: Buffer, offset: Index) -> None:
    """Hint that the line at `offset` is wanted soon. The offset may lie outside the buffer."""
    use(buffer)
    emit(ir.Prefetch(buffer, offset.value()))


def assembly(
    text: str,
    *inputs: Any,
    results: Sequence[Value] = (),
    updates: Sequence[Value] = (),
    writes: Buffer | None = None,
    orders_memory: bool = True,
) -> None:
    """A target instruction. An input is a value, an index, a descriptor or (buffer, offset)."""
    if writes:
        use(writes, written=True)
    operands: list[Any] = []
    for each in inputs:
        if isinstance(each, tuple):
            use(each[0])
            operands.append((each[0], as_index(each[1]).value()))
        elif isinstance(each, Index | int):
            operands.append(as_index(each).value())
        else:
            if not isinstance(each, Value):
                use(each)
            operands.append(each)
    emit(ir.Assembly(text, tuple(results), tuple(updates), tuple(operands), orders_memory))
