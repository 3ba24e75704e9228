"""Switching the recording of gradients off and on."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, ClassVar

from tilegrad._tensor.base import grad_enabled


class _GradMode:
    """A context manager, and a decorator with or without parentheses."""

    enabled: ClassVar[bool]

    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        return super().__new__(cls) if function is None else cls()(function)

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._earlier: list[bool] = []

    def __enter__(self) -> None:
        self._earlier.append(grad_enabled.get())
        grad_enabled.set(self.enabled)

    def __exit__(self, *details: object) -> None:
        grad_enabled.set(self._earlier.pop())

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with type(self)():
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator, sent = function(*args, **kwargs), None
            while True:
                try:
                    with type(self)():
                        item = generator.send(sent)
                except StopIteration as stop:
                    return stop.value
                sent = yield item

        return functools.wraps(function)(
            generate if inspect.isgeneratorfunction(function) else call
        )


class no_grad(_GradMode):
    """Results computed under it do not require grad, and parameters may change in place."""

    enabled = False


class enable_grad(_GradMode):
    """Undoes an enclosing `no_grad`."""

    enabled = True


class set_grad_enabled:
    """Takes effect at once and, as a context manager or decorator, only within it."""

    def __init__(self, mode: bool) -> None:
        self._earlier = grad_enabled.get()
        grad_enabled.set(bool(mode))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        grad_enabled.set(self._earlier)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        mode = enable_grad() if grad_enabled.get() else no_grad()
        self.__exit__()
        return mode(function)


def inference_mode(mode: bool | Callable[..., Any] = True) -> Any:
    """`no_grad`, whose results here carry no further restrictions."""
    return no_grad(mode) if callable(mode) else no_grad() if mode else enable_grad()


def is_grad_enabled() -> bool:
    return grad_enabled.get()
