"""The function that tg.compile returns: it keeps a bounded cache of traces, and picks one."""

import functools
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any, overload

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node
from tilegrad._graph.precision import BFLOAT16, FLOAT32, PRECISIONS, Precision
from tilegrad._runtime.storage import Storage, leaf
from tilegrad._runtime.trace import Argument, Trace, active_trace
from tilegrad._tensor.base import grad_enabled
from tilegrad._tensor.ragged import Ragged
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.specialised import Specialised
from tilegrad._trace.surroundings import Identity, Opaque, Surroundings, fingerprint

MOST_SIGNATURES, MOST_VARIANTS, RETRACES_BEFORE_WARNING = 32, 8, 12


@dataclass(frozen=True)
class Launch:
    """`operations` counts a matrix product's arithmetic, and `bytes` the buffers it touches."""

    name: str
    source: str
    operations: int
    bytes: int
    seconds: float | None = None

    def __repr__(self) -> str:
        time = "" if self.seconds is None else f", {self.seconds * 1e6:.1f} us"
        return f"Launch({self.name}{time})"


@dataclass(frozen=True)
class Plan:
    """`peak_bytes` is all the device memory of a step: state, arguments, results and scratch."""

    peak_bytes: int
    launches: tuple[Launch, ...]


def _passed_by_value(thing: object) -> bool:
    """Arrays and plain tensors differ from call to call. State is part of the program."""
    if isinstance(thing, Tensor):
        return isinstance(thing._value, Node) and not (thing._is_variable or thing._value.tracked)
    return isinstance(thing, np.ndarray)


def signature_of(thing: Any, values: list[Storage | Array]) -> Hashable:
    """What a trace depends on in an argument. Its tensors' data is appended to `values`."""
    if _passed_by_value(thing):
        if isinstance(thing, np.ndarray):
            values.append(thing)
            return thing.shape, thing.dtype
        values.append(data := thing._value.data or thing._read().data)
        return data.shape, data.dtype, data.order, data.device
    if isinstance(thing, Ragged):
        parts = thing._values, thing._starts, thing._lengths
        return Ragged, thing._steps, signature_of(parts, values)
    if isinstance(thing, list | tuple):
        return type(thing), *[signature_of(each, values) for each in thing]
    if isinstance(thing, dict):
        return dict, *[(name, signature_of(each, values)) for name, each in thing.items()]
    signature: Hashable = fingerprint(thing)
    return signature


def _mapped(thing: Any, change: Callable[[Any], Any]) -> Any:
    """Nested lists, tuples, dicts and ragged batches, with `change` applied to all they hold."""
    if isinstance(thing, Ragged):
        return thing._mapped(change)
    if isinstance(thing, list | tuple):
        items = [_mapped(each, change) for each in thing]
        return getattr(type(thing), "_make", type(thing))(items)
    if isinstance(thing, dict):
        return {name: _mapped(each, change) for name, each in thing.items()}
    return change(thing)


