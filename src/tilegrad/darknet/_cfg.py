"""A .cfg file as sections of settings, each of which knows its line."""

import difflib
import math
import re
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from tilegrad._errors import InputError
from tilegrad._trace.purity import Immutable
from tilegrad.data._text import text_files

MOST_BYTES, MOST_LAYERS, LARGEST = 2**20, 2000, 2**31 - 1

_SHORT_NAMES = {
    "network": "net",
    "conv": "convolutional",
    "conn": "connected",
    "max": "maxpool",
    "avg": "avgpool",
    "soft": "softmax",
    "local_avg": "local_avgpool",
}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


class Setting(NamedTuple):
    value: str
    line: int


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.75)
    return f" (did you mean {close[0]}?)" if close else ""


class Section(Immutable):
    """One [section] of a cfg. It tracks which keys are read, so as to warn of the others."""

    def __init__(self, kind: str, origin: str, line: int) -> None:
        self.kind, self.origin, self.line = _SHORT_NAMES.get(kind, kind), origin, line
        self.entries: dict[str, Setting] = {}
        self._known: set[str] = set()

    def place(self, key: str | None = None) -> str:
        line = self.entries[key].line if key in self.entries else self.line
        return f"{self.origin}, line {line}"

    def error(self, problem: str, key: str | None = None) -> InputError:
        subject = f"{key}={self.entries[key].value[:60]}" if key in self.entries else None
        return InputError(f"{self.place(key)}: {subject or f'[{self.kind}]'} {problem}")

    def _value(self, key: str) -> str | None:
        self._known.add(key)
        return self.entries[key].value if key in self.entries else None

    def choice(self, key: str, default: str, choices: Collection[str]) -> str:
        value = self._value(key)
        if value is not None and value not in choices:
            raise self.error(f"is not supported; use one of {', '.join(choices)}", key)
        return value or default

    def numbers(self, key: str) -> tuple[float, ...]:
        """The key's comma-separated numbers, or none if it is absent."""
        if (value := self._value(key)) is None:
            return ()
        words = value.rstrip(",").split(",")
        if not all(_NUMBER.fullmatch(word) and math.isfinite(float(word)) for word in words):
            raise self.error("must hold numbers, written like 3 or 0.5", key)
        return tuple(map(float, words))

    def number(self, key: str, default: float, least: float = 0, most: float = LARGEST) -> float:
        value, *others = self.numbers(key) or (default,)
        if others:
            raise self.error("must be one number, written like 3 or 0.5", key)
        if not least <= value <= most:
            raise self.error(f"is out of range; use {least:,} to {most:,}", key)
        return value

    def integers(self, key: str) -> tuple[int, ...]:
        if any(value % 1 for value in self.numbers(key)):
            raise self.error("must hold whole numbers", key)
        return tuple(map(int, self.numbers(key)))

    def integer(self, key: str, default: int, least: int = 1, most: int = LARGEST) -> int:
        self.integers(key)
        return int(self.number(key, default, least, most))

    def flag(self, key: str) -> bool:
        return self.integer(key, 0, -LARGEST) != 0

    def require(self, *keys: str) -> None:
        for key in keys:
            if key not in self.entries:
                other = next((x for x in self.entries if x.lower() == key), None)
                problem = "must be in lower case" if other else f"needs a line {key}=..."
                raise self.error(problem, other)

    def changed(self, neutral: Mapping[str, float | str]) -> list[str]:
        """The keys that are set to something other than their neutral value."""

        def differs(key: str, value: str) -> bool:
            return (float(value) if _NUMBER.fullmatch(value) else value) != neutral[key]

        return [key for key, x in self.entries.items() if key in neutral and differs(key, x.value)]

    def refuse(self, neutral: Mapping[str, float | str], doing: str = "") -> None:
        """Raise if any of these keys is set to other than its neutral value."""
        self._known.update(neutral)
        for key in self.changed(neutral):
            raise self.error(
                f"is not supported{doing}, and the results depend on it; use Darknet for this cfg",
                key,
            )

    def warn_of_unknown_keys(self, ignored_keys: Iterable[str]) -> None:
        """Warn of each key that was never read and is not among `ignored_keys`."""
        known = self._known.union(ignored_keys)
        for key in self.entries:
            if key not in known:
                problem = f"[{self.kind}] has no key {key!r}{suggestion(key, known)}"
                warnings.warn(f"{self.place(key)}: {problem}; it is ignored", stacklevel=2)


def parse(text: str, origin: str) -> list[Section]:
    """The sections, [net] first. Spaces are dropped, and the first of two equal keys counts."""
    sections: list[Section] = []
    for number, written in text_files.lines(text):
        if not (line := "".join(re.split("[#;]", written)[0].split())):
            continue
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(line[1:-1], origin, number))
            if len(sections) > MOST_LAYERS + 1:
                raise sections[-1].error(f"is past the {MOST_LAYERS:,} layers that a cfg may have")
        elif not (sections and key and equals):
            raise InputError(
                f"{origin}, line {number}: cannot read {written[:60]!r}; a cfg begins with [net], "
                "and each line is a [section], key=value or a # comment"
            )
        elif (first := sections[-1].entries.setdefault(key, Setting(value, number))).value != value:
            warnings.warn(
                f"{origin}, line {number}: {line} is ignored, since line {first.line} sets {key}",
                stacklevel=2,
            )
    if sections and sections[0].kind != "net":
        raise sections[0].error("comes first; begin the file with [net]")
    if len(sections) < 2:
        raise InputError(f"{origin} has no layers; give a cfg with [net] and at least one layer")
    return sections
