"""The function that tg.compile returns. It replays a call where that is known to be safe, and
otherwise runs the Python, whose operations go through the same cached programs.
"""

import copy
import functools
import operator
import sys
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, overload

from tilegrad._backends import registry
from tilegrad._backends.interface import Device
from tilegrad._graph.dtypes import DType
from tilegrad._graph.precision import BFLOAT16, Precision
from tilegrad._runtime import cuts, entries
from tilegrad._runtime.calls import Call, Observations, Options
from tilegrad._runtime.history import History
from tilegrad._runtime.tape import ONE_AT_A_TIME, Job, Tape, flush, lock, thread
from tilegrad._tensor.autograd.scaling import LossScale
from tilegrad._tensor.modes import precision_named
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.arguments import Arguments, StandIns, can_copy_rows
from tilegrad._trace.guards import Wrapper
from tilegrad._trace.plans import CallPlan, plan_of
from tilegrad._trace.replay import MISS, CallReplay, Unrepeatable, needs_gradients
from tilegrad._trace.watching import Watcher

MOST_SIGNATURES, MOST_VARIANTS = 32, 4
FREE_WATCHES, REPLAYS_FOR_A_WATCH = 8, 8
"""Watching a call is slow. After FREE_WATCHES of them, each waits twice as many calls as the last.
Every REPLAYS_FOR_A_WATCH replays earn one back."""

MODES = "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"
_NEEDS_GRADIENTS = "gradients flow through it, so it is recorded to join their backward pass"
_entries = operator.attrgetter("entries")


@dataclass(frozen=True)
class Settings:
    """`device` is where the function runs, if its caller knows."""

    precision: Precision | None = None
    options: Options = field(default_factory=Options)
    fullgraph: bool = False
    device: Device | None = None


@dataclass
class _Known:
    """What has been learned about one signature. `device` holds until a model is moved."""

    device: Device | None = None
    moves: int = 0
    replays: list[CallReplay] = field(default_factory=list)


