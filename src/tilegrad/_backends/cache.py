"""Compiled kernels and programs on disk, keyed by their source and all else that shapes them.

Entries are run as code, so they are kept only where no other user can write. The least recently
used ones are deleted to keep within `MOST_BYTES`. Nothing outside the `kernels` folder ever is.
"""

import contextlib
import hashlib
import os
import re
import stat
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

MOST_BYTES = 1 << 30
_BLOCK_BYTES = 4096
"""What the smallest file takes on most disks."""
_FRESH_SECONDS = 3600
"""An entry's time of last use is updated at most this often."""
_OUR_NAMES = re.compile(r"[0-9a-f]{40}|\.[0-9a-f]{16}\.partial")

_room: dict[Path, int] = {}
"""The bytes that this process may write to a folder before it measures the folder again."""


def folder() -> Path:
    """The cache's folder. If it does not exist yet, it is made for this user alone."""
    if chosen := os.environ.get("TILEGRAD_CACHE"):
        path = Path(chosen)
    else:
        import platformdirs

        path = platformdirs.user_cache_path("tilegrad")
    with contextlib.suppress(OSError):  # Whoever writes to it reports that.
        path.mkdir(0o700, parents=True, exist_ok=True)
        if not chosen:
            _make_private(path)
    return path


def _make_private(path: Path) -> None:
    status = path.stat()
    if sys.platform != "win32" and status.st_uid == os.geteuid() and status.st_mode & 0o077:
        path.chmod(0o700)


def _others_can_write(status: os.stat_result) -> bool:
    """Root does not count, nor does a group of this user alone. Windows's ACLs are not read."""
    if sys.platform == "win32":
        return False
    import grp
    import pwd

    if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
        return True
    if not status.st_mode & stat.S_IWGRP:
        return False
    try:
        user, group = pwd.getpwuid(os.geteuid()).pw_name, grp.getgrgid(status.st_gid)
    except KeyError:
        return True
    return group.gr_name != user or not set(group.gr_mem) <= {user}


def _kernels() -> Path:
    """The folder of entries. OSError says why it cannot be used."""
    root = folder()
    if _others_can_write(root.stat()):
        raise PermissionError(0, "other users can write there")
    path = root / "kernels"
    path.mkdir(0o700, exist_ok=True)
    with contextlib.suppress(OSError):  # The disk may be read-only.
        _make_private(path)
    if _others_can_write(path.stat()):
        raise PermissionError(0, "other users can write to its kernels folder")
    return path


def _path(key: tuple[str, ...]) -> Path:
    return _kernels() / hashlib.sha256("\0".join(key).encode()).hexdigest()[:40]


def is_writable() -> bool:
    try:
        return os.access(_kernels(), os.W_OK)
    except OSError:
        return False


def holds(*key: str) -> bool:
    try:
        return os.access(_path(key), os.R_OK)
    except OSError:
        return False


def read(*key: str) -> bytes | None:
    """An entry is its content's SHA-256 and then the content. A damaged one counts as missing."""
    try:
        with (path := _path(key)).open("rb") as file:
            status = os.fstat(file.fileno())
            if _others_can_write(status):
                return None
            entry = file.read()
    except OSError:
        return None
    if hashlib.sha256(entry[32:]).digest() != entry[:32]:
        message = f"compiling a kernel again: its copy in {path.parent} is damaged"
        warnings.warn(message, stacklevel=1)
        return None
    if time.time() - status.st_mtime > _FRESH_SECONDS:
        with contextlib.suppress(OSError):
            os.utime(path)
    return entry[32:]


def replace_file(path: Path, content: bytes) -> None:
    """Write a file for this user alone. It is atomic, so that processes can share the cache."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        partial.touch(0o600, exist_ok=False)
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _prune(kernels: Path, limit: int) -> None:
    """Delete the least recently used entries, until the rest take at most `limit` bytes."""
    entries = []
    for path in kernels.iterdir():
        if _OUR_NAMES.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # Another process has deleted it.
                status = path.stat()
                entries.append((status.st_mtime, max(status.st_size, _BLOCK_BYTES), path.name))
    for _, size, name in sorted(entries, reverse=True):
        limit -= size
        if limit < 0:
            with contextlib.suppress(OSError):
                (kernels / name).unlink()


def write(content: bytes, *key: str) -> None:
    entry = hashlib.sha256(content).digest() + content
    try:
        path = _path(key)
        replace_file(path, entry)
        room = _room.get(path.parent, 0) - max(len(entry), _BLOCK_BYTES)
        if room < 0:
            room = MOST_BYTES // 8
            _prune(path.parent, MOST_BYTES - room)
        _room[path.parent] = room
    except OSError as error:
        warnings.warn(
            f"kernels will be compiled again next time: cannot use {folder()} ({error.strerror}); "
            "set TILEGRAD_CACHE to a folder that only you can write to, and that has room",
            stacklevel=1,
        )


def cached(make: Callable[[], bytes], *key: str) -> bytes:
    content = read(*key)
    if content is None:
        content = make()
        write(content, *key)
    return content
