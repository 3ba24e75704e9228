"""Trading time for memory: a part of a model is computed again in the backward pass.

Work that has run keeps only its inputs for a backward pass. So a checkpoint is where work is run.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilegrad._graph.precision import Precision
from tilegrad._runtime.history import Subgraph
from tilegrad._runtime.tape import flush, needs_python, thread
from tilegrad._tensor.modes import enable_grad, no_grad
from tilegrad._tensor.seeds import RandomState
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.replay import needs_gradients

__all__ = ["checkpoint", "checkpoint_sequential"]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, which keeps none of its activations.

    As in PyTorch, the backward pass calls it again, so its side effects happen twice. Unless
    `use_reentrant` is false, the results have gradients only if an argument requires one.
    """
    for name in "context_fn", "determinism_check", "debug", "early_stop":
        if name in kwargs:
            raise TypeError(f"checkpoint has no argument {name!r}")
    is_reentrant = use_reentrant is None or use_reentrant
    if is_reentrant and kwargs:
        raise ValueError("to pass keyword arguments through checkpoint, give use_reentrant=False")
    if not thread.grad_enabled:
        return function(*args, **kwargs)
    if is_reentrant and not any(isinstance(x, Tensor) and x.requires_grad for x in args):
        warnings.warn(
            "no argument of the checkpoint requires grad, so nothing in it gets a gradient; "
            "give use_reentrant=False",
            stacklevel=2,
        )
        with no_grad():
            return function(*args)
    needs_python("a checkpoint runs as a program of its own")
    flush()
    random = RandomState() if preserve_rng_state else None
    output = function(*args, **kwargs)
    flush()
    subgraphs = [getattr(x._root._origin, "subgraph", None) for x in needs_gradients(output)]
    if subgraphs := [each for each in subgraphs if isinstance(each, Subgraph)]:
        call = functools.partial(function, *args, **kwargs)
        latest = max(subgraphs, key=lambda each: each.serial)
        latest.recomputations.append(functools.partial(_again, call, random, thread.precision))
    return output


def _again(call: Callable[[], Any], random: RandomState | None, precision: Precision) -> None:
    """Only the side effects count: the subgraph computes the activations that it needs."""
    outer, thread.precision = thread.precision, precision
    try:
        with enable_grad(), contextlib.nullcontext() if random is None else random.restored():
            call()
    finally:
        thread.precision = outer


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """The functions in turn, in so many segments. All but the last are checkpoints."""
    listed = list(functions)
    if not 1 <= segments <= len(listed):
        raise ValueError(f"{len(listed)} functions cannot make {segments} segments")
    size = len(listed) // segments
    for start in range(0, size * (segments - 1), size):
        input = checkpoint(
            functools.partial(_in_turn, listed[start : start + size]),
            input,
            use_reentrant=use_reentrant,
            preserve_rng_state=preserve_rng_state,
        )
    return _in_turn(listed[size * (segments - 1) :], input)


def _in_turn(functions: Sequence[Callable[[Any], Any]], input: Any) -> Any:
    for function in functions:
        input = function(input)
    return input
