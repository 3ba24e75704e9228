"""Turns picture files into pixels of one shape, for training and prediction alike."""

import contextlib
import math
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad.data._images.images import Images, ImageShape
from tilegrad.data._images.stream import Stream
from tilegrad.data._text import text_files

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm"}
SUFFIXES |= {".tif", ".tiff", ".webp"}
SUFFIXES |= {".heic", ".heif"}  # Pillow cannot read these: they are reported, not passed over.
LIST_SUFFIXES = (".txt", ".list", ".lst")
_ENDINGS = tuple(SUFFIXES)
_OF_A_RUN = {"model.safetensors", "run.json"}
MODES = {1: "L", 3: "RGB"}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def is_picture(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)


def find(folder: Path) -> list[Path]:
    """The pictures at any depth, in a fixed order. Other files and runs are passed over."""

    def fail(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        if not _OF_A_RUN.issubset(names):
            paths = (Path(parent, name) for name in sorted(names) if not is_hidden(name))
            found += [path for path in paths if path.suffix.lower() in SUFFIXES]
    return found


def expand_folders(inputs: Sequence[Path]) -> list[Path]:
    """The paths that are files, and the pictures inside those that are folders."""
    paths = []
    for path in inputs:
        if not (found := find(path) if path.is_dir() else [path]):
            raise InputError(f"{path} holds no pictures; give picture files, or folders of them")
        paths += found
    return paths


def listed_file(written: str, file: Path, line: int) -> Path:
    """A listed path, taken from the working directory as in Darknet, or else from its list."""
    name = os.fsdecode(written.encode())  # File names are UTF-8, whatever the locale.
    for spelling in name, name.strip("\"'").replace("\\", "/"):
        for path in Path(spelling), file.parent / spelling:
            if os.path.isfile(path):  # noqa: PTH113  Path.is_file raises for too long a name.
                return path
    raise InputError(
        f"{file}, line {line}: there is no file {written[:300]!r}, here or in "
        f"{file.parent.absolute()}; correct the path, or work in the folder that it starts from"
    )


def list_lines(file: Path) -> list[tuple[int, str]]:
    """The number and text of each line in a list of pictures."""
    return text_files.lines(text_files.read(file, "a list of pictures", 200 << 20))


def in_list(file: Path) -> list[tuple[int, str, Path]]:
    """Each line's number and text, and the picture that it names."""
    lines = [(number, line) for number, line in list_lines(file) if not line.startswith("#")]
    if not lines:
        raise InputError(f"{file} is empty; list the pictures in it, one to a line")
    return [(number, line, listed_file(line, file, number)) for number, line in lines]


def expand_folders_and_lists(inputs: Sequence[Path]) -> list[Path]:
    """As `expand_folders`, and the pictures in those paths that are lists of them."""
    paths = []
    for path in inputs:
        is_list = path.suffix.lower() in LIST_SUFFIXES and not path.is_dir()
        paths += [picture for _, _, picture in in_list(path)] if is_list else expand_folders([path])
    return paths


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as picture:
            yield picture
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist; check the path") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is too large to decode safely; shrink it. {error}") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(
            f"cannot read {path} as a picture ({cause}); remove it, or save it as JPEG or PNG"
        ) from error


def spread(paths: Sequence[Path], most: int = 128) -> Sequence[Path]:
    """Up to `most` of the paths, evenly spaced."""
    return paths[:: math.ceil(len(paths) / most) or 1]


def common_shape(paths: Sequence[Path], side: int) -> ImageShape:
    """The pictures' own shape if they agree on one within `side`, and otherwise a square."""
    sizes, colour = [], False
    for path in spread(paths):
        with _opened(path) as picture:
            colour |= Image.getmodebase(picture.mode) != "L" or picture.mode == "P"
            small = max(picture.size) <= side
            sizes.append(ImageOps.exif_transpose(picture).size if small else picture.size)
    width, height = sizes[0]
    if len(set(sizes)) > 1 or max(width, height) > side:
        width = height = min(side, statistics.median_high(map(min, sizes)))
    return 3 if colour else 1, height, width


def upright_size(path: Path) -> tuple[int, int]:
    """The width and height that `upright` gives."""
    with _opened(path) as picture:
        if picture.format == "TIFF":  # Pillow turns these itself.
            return ImageOps.exif_transpose(picture).size
        is_on_its_side = picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (picture.height, picture.width) if is_on_its_side else picture.size


def upright(path: Path, mode: str = "RGB", side: int | None = None) -> Image.Image:
    """The picture, turned by its EXIF tag and laid over white. A JPEG may shrink to `side`."""
    with _opened(path) as picture:
        if side:
            picture.draft(None, (side, side))
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode.startswith("I"):  # Pillow would clip 16 bits, not scale them.
            picture = Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
        if picture.mode == "F":
            if not 0 <= (values := np.asarray(picture)).min() <= values.max() <= 1:
                raise ValueError("its values are floats outside 0 to 1")
            picture = Image.fromarray(np.rint(values * 255).astype(np.uint8))
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return picture.convert(mode)


def _resize_and_crop(picture: Image.Image, shape: ImageShape) -> Array:
    channels, height, width = shape
    if picture.size != (width, height):
        picture = ImageOps.fit(picture, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(picture).reshape(height, width, channels)


def decode(path: Path, shape: ImageShape) -> Array:
    """A picture's pixels: upright, scaled to cover `shape`, and cropped at the centre."""
    return _resize_and_crop(upright(path, MODES[shape[0]], 2 * max(shape[1:])), shape)


def rescaled(images: Images, shape: ImageShape) -> Images:
    """The images, scaled and cropped to `shape` as picture files are."""
    if images.shape == shape:
        return images
    pixels = np.asarray(images.pixels)

    def rescale(number: int) -> Array:
        picture = Image.fromarray(
            pixels[number, ..., 0] if images.shape[0] == 1 else pixels[number]
        )
        return _resize_and_crop(picture.convert(MODES[shape[0]]), shape)

    scaled = Stream(np.arange(len(pixels)), rescale, (*shape[1:], shape[0]))
    return replace(images, pixels=scaled.kept_if_small())


def stream(paths: Sequence[Path], shape: ImageShape) -> Stream:
    names = np.array([str(path) for path in paths], object)  # A Path takes five times the memory.
    return Stream(names, lambda name: decode(Path(name), shape), (*shape[1:], shape[0]))


def labelled(
    paths: Sequence[Path],
    labels: ArrayLike,
    classes: Sequence[str],
    shape: ImageShape | int,
    origin: str,
) -> Images:
    """The files as `Images`. `shape` is that of the result, or its longest side."""
    if isinstance(shape, int):
        shape = common_shape(paths, shape)
    return Images(stream(paths, shape).kept_if_small(), np.asarray(labels), classes, origin)
