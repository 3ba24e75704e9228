"""Keeps bfloat16 copies of weights from step to step, written by the kernel that updates them.

Without this, each step would begin by reading all the float32 weights just to round them.
"""

from tilegrad._compiler.request import Entry, Request
from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType


def with_shadows(request: Request) -> tuple[Request, list[int]]:
    """The request with one more input for each shadow, and the slots that those are copies of."""
    updates = {target: (value, veto) for target, value, veto in request.writes}
    slots = sum(isinstance(entry.op, ops.Input) for entry in request.entries)
    entries: list[Entry] = []
    moved: list[int] = []
    shadows: dict[int, int] = {}

    def add(entry: Entry) -> int:
        entries.append(entry)
        return len(entries) - 1

    def shadow_of(number: int) -> int | None:
        """The same views of the shadow, if entry `number` is a view of a weight that is updated."""
        op, inputs, shape, dtype = request.entries[number]
        if isinstance(op, ops.View):
            source = shadow_of(inputs[0])
            return None if source is None else add(Entry(op, (source,), shape, DType.bfloat16))
        if not isinstance(op, ops.Input) or number not in updates or dtype is not DType.float32:
            return None
        if number not in shadows:
            own = ops.Input(slots + len(shadows), op.order)
            shadows[number] = add(Entry(own, (), shape, DType.bfloat16))
        return shadows[number]

    for entry in request.entries:
        rounds = isinstance(entry.op, ops.Contraction) and entry.op.precision is DType.bfloat16
        found = [shadow_of(each) if rounds else None for each in entry.inputs]
        inputs = (moved[x] if s is None else s for x, s in zip(entry.inputs, found, strict=True))
        moved.append(add(entry._replace(inputs=tuple(inputs))))

    def follow(number: int | None) -> int | None:
        return None if number is None else moved[number]

    writes = [(moved[target], moved[value], follow(veto)) for target, value, veto in request.writes]
    originals = []
    for number, shadow in shadows.items():
        (value, veto), (op, _, shape, _) = updates[number], request.entries[number]
        rounded = add(Entry(ops.Elementwise("cast"), (moved[value],), shape, DType.bfloat16))
        writes.append((shadow, rounded, follow(veto)))
        assert isinstance(op, ops.Input)
        originals.append(op.slot)
    outputs = tuple(moved[each] for each in request.outputs)
    return request._replace(
        entries=tuple(entries), outputs=outputs, writes=tuple(writes)
    ), originals
