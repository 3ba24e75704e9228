"""A call of a function whose backward pass is the user's own, as an entry on the tape.

The entry's operands are the results' values, the tracked arguments and the saved tensors. So those
are kept, or computed again, like any other operation's.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tilegrad._graph.node import Gradients, Node, Shape, cast, custom_vjp, reshape, sum_to
from tilegrad._runtime import effects
from tilegrad._runtime.history import FREED
from tilegrad._runtime.tape import lock
from tilegrad._tensor import host, recording
from tilegrad._tensor.autograd.steps import BackwardStep
from tilegrad._tensor.base import TensorBase
from tilegrad._tensor.recording import cloned, is_tracked, record


class FunctionCtx:
    """What `forward` leaves for `backward`. It also takes any attributes of your own."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._saved: Sequence[Any] = ()
        self._dirty: Sequence[Any] = ()
        self._non_differentiable: Sequence[Any] = ()
        self._materializes = True

    def save_for_backward(self, *tensors: Any) -> None:
        for each in tensors:
            if not (each is None or isinstance(each, TensorBase)):
                raise TypeError(
                    f"save_for_backward takes tensors and None, not {type(each).__name__}; "
                    "keep that as an attribute of ctx"
                )
        self._saved = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self._saved)

    def mark_dirty(self, *tensors: Any) -> None:
        """These arguments were changed in place, and are returned."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Whether a result without a gradient gets zeros for one, or None."""
        self._materializes = value


def _in_python(*_: Node) -> Gradients:
    raise AssertionError("a pass that meets a Function goes one entry at a time")


def _function_results(results: int, inputs: int, saves: bool, *operands: Node) -> list[Node]:
    if not saves:
        effects.saves_nothing()
    sources = operands[results : results + inputs]
    return [custom_vjp(value, sources, _in_python) for value in operands[:results]]


def _summed_to(gradient: Node, like: Node) -> Node:
    """The gradient of `like`, from that of `like` after broadcasting."""
    shape: Shape = (1,) * (gradient.rank - like.rank) + like.shape
    return cast(reshape(sum_to(gradient, shape), like.shape), like.dtype)


def _position(tensor: object, things: Sequence[object]) -> int | None:
    return next((n for n, each in enumerate(things) if each is tensor), None)