class Compiled(Opaque):
    def __init__(
        self,
        function: Callable[..., Any],
        precision: Precision | None,
        winograd: bool,
        limit: int | None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._precision, self._winograd = function, precision, winograd
        self._memory_limit = limit
        self._traces: OrderedDict[Hashable, list[Specialised]] = OrderedDict()
        self._count = 0

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Bound(self, instance)

    def __getattr__(self, name: str) -> Any:
        """A compiled module still has its methods."""
        return getattr(self.__dict__.get("_function"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if trace := active_trace.get():
            trace.limit_memory(self._memory_limit)
            outer, trace.precision = trace.precision, self._precision or trace.precision
            result = self._function(*args, **kwargs)
            trace.precision = outer
            return result
        values: list[Storage | Array] = []
        return self._specialised(args, kwargs, values).run(values)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The launches and memory of a call with these arguments. Nothing runs."""
        return _plan(self._specialised(args, kwargs, []), None)

    def profile(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan, with each launch's median time. No weight or other state changes."""
        values: list[Storage | Array] = []
        specialised = self._specialised(args, kwargs, values)
        return _plan(specialised, specialised.profile(values, repeats=5))

    def _specialised(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], values: list[Storage | Array]
    ) -> Specialised:
        key = (
            signature_of(args, values),
            (kwargs and signature_of(kwargs, values)) or (),
            grad_enabled.get(),
        )
        variants = self._traces.get(key)
        if variants:
            self._traces.move_to_end(key)
            for variant in variants:
                if variant.is_current():
                    return variant
        if variants or not any(isinstance(x, Ragged) for x in (*args, *kwargs.values())):
            self._count_trace()  # A ragged batch's sizes are few, and are meant to vary.
        variant = self._trace(args, kwargs)
        self._traces[key] = [variant, *(variants or ())][:MOST_VARIANTS]
        if len(self._traces) > MOST_SIGNATURES:
            self._traces.popitem(last=False)
        return variant

    def _count_trace(self) -> None:
        self._count += 1
        if self._count == RETRACES_BEFORE_WARNING:
            warnings.warn(
                f"{getattr(self, '__name__', 'a function')} has been compiled {self._count} times: "
                "shapes, or Python numbers that it uses, keep changing. "
                "Pass such numbers as tensors",
                stacklevel=4,
            )

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Specialised:
        trace = Trace(self._precision or FLOAT32, winograd=self._winograd)
        trace.limit_memory(self._memory_limit)
        arguments: list[Argument] = []
        others: list[object] = [self._function]

        def stand_in(thing: Any) -> Any:
            if not _passed_by_value(thing):
                others.append(thing)
                return thing
            if isinstance(thing, np.ndarray):
                dtype, order = dtypes.from_numpy(thing.dtype), tuple(range(thing.ndim))
            else:
                dtype, order = thing.dtype, thing._value.data.order
                if thing._device.name != "cpu":
                    trace.pin(thing._device)
            arguments.append(Argument(tuple(thing.shape), dtype, order))
            return Tensor._holding(leaf(arguments[-1]), trace)

        outputs: list[Node] = []

        def collect(thing: Any) -> Any:
            if isinstance(thing, Tensor):
                outputs.append(thing._read())
                return _RESULT
            return thing

        args, kwargs = _mapped((args, kwargs), stand_in)
        token = active_trace.set(trace)
        try:
            template = _mapped(self._function(*args, **kwargs), collect)
        finally:
            active_trace.reset(token)
        target = trace.device.target
        helps = target.tensor_cores or target.machine.pair_speedup > 1
        if trace.precision is BFLOAT16 and not helps:
            warnings.warn(
                f"{trace.device.name} has no bfloat16 matrix instructions that tilegrad uses: the "
                "results are those of mixed precision, but float32 will be as fast or faster",
                stacklevel=4,
            )
        surroundings = Surroundings([*others, *trace.watched.values()])
        return Specialised(
            trace, arguments, outputs, surroundings, functools.partial(_fill, template)
        )


_RESULT = Identity(None)


def _fill(template: Any, outputs: list[Storage]) -> Any:
    if template is _RESULT:
        return Tensor._holding(leaf(outputs[0]))
    tensors: Iterator[Tensor] = (Tensor._holding(leaf(each)) for each in outputs)
    return _mapped(template, lambda thing: next(tensors) if thing is _RESULT else thing)


def _plan(specialised: Specialised, seconds: list[float] | None) -> Plan:
    program = specialised.executable.program
    launches = tuple(
        Launch(
            step.kernel.name,
            step.source,
            step.kernel.operations,
            sum(each.nbytes for each in step.kernel.buffers),
            (seconds and seconds[number]) or None,
        )
        for number, step in enumerate(program.steps)
    )
    return Plan(program.peak_bytes, launches)


class _Bound(Opaque):
    """A compiled method of one object."""

    def __init__(self, compiled: Compiled, instance: object) -> None:
        self._call = types.MethodType(compiled, instance)
        self.plan = functools.partial(compiled.plan, instance)
        self.profile = functools.partial(compiled.profile, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


@overload
def compile(
    function: Callable[..., Any],
    *,
    precision: str | DType | None = None,
    winograd: bool = True,
    memory_limit: float | None = None,
) -> Compiled: ...
@overload
def compile(
    *,
    precision: str | DType | None = None,
    winograd: bool = True,
    memory_limit: float | None = None,
) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(
    function: Callable[..., Any] | None = None,
    *,
    precision: str | DType | None = None,
    winograd: bool = True,
    memory_limit: float | None = None,
) -> Any:
    """Make a function, such as a whole training step, run as one planned program.

    With `precision="bfloat16"`, matrix products and convolutions take and give bfloat16, while
    weights, sums, statistics and losses stay float32. Large convolutions with 3 to 5 taps may use
    Winograd's algorithm, which is good to about five digits; `winograd=False` keeps them direct.
    To stay within `memory_limit` bytes, or within the device's memory, a step computes some
    activations twice instead of keeping them. That changes no result.
    """
    chosen = getattr(precision, "value", precision)
    if chosen not in (None, "float32", "bfloat16"):
        raise ValueError(f"precision must be 'float32' or 'bfloat16', not {precision!r}")
    if memory_limit is not None and not (
        isinstance(memory_limit, Real) and 1 <= memory_limit < 2**63
    ):
        raise ValueError(f"memory_limit is a positive number of bytes, not {memory_limit!r}")
    wrap = functools.partial(
        Compiled,
        precision=PRECISIONS[chosen] if chosen else None,
        winograd=winograd,
        limit=memory_limit and int(memory_limit),
    )
    return wrap if function is None else wrap(function)
