"""Modes that last for a block: whether gradients are recorded, and the precision of products."""

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any, ClassVar

from tilegrad._graph.dtypes import DType
from tilegrad._graph.precision import FLOAT32, PRECISIONS, Precision
from tilegrad._runtime.tape import thread


class _GradMode:
    """A context manager, and a decorator with or without parentheses."""

    enabled: ClassVar[bool]

    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        return super().__new__(cls) if function is None else cls()(function)

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._earlier: list[bool] = []

    def __enter__(self) -> None:
        self._earlier.append(thread.grad_enabled)
        thread.grad_enabled = self.enabled

    def __exit__(self, *details: object) -> None:
        thread.grad_enabled = self._earlier.pop()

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
        self._earlier = thread.grad_enabled
        thread.grad_enabled = bool(mode)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        thread.grad_enabled = self._earlier

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        mode = enable_grad() if thread.grad_enabled else no_grad()
        self.__exit__()
        return mode(function)


def inference_mode(mode: bool | Callable[..., Any] = True) -> Any:
    """`no_grad`, whose results here carry no further restrictions."""
    return no_grad(mode) if callable(mode) else no_grad() if mode else enable_grad()


def is_grad_enabled() -> bool:
    return thread.grad_enabled


def is_autocast_enabled(device_type: str | None = None) -> bool:
    """The answer is the same for every device."""
    return thread.precision.is_mixed


def precision_named(name: str | DType, choices: tuple[str, ...]) -> Precision:
    """The precision that a user asks for, by its name or its operands' type."""
    chosen = name.value if isinstance(name, DType) else name
    if chosen not in choices:
        raise ValueError(f"precision must be {' or '.join(map(repr, choices))}, not {name!r}")
    return PRECISIONS[chosen]


class autocast:
    """Within it, matrix products and convolutions take and give `dtype`.

    Weights, sums, statistics and losses stay float32. It applies on every device: `device_type`
    only chooses the default, which is float16 for `cuda` and otherwise bfloat16. It is a context
    manager and a decorator.
    """

    def __init__(
        self,
        device_type: str,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if not isinstance(device_type, str):
            raise TypeError(f"autocast takes a device's type first, not {device_type!r}")
        choices = "bfloat16", "float16", "float32"
        usual = DType.float16 if device_type == "cuda" else DType.bfloat16
        self._precision = precision_named(dtype or usual, choices) if enabled else FLOAT32
        self._earlier: list[Precision] = []

    def __enter__(self) -> None:
        self._earlier.append(thread.precision)
        thread.precision = self._precision

    def __exit__(self, *details: object) -> None:
        thread.precision = self._earlier.pop()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            earlier, thread.precision = thread.precision, self._precision
            try:
                return function(*args, **kwargs)
            finally:
                thread.precision = earlier

        return call