class FunctionCall:
    """`inputs` and `results` are the places of the tracked ones among all arguments and outputs."""

    def __init__(
        self,
        kind: type[TensorBase],
        name: str,
        backward: Callable[..., Any],
        ctx: FunctionCtx,
        args: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        self._kind, self._name, self._backward = kind, name, backward
        self._ctx: FunctionCtx | None = ctx
        self._are_tensors = [isinstance(each, TensorBase) for each in args]
        self.inputs = [n for n, x in enumerate(args) if self._are_tensors[n] and is_tracked(x)]
        self.results = [
            n
            for n, x in enumerate(outputs)
            if isinstance(x, TensorBase)
            and x._type.dtype.is_floating_point
            and _position(x, ctx._non_differentiable) is None
        ]
        self._types = [
            (x._type, x._cell.device) if isinstance(x, TensorBase) else None for x in outputs
        ]
        self._saved: list[Any] = []

    def operands(self, ctx: FunctionCtx, args: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """The entry's. Each saved tensor is noted by its place among its results and these."""
        results = [outputs[n] for n in self.results]
        device = results[0]._cell.device
        operands = [self._kind._over(x._cell, x._views) for x in results]
        operands += [args[n] for n in self.inputs]
        for each in ctx._saved:
            is_argument = _position(each, args) is not None and _position(each, ctx._dirty) is None
            if not is_argument and (place := _position(each, results)) is not None:
                self._saved.append(place)
            elif each is not None and each._cell.device is device:
                self._saved.append(len(results) + len(operands))
                operands.append(each)
            else:
                self._saved.append(each)
        return operands

    def gradients(self, step: BackwardStep, given: dict[int, TensorBase]) -> dict[int, TensorBase]:
        """From those of the entry's results to those of its operands, by their places."""
        if (ctx := self._ctx) is None:
            raise RuntimeError(FREED)
        held = [*step.results, *step.operands]
        ctx._saved = [
            record(self._kind, cloned, held[x]) if isinstance(x, int) else x for x in self._saved
        ]
        seeds: list[Any] = [None] * len(self._types)
        for place, gradient in given.items():
            seeds[self.results[place]] = gradient
        for n, own in enumerate(self._types):
            if seeds[n] is None and own is not None and ctx._materializes:
                seeds[n] = host.full(self._kind, own[0].shape, 0, own[0].dtype, own[1])
        try:
            found = self._listed(self._backward(ctx, *seeds))
        finally:
            ctx._saved = ()
        places = enumerate(self.inputs, len(self.results))
        return {
            place: self._fitted(n, found[n], step.operands[place])
            for place, n in places
            if found[n] is not None
        }

    def release(self) -> None:
        self._ctx, self._saved = None, []

    def _listed(self, returned: Any) -> Sequence[Any]:
        found, count = (
            returned if isinstance(returned, tuple) else [returned],
            len(self._are_tensors),
        )
        if len(found) < count or any(each is not None for each in found[count:]):
            raise RuntimeError(
                f"{self._name}.backward returned {len(found)} gradients for {count} arguments"
            )
        for n, (each, is_tensor) in enumerate(zip(found, self._are_tensors, strict=False)):
            if each is not None and not is_tensor:
                raise RuntimeError(
                    f"argument {n} of {self._name} is no tensor, so backward must give it None"
                )
            if not (each is None or isinstance(each, TensorBase)):
                raise TypeError(
                    f"{self._name}.backward returns tensors or None, not {type(each).__name__}"
                )
        return found

    def _fitted(self, number: int, gradient: TensorBase, argument: TensorBase) -> Any:
        own, shape = gradient._type.shape, argument._type.shape
        pairs = zip(reversed(own), reversed(shape), strict=False)
        if len(own) < len(shape) or any(size not in (1, given) for given, size in pairs):
            raise RuntimeError(
                f"{self._name}.backward returned a gradient of shape {list(own)} for argument "
                f"{number}, which has shape {list(shape)}"
            )
        if gradient._cell.device is not argument._cell.device:
            gradient = recording.moved(self._kind, gradient, argument._cell.device)
        return record(self._kind, _summed_to, gradient, argument)


def attached(
    kind: type[TensorBase],
    name: str,
    backward: Callable[..., Any],
    ctx: FunctionCtx,
    args: Sequence[Any],
    output: Any,
) -> Any:
    """What `forward` returned, with the gradients of its tensors going to `backward`."""
    outputs = list(output) if isinstance(output, tuple) else [output]
    call = FunctionCall(kind, name, backward, ctx, args, outputs)
    if any(_position(each, outputs) is None for each in ctx._dirty):
        raise RuntimeError(f"{name}.forward must return the tensors that it marks as dirty")
    finals = [
        kind._over(x._cell, x._views)
        if isinstance(x, TensorBase)
        and x._root._origin is not None
        and _position(x, ctx._dirty) is None
        else x
        for x in outputs
    ]
    if call.inputs and call.results:
        with lock:
            settings = len(call.results), len(call.inputs), any(x is not None for x in ctx._saved)
            results = record(kind, _function_results, *settings, *call.operands(ctx, args, outputs))
            for each in results:
                tap = recording.tap_of(each)
                assert tap is not None
                tap.function = call
            for n, result in zip(call.results, results, strict=True):
                if _position(outputs[n], ctx._dirty) is None:
                    finals[n] = result
                else:
                    recording.assign(kind, (outputs[n], result))
    ctx._saved = ctx._dirty = ctx._non_differentiable = ()
    if not isinstance(output, tuple):
        return finals[0]
    return getattr(type(output), "_make", tuple)(finals)