class Compiled(Wrapper):
    def __init__(self, function: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, function, updated=())
        self._wrapped, self._settings = function, settings
        self._known: OrderedDict[Hashable, _Known] = OrderedDict()
        self._latest: _Known | None = None
        self._debt, self._unwatched = 0.0, 0
        self._gave_tracked = self._has_warned = False
        self._scratch: object = None
        is_half = settings.precision is not None and settings.precision.operands is DType.float16
        self._loss_scale = LossScale(Tensor) if is_half else None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Bound(self, instance)

    def __getattr__(self, name: str) -> Any:
        """A compiled object still has its methods."""
        return getattr(self.__dict__.get("_wrapped"), name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiled":
        return Compiled(copy.deepcopy(self._wrapped, memo), self._settings)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if thread.call is not None:
            return self._nested(thread.call, args, kwargs)
        joins_gradients = self._gave_tracked and thread.grad_enabled
        if not joins_gradients and not (arguments := Arguments(args, kwargs)).is_tracked:
            with lock:
                if any(map(_entries, thread.tapes.values())):
                    flush()
                    arguments = Arguments(args, kwargs)  # Slices of stored tensors count as rows.
                if (known := self._known.get(key := _key(arguments))) is not None:
                    for replay in known.replays:
                        if (result := replay.run(arguments.values)) is not MISS:
                            is_usual = known is self._latest and replay is known.replays[0]
                            if not is_usual or self._debt > 0:
                                self._note_hit(key, known, replay)
                            return result
        return _Run(self, args, kwargs, planning=False).result

    def _note_hit(self, key: Hashable, known: _Known, replay: CallReplay) -> None:
        if known is not self._latest:
            self._known.move_to_end(key)
            self._latest = known
        if replay is not known.replays[0]:
            known.replays.remove(replay)
            known.replays.insert(0, replay)
        if self._debt > 0:
            self._debt -= 1 / REPLAYS_FOR_A_WATCH

    def plan(self, *args: Any, **kwargs: Any) -> CallPlan:
        """The launches and memory of a call with these arguments, and whether it skips its Python.

        That Python runs once, but no tensor changes.
        """
        run = self._dry_run(args, kwargs)
        return plan_of(run.jobs, run.call.obstacle, timed=False)

    def profile(self, *args: Any, **kwargs: Any) -> CallPlan:
        """The plan, with each launch's median time."""
        run = self._dry_run(args, kwargs)
        return plan_of(run.jobs, run.call.obstacle, timed=True)

    def _jobs(self, *args: Any, **kwargs: Any) -> list[Job]:
        """The programs that a call with these arguments would run."""
        return self._dry_run(args, kwargs).jobs

    def _dry_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "_Run":
        run = _Run(self, args, kwargs, planning=True)
        return _Run(self, args, kwargs, planning=True) if run.is_provisional else run

    def _nested(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Inside another compiled function it is part of that, which takes on its options."""
        call.options &= self._settings.options
        stand_ins = StandIns(call.device or registry.device("cpu"), Arguments(args, kwargs).values)
        result = self._python(*stand_ins.replaced((args, kwargs)))
        stand_ins.write_back()
        return result

    def _python(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._settings.precision is None:
            return self._wrapped(*args, **kwargs)
        outer = thread.precision, thread.loss_scale
        thread.precision = self._settings.precision
        thread.loss_scale = thread.loss_scale or self._loss_scale
        try:
            return self._wrapped(*args, **kwargs)
        finally:
            thread.precision, thread.loss_scale = outer
            if self._loss_scale is not None:
                self._loss_scale.overflowed = None

    def _may_watch(self) -> bool:
        self._unwatched += 1
        excess = self._debt - FREE_WATCHES
        if excess > 0 and self._unwatched < 2**excess and not self._settings.fullgraph:
            return False
        self._debt, self._unwatched = min(self._debt + 1, FREE_WATCHES + 30), 0
        return not ONE_AT_A_TIME

    def _remember(self, key: Hashable) -> _Known:
        known = self._latest = self._known.setdefault(key, _Known())
        self._known.move_to_end(key)
        if len(self._known) > MOST_SIGNATURES:
            self._known.popitem(last=False)
        return known

    def _warn_of_precision(self, device: Device) -> None:
        target, precision = device.target, self._settings.precision
        in_pairs = precision is BFLOAT16 and target.machine.pair_speedup > 1
        helps = precision in target.tensor_cores or in_pairs
        if precision and precision.is_mixed and not (helps or self._has_warned):
            self._has_warned = True
            warnings.warn(
                f"{device.name} has no {precision} matrix instructions that tilegrad uses: the "
                "results are those of mixed precision, but float32 will be as fast or faster",
                stacklevel=5,
            )


def _key(arguments: Arguments) -> Hashable:
    return arguments.signature, thread.grad_enabled, thread.precision.name


class _Run:
    """One call whose Python runs. If it is watched and meets no obstacle, it leaves a replay.

    When `planning`, it is always watched, and all that it does to tensors is undone. It
    `is_provisional` if it found its device or loaded a part of tilegrad, as the next will not.
    """

    def __init__(
        self, function: Compiled, args: tuple[Any, ...], kwargs: dict[str, Any], *, planning: bool
    ) -> None:
        self._function, self._planning = function, planning
        self.jobs: list[Job] = []
        self.is_provisional = False
        arguments = Arguments(args, kwargs)
        joins_gradients = arguments.is_tracked or (function._gave_tracked and thread.grad_enabled)
        if planning or not joins_gradients:
            flush()
            arguments = Arguments(args, kwargs)  # Now that they are stored, rows can be copied out.
        self._arguments, self._key = arguments, _key(arguments)
        self.call = call = self._new_call()
        is_watched = planning or function._settings.fullgraph or not joins_gradients
        is_watched = planning or (is_watched and function._may_watch())
        self._stand_ins = StandIns(call.device or registry.device("cpu"), arguments.values)
        self._given = self._stand_ins.replaced((args, kwargs))
        self._flushes = _flushes()
        thread.call = call
        try:
            self._run(is_watched)
        finally:
            thread.call = call.watched = None
            if planning:
                self._undo()
        if function._settings.fullgraph and not planning and self._blames_python():
            raise RuntimeError(
                f"{call.obstacle}, so this function's Python cannot be skipped. Move that out of "
                "the function, or leave out fullgraph=True"
            )

    def _new_call(self) -> Call:
        settings, values = self._function._settings, self._arguments.values
        tensors = [each for each in values if isinstance(each, Tensor)]
        devices = [x._cell.device for x in tensors if x._cell.device.name != "cpu"]
        known = self._function._known.get(self._key)
        learned = known.device if known is not None and known.moves == Call.moves else None
        keeps_changing = self._function._debt >= cuts.VARIANTS or self._function._gave_tracked
        return Call(
            options=settings.options,
            device=settings.device or next(iter(devices), learned),
            batch=next((each.shape[0] for each in values if each.shape), 0),
            slices={id(x._views[0]): x for x in tensors if x._views and can_copy_rows(x)},
            may_be_cut=keeps_changing and not (settings.fullgraph or self._planning),
            undo=[] if self._planning else None,
        )

    def _blames_python(self) -> bool:
        obstacle = self.call.obstacle
        return bool(obstacle) and _NEEDS_GRADIENTS not in str(obstacle) and not self.is_provisional

    def _run(self, is_watched: bool) -> None:
        function, call, watcher = self._function, self.call, None
        if is_watched:
            call.watched = Observations()
            watcher, before = Watcher(call, function._wrapped), Arguments(*self._given)
            for each in self._arguments.objects:
                watcher.guards.reach(each, "an argument")
            start = watcher.guards.line
            names = len(package := vars(sys.modules["tilegrad"]))
            with watcher.watching():
                self.result = function._python(*self._given)
            if len(package) != names:
                self.is_provisional = True
                call.needs_python("it loads a part of tilegrad", start)
            self._look_back(watcher, before, start)
        else:
            self.result = function._python(*self._given)
        if not self._planning:
            self._stand_ins.write_back()
        with lock:
            tapes = [tape for tape in thread.tapes.values() if tape.entries]
            self._note_devices(tapes, is_watched)
            function._gave_tracked = any(map(_is_differentiable, needs_gradients(self.result)))
            if function._gave_tracked or self._arguments.is_tracked:
                call.needs_python(_NEEDS_GRADIENTS, start if watcher else None)
            if function._gave_tracked and not self._planning:
                for tape in tapes:
                    tape.options &= call.options
                return
            if watcher is not None:
                self._leave_replay(watcher, tapes, start)
            self._finish(tapes)

    def _look_back(self, watcher: Watcher, before: Arguments, start: str) -> None:
        """Whether the function has changed any Python state."""
        call, after = self.call, Arguments(*self._given)
        if call.watched is not None:
            watcher.refuse_changes()
        pairs = zip(before.values, after.values, strict=False)
        if before.signature != after.signature or any(a is not b or vars(b) for a, b in pairs):
            call.needs_python("it changes the contents of an argument", start)
        if _key(self._arguments) != self._key:
            call.needs_python("it changes the gradient mode or the precision", start)
        for reason, holds in call.watched.conditions if call.watched else ():
            if not holds():
                call.needs_python(reason, start)
        for each in call.watched.used if call.watched else ():
            watcher.guards.reach(each, "an optimizer's state")

    def _note_devices(self, tapes: list[Tape], is_watched: bool) -> None:
        function, devices = self._function, [tape.device for tape in tapes]
        devices += [job.program.device for job in self.call.ran]
        device = next((each for each in devices if each.name != "cpu"), None)
        if is_watched and device is not None and self.call.device is None:
            known = function._remember(self._key)
            known.device, known.moves = device, Call.moves
            self.is_provisional |= _flushes() != self._flushes or len(tapes) > 1
        if devices:
            function._warn_of_precision(device or devices[0])

    def _leave_replay(self, watcher: Watcher, tapes: list[Tape], start: str) -> None:
        call = self.call
        if len(tapes) > 1 or _flushes() != self._flushes:
            call.needs_python("its work does not fit in one program on one device", start)
        if any(isinstance(x, History) for tape in tapes for x in tape.sources.values()):
            call.needs_python("it uses a tensor whose gradient flows to an earlier call", start)
        if call.watched is None:
            return
        job = tapes[0].checked_job() if tapes else None
        parts = call.watched, watcher.guards, self._arguments.values, self._stand_ins
        try:
            replay = CallReplay(job, *parts, self._given, self.result)
        except Unrepeatable as reason:
            call.needs_python(str(reason), start)
            return
        if not self._planning:
            known = self._function._remember(self._key)
            known.replays = [replay, *known.replays][:MOST_VARIANTS]

    def _finish(self, tapes: list[Tape]) -> None:
        for tape in tapes:
            if self._planning:
                self._plan(tape)
            else:
                self._function._scratch = tape.context.scratch()
                tape.finish()
        self.jobs = self.call.ran

    def _plan(self, tape: Tape) -> None:
        """Nothing runs, unless the function has kept a new tensor somewhere."""
        call = self.call
        if job := tape.checked_job():
            job = job._replace(outputs=[])
            call.ran.append(job)
        self.result, count = None, len(call.ran)
        if call.obstacle and any(cell.storage is None for cell in tape.pending_cells()):
            tape.finish()
            del call.ran[count:]

    def _undo(self) -> None:
        with lock:
            for tape in thread.tapes.values():
                tape.discard()
            for step in reversed(self.call.undo or ()):
                step()


def _flushes() -> int:
    return sum(tape.flushes for tape in thread.tapes.values())


def _is_differentiable(tensor: Any) -> bool:
    origin = tensor._root._origin
    if not isinstance(origin, History) or not isinstance(origin.tape, Tape):
        return not (isinstance(origin, History) and origin.is_freed)
    return bool(entries.differentiable(origin.tape.entries, [origin.slot], origin.tape.freed))


class _Bound(Wrapper):
    """A compiled method of one object."""

    def __init__(self, compiled: Compiled, instance: object) -> None:
        self._wrapped = types.MethodType(compiled, instance)
        self.plan = functools.partial(compiled.plan, instance)
        self.profile = functools.partial(compiled.profile, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped(*args, **kwargs)


def settings_for(
    *,
    precision: str | DType | None = None,
    winograd: bool = True,
    memory_limit: float | None = None,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
) -> Settings:
    if mode is not None and mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, not {mode!r}")
    if memory_limit is not None and not (
        isinstance(memory_limit, Real) and 1 <= memory_limit < 2**63
    ):
        raise ValueError(f"memory_limit is a positive number of bytes, not {memory_limit!r}")
    limit = None if memory_limit is None else int(memory_limit)
    options = Options(bool(winograd), limit, dynamic is None or bool(dynamic))
    names = "float32", "tf32", "bfloat16", "float16"
    chosen = None if precision is None else precision_named(precision, names)
    return Settings(chosen, options, fullgraph)


@overload
def compile(model: Callable[..., Any], *, disable: bool = False, **options: Any) -> Compiled: ...
@overload
def compile(
    *, disable: bool = False, **options: Any
) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(
    model: Callable[..., Any] | None = None, *, disable: bool = False, **options: Any
) -> Any:
    """Make a function, such as a whole training step, run as one program, and skip its Python
    wherever that cannot change a result. A module stays a module, and shares all its state.

    With `fullgraph=True`, it is an error if the Python cannot be skipped. Sizes that keep changing
    share padded programs, unless `dynamic=False`. PyTorch's `mode` changes nothing.

    With `precision="bfloat16"`, matrix products and convolutions take and give bfloat16, while
    weights, sums, statistics and losses stay float32. With `"tf32"` they take and give float32,
    which tensor cores round to 11 digits. Large convolutions with 3 to 5 taps may use
    Winograd's algorithm, which is good to about five digits; `winograd=False` keeps them direct.
    With `precision="float16"`, backward passes within the function also scale their loss.
    To stay within `memory_limit` bytes, or within the device's memory, a step computes some
    activations twice instead of keeping them. That changes no result.
    """
    settings = settings_for(**options)

    def wrap(function: Any) -> Any:
        if not callable(function):
            raise TypeError(f"compile takes a function or a module, not {type(function).__name__}")
        if disable:
            return function
        if hasattr(type(function), "_compiled_twin"):
            return function._compiled_twin(settings)
        return Compiled(function, settings)

    return wrap if model is None else wrap(model)
