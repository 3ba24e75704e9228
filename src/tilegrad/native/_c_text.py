"""Python's values as C source. Whatever a name holds, it comes out as text and never as code."""

import re
import textwrap
from collections.abc import Iterable

_PLAIN = frozenset(range(32, 127)) - set(b'"\\?')  # Two question marks could begin a trigraph.
_ESCAPES = {ord('"'): '\\"', ord("\\"): "\\\\", ord("\n"): "\\n"}
_PIECE = 80


def _quoted(data: bytes) -> str:
    parts = (chr(x) if x in _PLAIN else _ESCAPES.get(x, f"\\{x:03o}") for x in data)
    return f'"{"".join(parts)}"'


def string(text: str | bytes) -> str:
    """A literal of the text's UTF-8. A long one goes over several lines."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    pieces = [
        line[start : start + _PIECE]
        for line in data.splitlines(keepends=True)
        for start in range(0, len(line), _PIECE)
    ]
    return "\n        ".join(map(_quoted, pieces or [b""]))


def commented(text: str) -> str:
    """One line that cannot end a comment, begin another, or join the next line."""
    plain = "".join(x if x.isprintable() and x != "\\" else ascii(x)[1:-1] for x in text)
    return re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", plain)


def braced(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def inline_array(kind: str, items: Iterable[object]) -> str:
    """C has no empty arrays, so NULL stands for one."""
    items = list(items)
    return f"(const {kind}[]){braced(items)}" if items else "NULL"


def byte_array(name: str, data: bytes) -> str:
    rows = (",".join(map(str, data[start : start + 24])) for start in range(0, len(data), 24))
    body = textwrap.indent(",\n".join(rows), "    ")
    return f"static const unsigned char {name}[] = {{\n{body},\n}};"


def double(number: float) -> str:
    """A finite number as an exact C literal."""
    return float(number).hex()
