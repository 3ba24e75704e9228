"""NumPy's .npz archives of images and labels."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilegrad._errors import InputError, format_shape, listed
from tilegrad._graph.dtypes import Array
from tilegrad.data._images.images import Images, check_size, with_classes

SUFFIX = ".npz"
_DAMAGE = zipfile.BadZipFile, zlib.error, tokenize.TokenError
_NAMES = (
    ("x", "y"),
    ("images", "labels"),
    ("data", "labels"),
    ("data", "target"),
    ("arr_0", "arr_1"),
)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with zipfile.ZipFile(path) as packed:
            largest = max((each.file_size for each in packed.infolist()), default=0)
        check_size([largest], f"an array in {path}")
        with np.load(path) as archive:
            yield archive
    except InputError:
        raise
    except (*_DAMAGE, EOFError, MemoryError, OSError, RuntimeError, ValueError) as error:
        raise InputError(
            f"cannot read {path} ({error}); write plain arrays to it with numpy.savez"
        ) from error


def find(path: Path, parts: Sequence[str]) -> tuple[str, str] | None:
    """The keys of the images and labels for the first of `parts` that is there.

    For "train" these are like x_train or train_images, and for "" like x or images.
    """
    with _opened(path) as archive:
        keys = {key.lower(): key for key in archive.files}
    for part in parts:
        for pattern in (f"{{}}_{part}", f"{part}_{{}}") if part else ("{}",):
            for images, labels in (map(pattern.format, pair) for pair in _NAMES):
                if images in keys and labels in keys:
                    return keys[images], keys[labels]
    if "" in parts:
        raise InputError(
            f"{path} holds {listed(keys.values()) or 'nothing'}; call its arrays x and y, or "
            "x_train, y_train, x_test and y_test"
        )
    return None


def _pixels(array: Array, origin: str) -> Array:
    """The images as uint8 with channels last, from any usual layout and range."""
    given = array.shape
    if array.ndim == 2 and math.isqrt(given[1]) ** 2 == given[1] >= 64:
        array = array.reshape(-1, math.isqrt(given[1]), math.isqrt(given[1]))
    if array.ndim == 3:
        array = array[..., None]
    if array.ndim == 4 and array.shape[3] not in (1, 3):
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in (1, 3) or not array.size:
        raise InputError(
            f"{origin} has shape {format_shape(given)}; images must be count x height x width, "
            "with 1 or 3 channels second or last. Save a table as CSV"
        )
    if array.dtype.kind not in "buif" or not 0 <= array.min() <= (top := array.max()) <= 255:
        raise InputError(
            f"{origin} must hold pixels from 0 to 255, or from 0 to 1; save them before normalising"
        )
    if top <= 1:
        array = array * np.float32(255)
    return (array.round() if array.dtype.kind == "f" else array).astype(np.uint8, copy=False)


def _labels(array: Array, count: int, origin: str) -> Array:
    """The labels as whole numbers or names. One-hot rows become numbers."""
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        array = array.argmax(1)
    if array.shape != (count,):
        raise InputError(
            f"{origin} has shape {format_shape(array.shape)}; it needs one label for each of the "
            f"{count:,} images"
        )
    if array.dtype.kind in "SU":
        return array.astype(str)
    if array.dtype.kind not in "buif" or not (np.isfinite(array) & (array == np.rint(array))).all():
        raise InputError(f"{origin} must hold classes, as whole numbers or names")
    return array.astype(np.int64)


def read(path: Path, keys: tuple[str, str], classes: Sequence[str] | None) -> Images:
    with _opened(path) as archive:
        pixels = _pixels(np.asarray(archive[keys[0]]), f"{keys[0]} in {path}")
        labels = _labels(np.asarray(archive[keys[1]]), len(pixels), f"{keys[1]} in {path}")
    return with_classes(pixels, labels, classes, None, str(path))
