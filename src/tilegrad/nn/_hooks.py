"""Functions that a module calls before and after its `forward`."""

import itertools
from collections.abc import Callable
from typing import Any, Self

from tilegrad._runtime.cell import Changes

Hooks = dict[int, Callable[..., Any]]
_numbers = itertools.count()


class RemovableHandle:
    """Adds a hook, until `remove` is called or a `with` block on the handle ends."""

    def __init__(self, hooks: Hooks, hook: Callable[..., Any]) -> None:
        self._hooks, self._number = hooks, next(_numbers)
        hooks[self._number] = hook
        Changes.note()

    def remove(self) -> None:
        self._hooks.pop(self._number, None)
        Changes.note()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.remove()


class Hooked:
    forward: Callable[..., Any]
    _forward_pre_hooks: Hooks
    _forward_hooks: Hooks

    def __init__(self) -> None:
        vars(self).update(_forward_pre_hooks={}, _forward_hooks={})

    def _forward_between_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for hook in list(self._forward_pre_hooks.values()):
            if (changed := hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        output = self.forward(*args, **kwargs)
        for hook in list(self._forward_hooks.values()):
            output = output if (changed := hook(self, args, output)) is None else changed
        return output

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(module, inputs)` may return other inputs."""
        return RemovableHandle(self._forward_pre_hooks, hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(module, inputs, output)` may return another output."""
        return RemovableHandle(self._forward_hooks, hook)
