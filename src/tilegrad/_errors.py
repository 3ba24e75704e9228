"""The error for a mistake in what the user supplied, and helpers to word messages."""

import importlib
from collections.abc import Iterable
from typing import Any


class InputError(ValueError):
    """Data, a run folder or a setting cannot be used. The message names the cause and the fix."""


def listed(names: Iterable[str], most: int = 10) -> str:
    """The first `most` names in quotes, for a message, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def format_shape(shape: Iterable[int | str]) -> str:
    """A shape for a message, such as 3x32x32."""
    return "x".join(map(str, shape))


def in_mib(nbytes: int) -> str:
    """A size for a message: in MiB, or in bytes if it is less than one."""
    return f"{nbytes:,} bytes" if nbytes < 2**20 else f"{nbytes / 2**20:,.1f} MiB"


def extra(module: str, name: str, purpose: str) -> Any:
    """Import a module of the extra `name`. If it is missing, say that `purpose` needs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise InputError(
            f"{purpose} needs {package}, of the {name!r} extra; run: pip install {package}"
        ) from error
