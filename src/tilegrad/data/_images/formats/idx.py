"""IDX, the format of MNIST: two zero bytes, a type, a rank, big-endian sizes, then the elements."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from tilegrad._errors import InputError, format_shape
from tilegrad._graph.dtypes import Array
from tilegrad.data._images.images import Images, check_size, with_classes

_IMAGES_NAME = re.compile(r"([^.].*)?images([-._])idx[34]([-._]ubyte)(\.gz)?", re.IGNORECASE)
_UNSIGNED_BYTES = 8


def is_images(path: Path) -> bool:
    return bool(_IMAGES_NAME.fullmatch(path.name)) and path.is_file()


def image_files(folder: Path) -> list[Path]:
    """One file for each set of images, even if it lies there both packed and unpacked."""
    paths = sorted(folder.iterdir(), reverse=True)
    found = {_plain_name(x): x for x in paths if is_images(x)}
    return sorted(found.values())


def _plain_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")


def _labels_beside(images: Path) -> Path:
    wanted = re.sub(r"images([-._])idx[34]", r"labels\1idx1", _plain_name(images))
    for path in sorted(images.parent.iterdir()):
        if _plain_name(path) == wanted:
            return path
    raise InputError(f"{images} has no labels; put {wanted} or {wanted}.gz beside it")


def read_array(path: Path, ranks: Sequence[int]) -> Array:
    with path.open("rb") as file:
        packed = file.peek(2)[:2] == b"\x1f\x8b"
        try:
            return _parse(cast(BinaryIO, gzip.open(file)) if packed else file, path, ranks)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is damaged ({error}); fetch it again") from error


def _parse(file: BinaryIO, path: Path, ranks: Sequence[int]) -> Array:
    def exactly(count: int, what: str) -> bytes:
        if len(content := file.read(count)) < count:
            raise InputError(
                f"{path} is cut short: it has {len(content):,} of the {count:,} bytes of {what}; "
                "fetch it again"
            )
        return content

    zeros, kind, rank = struct.unpack(">HBB", exactly(4, "an IDX signature"))
    if zeros:
        raise InputError(f"{path} is not an IDX file, which begins with two zeros; fetch it again")
    if kind != _UNSIGNED_BYTES or rank not in ranks:
        raise InputError(
            f"{path} holds IDX type {kind:#04x} in {rank} dimensions; it must hold unsigned bytes "
            f"(type 0x08) in {' or '.join(map(str, ranks))}"
        )
    sizes = struct.unpack(f">{rank}I", exactly(4 * rank, "its sizes"))
    if 0 in sizes:
        raise InputError(f"{path} is empty: its header says {format_shape(sizes)}; give other data")
    check_size(sizes, f"going by its header, {path}")
    content = exactly(math.prod(sizes), f"its {format_shape(sizes)} elements")
    if file.read(1):
        raise InputError(
            f"{path} holds more than the {format_shape(sizes)} elements that its header states; "
            "correct the header, or fetch it again"
        )
    return np.frombuffer(content, np.uint8).reshape(sizes)


def read(path: Path, classes: Sequence[str] | None, names: Sequence[str] | None) -> Images:
    """A file of images with the labels beside it. See `with_classes` for `classes` and `names`."""
    labels_path = _labels_beside(path)
    pixels, labels = read_array(path, (3, 4)), read_array(labels_path, (1,))
    if len(pixels) != len(labels):
        raise InputError(
            f"{path} has {len(pixels):,} images but {labels_path.name} has {len(labels):,} labels; "
            "use files that belong together"
        )
    if pixels.ndim == 4 and pixels.shape[3] not in (1, 3):
        raise InputError(
            f"{path} has shape {format_shape(pixels.shape)}; it must be count x height x width, "
            "with 1 or 3 channels last"
        )
    return with_classes(pixels.reshape(*pixels.shape[:3], -1), labels, classes, names, str(path))
