"""The record of which Python model files this user has trained.

A run may come from anyone, so its code is executed unasked only if it is on record. Each record
is an empty file in the user's state folder, named for a hash of the source and the model's name.
The name counts because it says what is called, and from which folder the source imports.
"""

import hashlib
import os
import sys
import warnings
from pathlib import Path

import platformdirs

from tilegrad._errors import InputError


def folder() -> Path:
    return platformdirs.user_state_path("tilegrad", appauthor=False) / "trained-code"


def _record(name: str, source: bytes) -> Path:
    return folder() / hashlib.sha256(f"{name!a}\n".encode() + source).hexdigest()


def remember(name: str, source: bytes) -> None:
    """Note that this user trains the model `name`, an absolute file.py:name, from `source`."""
    try:
        folder().mkdir(0o700, parents=True, exist_ok=True)
        _record(name, source).touch(0o600)
    except OSError as error:
        warnings.warn(
            f"cannot note in {folder()} that you trained this model ({error.strerror}), "
            "so using the run will take --trust-code",
            stacklevel=2,
        )


def _is_remembered(name: str, source: bytes) -> bool:
    try:
        owner = _record(name, source).lstat().st_uid
    except OSError:
        return False
    return sys.platform == "win32" or owner == os.geteuid()


def require(name: str, source: bytes, place: Path | str) -> None:
    """Raise unless this user has trained the model. `place` is where they can read `source`."""
    if not _is_remembered(name, source):
        raise InputError(
            f"the run's model is Python code, in {place}, and there is no record that you trained "
            "it on this machine. Code can do anything that you can: read it, and give "
            "--trust-code to run it"
        )
