"""Chooses where commands write, so that no file is replaced without --overwrite."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from tilegrad._errors import InputError
from tilegrad.data._images.videos import is_video


def check_writable(file: Path, *, overwrite: bool) -> None:
    if file.is_dir():
        raise InputError(f"{file} is a folder; give the name of a file")
    if os.path.lexists(file) and not overwrite:
        raise InputError(f"{file} already exists; give another name, or --overwrite to replace it")
    if not file.parent.is_dir():
        raise InputError(f"cannot write {file}: create the folder {file.parent} first")


def picture_paths(inputs: Sequence[Path], folder: Path, *, overwrite: bool) -> list[Path]:
    """A different path for each input: NAME.jpg in `folder`, or NAME-2.jpg and so on, and
    NAME.mp4 for a video.

    An input's own path is never chosen, nor that of any other file unless `overwrite`.
    """

    def key(path: Path) -> str:
        return os.path.realpath(path).lower()  # Some file systems ignore case.

    taken, paths = set(map(key, inputs)), []
    numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    for stem, suffix in ((each.stem, ".mp4" if is_video(each) else ".jpg") for each in inputs):
        for number in numbers[stem + suffix]:
            path = folder / (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix)
            if key(path) not in taken and (overwrite or not os.path.lexists(path)):
                break
        taken.add(key(path))
        paths.append(path)
    return paths
