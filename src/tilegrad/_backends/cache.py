"""Compiled kernels and programs on disk, keyed by their source and all else that shapes them."""

import hashlib
import os
import warnings
from collections.abc import Callable
from pathlib import Path


def folder() -> Path:
    if chosen := os.environ.get("TILEGRAD_CACHE"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("tilegrad")


def _path(key: tuple[str, ...]) -> Path:
    return folder() / "kernels" / hashlib.sha256("\0".join(key).encode()).hexdigest()[:40]


def holds(*key: str) -> bool:
    return os.access(_path(key), os.R_OK)


def read(*key: str) -> bytes | None:
    """An entry is its content's SHA-256 and then the content. A damaged one counts as missing."""
    path = _path(key)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(entry[32:]).digest() == entry[:32]:
        return entry[32:]
    warnings.warn(f"compiling a kernel again: its copy in {path.parent} is damaged", stacklevel=1)
    return None


def replace_file(path: Path, content: bytes) -> None:
    """Atomic, so that processes can share the cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(content: bytes, *key: str) -> None:
    path = _path(key)
    try:
        replace_file(path, hashlib.sha256(content).digest() + content)
    except OSError as error:
        warnings.warn(
            f"kernels will be compiled again next time: cannot write to {path.parent} "
            f"({error.strerror}); set TILEGRAD_CACHE to a writable folder with room",
            stacklevel=1,
        )


def cached(make: Callable[[], bytes], *key: str) -> bytes:
    content = read(*key)
    if content is None:
        content = make()
        write(content, *key)
    return content
