"""CIFAR's binary batches. A record is a label, or CIFAR-100's coarse and fine ones, and then the
red, green and blue planes of 32x32 bytes.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilegrad._errors import InputError
from tilegrad.data._images.images import Images, check_size, with_classes
from tilegrad.data._text import text_files

SUFFIX = ".bin"
_PIXELS = 3 * 32 * 32
_HUNDRED = "train.bin", "test.bin"


def batches(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files for training and for testing."""
    train = [*sorted(folder.glob("data_batch_*.bin")), *folder.glob(_HUNDRED[0])]
    return train, [*folder.glob("test_batch.bin"), *folder.glob(_HUNDRED[1])]


def _label_bytes(path: Path) -> int:
    size = path.stat().st_size
    for count in (2, 1) if path.name in _HUNDRED else (1, 2):
        if size and size % (count + _PIXELS) == 0:
            return count
    raise InputError(
        f"{path} is cut short or is no CIFAR batch: its {size:,} bytes are not whole records of "
        f"{_PIXELS + 1:,} or {_PIXELS + 2:,}; fetch the binary version again"
    )


def read(
    paths: Sequence[Path], classes: Sequence[str] | None, *, may_guess: bool = False
) -> Images:
    """The images of these batches. CIFAR-100's get their fine labels."""
    origin = str(paths[0] if len(paths) == 1 else paths[0].parent)
    check_size([sum(path.stat().st_size for path in paths)], origin)
    counts = [_label_bytes(path) for path in paths]
    records = np.concatenate(
        [
            np.fromfile(path, np.uint8).reshape(-1, count + _PIXELS)[:, count - 1 :]
            for path, count in zip(paths, counts, strict=True)
        ]
    )
    pixels = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    listing = paths[0].with_name("batches.meta.txt" if counts[0] == 1 else "fine_label_names.txt")
    names = text_files.names(listing, may_guess=may_guess) if listing.is_file() else None
    return with_classes(np.ascontiguousarray(pixels), records[:, 0], classes, names, origin)
