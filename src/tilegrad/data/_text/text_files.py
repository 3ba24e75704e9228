"""Reads text files, however they were saved."""

import re
import unicodedata
from pathlib import Path

from tilegrad._errors import InputError, in_mib

_LEAST_CONFIDENCE = 0.08
"""Below this, chardet often names the wrong code page for a table with a few foreign words."""
_ENCODINGS = "a name like cp1252 (Western), cp1251 (Cyrillic), cp932 (Japanese) or gbk (Chinese)"


def check_file(path: Path, kind: str, most_bytes: int) -> None:
    """Raise unless `path` is a file of at most `most_bytes`. `kind` is like "a table"."""
    if not path.exists() or path.is_dir():
        raise InputError(f"there is no file {path}; give the path of {kind}")
    _check_size(path.stat().st_size, path, kind, most_bytes)


def _check_size(size: int, path: Path, kind: str, most_bytes: int) -> None:
    if size > most_bytes:
        raise InputError(
            f"{path} is larger than the {in_mib(most_bytes)} that {kind} may have; "
            "check that it is the right file"
        )


def _content(path: Path, kind: str, most_bytes: int) -> bytes:
    check_file(path, kind, most_bytes)
    with path.open("rb") as file:
        content = file.read(most_bytes + 1)
    _check_size(len(content), path, kind, most_bytes)  # A pipe has no size until it is read.
    return content


def _detect(content: bytes, path: Path, kind: str) -> tuple[str, bool]:
    """The likeliest encoding, and whether it can be relied on."""
    import chardet

    guess = chardet.detect(
        content,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=len(content) + 1,
        prefer_superset=True,
    )
    if guess["encoding"] is None:
        raise InputError(f"{path} is not text; give the path of {kind}")
    return guess["encoding"], guess["confidence"] >= _LEAST_CONFIDENCE or content.isascii()


def _decode(content: bytes, encoding: str, path: Path) -> str:
    try:
        return content.decode(encoding)
    except UnicodeError as error:
        place = f" at {error.start}" if isinstance(error, UnicodeDecodeError) else ""
        raise InputError(
            f"{path} has a stray byte{place}, which is not {encoding}; save it as UTF-8"
        ) from error
    except LookupError as error:
        raise InputError(f"no encoding is called {encoding!r}; give {_ENCODINGS}") from error


def read(path: Path, kind: str, most_bytes: int) -> str:
    """The text of a file of settings or paths, in its likeliest encoding.

    A wrong guess does no silent harm there: it spoils a comment, or names a file that is missing.
    """
    content = _content(path, kind, most_bytes)
    return _decode(content, _detect(content, path, kind)[0], path)


def read_data(
    path: Path, kind: str, most_bytes: int, encoding: str | None, *, may_guess: bool = False
) -> str:
    """The text of a file of data, in NFC.

    Without an `encoding`, that must be clear from the file, unless `may_guess` is set.
    """
    content = _content(path, kind, most_bytes)
    if encoding is None:
        encoding, is_sure = _detect(content, path, kind)
        if not (is_sure or may_guess):
            raise InputError(
                f"{path} is not UTF-8, and has too few words to show its encoding; "
                f"save it as UTF-8, or give --encoding with {_ENCODINGS}"
            )
    return unicodedata.normalize("NFC", _decode(content, encoding, path))


def lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank, each stripped and with its number."""
    stripped = (line.strip() for line in re.split(r"\r*\n|\r", text.replace("\ufeff", "")))
    return [(number, line) for number, line in enumerate(stripped, 1) if line]


def names(path: Path, *, may_guess: bool = False) -> list[str]:
    """Class names, one to a line. Their encoding must be clear, unless `may_guess` is set."""
    content = _content(path, kind := "a list of class names", 4 << 20)
    encoding, is_sure = _detect(content, path, kind)
    if not (is_sure or may_guess):
        raise InputError(f"{path} has too few words to show its encoding; save it as UTF-8")
    if not (found := lines(_decode(content, encoding, path))):
        raise InputError(f"{path} is empty; list the class names in it, one to a line")
    return [unicodedata.normalize("NFC", name) for _, name in found]
