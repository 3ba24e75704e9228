"""Hooks on tensors' gradients, and the handle by which any hook is taken off again."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, Self

from tilegrad._backends.interface import Device
from tilegrad._runtime.history import Tap
from tilegrad._runtime.operations import TensorType
from tilegrad._runtime.storage import undisturbed
from tilegrad._runtime.tape import lock
from tilegrad._tensor import recording
from tilegrad._tensor.autograd.leaves import accumulate
from tilegrad._tensor.base import LEAF, TensorBase

Hooks = dict[int, Callable[..., Any]]
_numbers = itertools.count()


class RemovableHandle:
    """Adds a hook, until `remove` is called or a `with` block on the handle ends."""

    def __init__(self, hooks: Hooks, hook: Callable[..., Any]) -> None:
        self._hooks, self._number = hooks, next(_numbers)
        hooks[self._number] = hook

    def remove(self) -> None:
        self._hooks.pop(self._number, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.remove()


def _tap_for_hooks(tensor: TensorBase, what: str) -> Tap:
    if tensor._root._origin is None:
        raise RuntimeError(f"{what} needs a tensor that requires grad")
    with lock:
        if tensor._origin is LEAF:
            tap = tensor._tap if tensor._tap and not tensor._tap.retained else Tap()
        else:
            tap = recording.tap_of(tensor) or Tap()
        if tensor._base is not None and (link := recording.link_of(tensor)).history is None:
            tape = recording.tape_for(tensor._cell.device)
            link.history = tape.history(recording.slot_of(tensor, tape, tracked=True))
    if tap.hooks is None:
        tap.hooks, tap.post_accumulate_hooks = {}, {}
    tensor._tap, undisturbed.replay = tap, None
    return tap


def register_hook(tensor: TensorBase, hook: Callable[..., Any]) -> RemovableHandle:
    hooks = _tap_for_hooks(tensor, "a hook").hooks
    assert hooks is not None
    return RemovableHandle(hooks, hook)


def register_post_accumulate_hook(tensor: TensorBase, hook: Callable[..., Any]) -> RemovableHandle:
    if tensor._origin is not LEAF:
        raise RuntimeError("a hook that follows accumulation needs a leaf that requires grad")
    hooks = _tap_for_hooks(tensor, "a hook").post_accumulate_hooks
    assert hooks is not None
    return RemovableHandle(hooks, hook)


def retain_gradient(tensor: TensorBase) -> None:
    if tensor._origin is not LEAF:
        _tap_for_hooks(tensor, "retain_grad()").retained = weakref.ref(tensor)


def hooked(kind: type[TensorBase], tap: Tap, gradient: TensorBase) -> TensorBase:
    """A value's whole gradient, after its hooks. They may keep what they are given."""
    if tap.hooks:
        wanted = gradient._type, gradient._cell.device
        for hook in list(tap.hooks.values()):
            if (changed := hook(gradient)) is not None:
                gradient = _checked(changed, *wanted)
        gradient = recording.record(kind, recording.cloned, gradient)
    if tap.retained is not None and (tensor := tap.retained()) is not None:
        accumulate(kind, tensor, recording.record(kind, recording.cloned, gradient))
    return gradient


def _checked(changed: object, type: TensorType, device: Device) -> TensorBase:
    if not isinstance(changed, TensorBase):
        raise TypeError(f"a hook returns a tensor or None, not {changed.__class__.__name__}")
    own = changed._type
    if (own.shape, own.dtype, changed._cell.device) != (type.shape, type.dtype, device):
        raise RuntimeError(
            f"a hook got a gradient of {list(type.shape)} {type.dtype} on {device.name}, and "
            f"returned one of {list(own.shape)} {own.dtype} on {changed._cell.device.name}"
        )
    return changed
