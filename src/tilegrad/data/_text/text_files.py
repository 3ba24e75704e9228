"""Reads text files, however they were saved."""

import re
import unicodedata
from pathlib import Path

from tilegrad._errors import InputError


def read(path: Path, kind: str, most_bytes: int) -> str:
    """`kind` is what the file should be, such as "a list of names"."""
    import chardet

    if not path.exists() or path.is_dir():
        raise InputError(f"there is no file {path}; give the path of {kind}")
    with path.open("rb") as file:
        content = file.read(most_bytes + 1)
    if len(content) > most_bytes:
        raise InputError(
            f"{path} is larger than the {most_bytes / 1e6:g} MB that {kind} may have; "
            "check that it is the right file"
        )
    guess = chardet.detect(
        content,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=most_bytes,
        prefer_superset=True,
    )
    if guess["encoding"] is None:
        raise InputError(f"{path} is not text; give the path of {kind}")
    try:
        return content.decode(guess["encoding"])
    except UnicodeDecodeError as error:
        raise InputError(f"{path} has a stray byte at {error.start}; save it as UTF-8") from error


def lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank, each stripped and with its number."""
    stripped = (line.strip() for line in re.split(r"\r*\n|\r", text.replace("\ufeff", "")))
    return [(number, line) for number, line in enumerate(stripped, 1) if line]


def names(path: Path) -> list[str]:
    """Class names, one to a line."""
    found = lines(read(path, "a list of class names", 4_000_000))
    if not found:
        raise InputError(f"{path} is empty; list the class names in it, one to a line")
    return [unicodedata.normalize("NFC", name) for _, name in found]
