"""The handle by which a hook is taken off a module again."""

import itertools
from collections.abc import Callable
from typing import Any, Self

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
