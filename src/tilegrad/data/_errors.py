"""The error for a mistake in what the user supplied."""

from collections.abc import Iterable


class InputError(ValueError):
    """Data, a run folder or a setting cannot be used. The message names the cause and the fix."""


def listed(names: Iterable[str], most: int = 10) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
