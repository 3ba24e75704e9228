"""What `tg.compile` makes of a module: one that shares its attributes, and compiles its calls."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from tilegrad._trace.compiled import Compiled, Settings

M = TypeVar("M", bound=Callable[..., Any])


def compiled_module(module: M, settings: Settings) -> M:
    """An instance of a subclass of the module's class, with the very same `__dict__`."""
    kind: Any = type(module)
    compiled: M = object.__new__(_compiled_class(kind))
    object.__setattr__(compiled, "__dict__", vars(module))
    object.__setattr__(compiled, "_compiled", Compiled(module, settings))
    return compiled


@functools.lru_cache(maxsize=128)
def _compiled_class(kind: Any) -> Any:
    """The subclass for compiled modules. It keeps the name of `kind`, for code that checks it."""

    class CompiledModule(kind):  # type: ignore[misc]
        __slots__ = ("_compiled",)

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return self._compiled(*args, **kwargs)

        def __getattr__(self, name: str) -> Any:
            try:
                return super().__getattr__(name)
            except AttributeError:
                if name not in ("_orig_mod", "plan", "profile"):
                    raise
            return getattr(self._compiled, "_wrapped" if name == "_orig_mod" else name)

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            return copy.deepcopy(self._orig_mod, memo)._compiled_twin(self._compiled._settings)

        def _compiled_twin(self, settings: Settings) -> Any:
            return self._orig_mod._compiled_twin(settings)

    CompiledModule.__name__, CompiledModule.__qualname__ = kind.__name__, kind.__qualname__
    return CompiledModule
