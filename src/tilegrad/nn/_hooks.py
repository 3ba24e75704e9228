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
