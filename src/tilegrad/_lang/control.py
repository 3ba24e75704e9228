"""Kernels, loops and branches, as `with` blocks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from tilegrad._lang import ir
from tilegrad._lang.index import Index, Integer, as_index, symbol, unravel
from tilegrad._lang.ir import Type
from tilegrad._lang.reuse import body_of
from tilegrad._lang.values import (
    Builder,
    Condition,
    Value,
    Variable,
    all_of,
    building,
    emit,
    literal,
    where,
)


@contextmanager
def kernel(name: str, groups: int, threads: int = 1, *, residents: int = 0) -> Iterator[ir.Kernel]:
    """Build a kernel from the statements of the block."""
    group, thread = Value(Type.INDEX, name="group"), Value(Type.INDEX, name="thread")
    result = ir.Kernel(name, groups, threads, group, thread, residents)
    token = building.set(Builder(result))
    try:
        yield result
    finally:
        building.reset(token)


def group_index() -> Index:
    current = building.get().kernel
    assert isinstance(current.group, Value)
    return symbol(current.group, current.groups)


def thread_index() -> Index:
    current = building.get().kernel
    assert isinstance(current.thread, Value)
    return symbol(current.thread, current.threads)


@contextmanager
def loop(
    name: str, stop: Integer, *, start: Integer = 0, step: int = 1, unroll: int = 1
) -> Iterator[Index]:
    """Run the block for start, start + step, ... below `stop`. `start` is never negative."""
    start, stop = as_index(start), as_index(stop)
    if start.high < stop.low and start.low + step >= stop.high:
        yield start
        return
    statement = ir.Loop(Value(Type.INDEX, name=name), start.value(), stop.value(), step, unroll, [])
    assert isinstance(statement.counter, Value)
    with building.get().inside(statement.body):
        yield symbol(statement.counter, max(stop.high, 1))
    if start.low < stop.high:
        emit(statement)


@contextmanager
def when(condition: Condition) -> Iterator[None]:
    """Run the block if a scalar condition holds."""
    condition = literal(condition, Type.BOOL)
    assert condition.lanes == 1
    if condition.constant:
        yield
        return
    statement = ir.Branch(condition, [])
    with building.get().inside(statement.body):
        yield
    if condition.constant is None:
        emit(statement)


@contextmanager
def otherwise() -> Iterator[None]:
    """The other arm of the `when` just before, whose condition is not a constant."""
    branch = building.get().block[-1]
    assert isinstance(branch, ir.Branch)
    with building.get().inside(branch.otherwise):
        yield


def barrier() -> None:
    """Wait for the whole group, and see what it wrote."""
    if building.get().kernel.threads > 1:
        building.get().kernel.has_barriers = True
        emit(ir.Barrier())


def from_lane(value: Value, thread: Index) -> Value:
    """`value` as another thread of the warp has it. All the warp's threads must ask together."""
    result = Value(value.type)
    emit(ir.Compute(result, "from_lane", (value, thread.value())))
    return result


def comment(text: str) -> None:
    emit(ir.Comment(text))


def minimum(index: Index, bound: int) -> Index:
    """min(index, bound), for an index that is not negative."""
    if index.high <= bound:
        return index
    return symbol(where(index < bound, index.value(), bound), bound + 1)


def fold(
    count: int,
    first: Callable[[], Sequence[Value]],
    advance: Callable[[Sequence[Value], Index], Sequence[Value]],
    *,
    lanes: int,
    unrolled: int = 32,
) -> Sequence[Value]:
    """`first()`, advanced through 1, 2, ... count - 1: as straight code if short, else a loop."""
    state = first()
    if count <= unrolled:
        for step in range(1, count):
            state = advance(state, Index(step))
        return state
    variables = [Variable(each.spread(max(lanes, each.lanes)), "state") for each in state]
    with loop("step", count, start=1, unroll=4) as turn:
        state = advance([each.get() for each in variables], turn)
        for variable, value in zip(variables, state, strict=True):
            variable.set(value)
    return [each.get() for each in variables]


class Counter:
    """A number that goes round through `shape`. Its digits are kept apart, and need no division."""

    def __init__(self, shape: Sequence[int], start: Integer = 0) -> None:
        self.shape = shape
        self.digits = [Variable(each.value(), "digit") for each in unravel(start, shape)]

    def get(self) -> Index:
        number = as_index(0)
        for digit, size in zip(self.digits, self.shape, strict=True):
            number = number * size + symbol(digit.get(), size)
        return number

    def advance(self) -> None:
        carries: Condition = True
        for digit, size in reversed(list(zip(self.digits, self.shape, strict=True))):
            old = symbol(digit.get(), size)
            is_last = old.equals(size - 1)
            digit.set(where(carries, where(is_last, 0, (old + 1).value()), old.value()))
            carries = all_of(carries, is_last)

    def take(self) -> Index:
        """The present number. The counter moves on."""
        number = self.get()
        self.advance()
        return number


def bundle(kernels: Sequence[ir.Kernel]) -> ir.Kernel:
    """One launch for independent kernels with equal thread counts: each gets a range of groups."""
    if len(kernels) == 1:
        return kernels[0]
    names = list(dict.fromkeys(each.name for each in kernels))
    name = f"{len(kernels)}_of_" + "_and_".join(names[:2]) + "_and_more" * (len(names) > 2)
    *starts, groups = accumulate((each.groups for each in kernels), initial=0)
    with kernel(f"bundle_{name}", groups, kernels[0].threads) as whole:
        for start, part in _dispatch(group_index(), starts, kernels):
            _inline(part, group_index() - start)
    return _made_of(kernels, whole)


def interleave(kernels: Sequence[ir.Kernel]) -> ir.Kernel:
    """Like `bundle`, but the kernels' groups take turns, and so share what is in the caches."""
    first, groups = kernels[0], max(each.groups for each in kernels) * len(kernels)
    with kernel(first.name, groups, first.threads) as whole:
        group, turn = divmod(group_index(), len(kernels))
        for _, part in _dispatch(turn, range(len(kernels)), kernels):
            with when(group < part.groups):
                _inline(part, group)
    return _made_of(kernels, whole)


def _made_of(kernels: Sequence[ir.Kernel], whole: ir.Kernel) -> ir.Kernel:
    whole.residents = min(each.residents for each in kernels)
    for each in kernels:
        whole.has_barriers |= each.has_barriers
        whole.arguments.update(each.arguments)
        whole.written |= each.written
        whole.operations += each.operations
    whole.locals = list(dict.fromkeys(buffer for each in kernels for buffer in each.locals))
    return whole


def _inline(part: ir.Kernel, group: Index) -> None:
    comment(part.name)
    emit(ir.Compute(part.group, "add", (group.value(), literal(0, Type.INDEX))))
    emit(ir.Compute(part.thread, "add", (thread_index().value(), literal(0, Type.INDEX))))
    building.get().block.extend(body_of(part))


def _dispatch(
    selector: Index, starts: Sequence[int], kernels: Sequence[ir.Kernel]
) -> Iterator[tuple[int, ir.Kernel]]:
    """Yields each start and its kernel, inside the branch where `selector` is in its range.

    It goes by halves, since Oclgrind misreads the switch that a chain of equalities becomes.
    """
    if len(kernels) == 1:
        yield starts[0], kernels[0]
        return
    half = len(kernels) // 2
    with when(selector < starts[half]):
        yield from _dispatch(selector, starts[:half], kernels[:half])
    with otherwise():
        yield from _dispatch(selector, starts[half:], kernels[half:])
