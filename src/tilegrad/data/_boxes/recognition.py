"""Tells boxes from the data of other tasks, without reading much."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from tilegrad._errors import InputError
from tilegrad.data._boxes import coco, ultralytics, voc, yolo
from tilegrad.data._boxes.companions import PICTURE_FOLDERS, label_file
from tilegrad.data._images import pictures
from tilegrad.data._images.formats import darknet
from tilegrad.data._images.formats.folders import TRAINING, is_called, subfolders

_SURVEYED = 200


def _any_has_labels(paths: Iterable[Path]) -> bool:
    chosen = pictures.spread(list(paths), _SURVEYED)
    return any(label_file(path, suffix) for path in chosen for suffix in (yolo.SUFFIX, voc.SUFFIX))


def _file_holds_boxes(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix == coco.SUFFIX:
        return b'"bbox"' in path.read_bytes()
    with contextlib.suppress(InputError):
        if suffix == darknet.SUFFIX:
            settings = darknet.Settings(path)
            listing = None if settings.value("labels") else settings.file("train")
            return bool(listing and _any_has_labels(x for _, _, x in pictures.in_list(listing)))
        if suffix in pictures.LIST_SUFFIXES:
            is_image_set = path.absolute().parent.parent.name == "ImageSets"
            return is_image_set or _any_has_labels(x for _, _, x in pictures.in_list(path))
    return suffix in ultralytics.SUFFIXES


def _describes_boxes(file: Path) -> bool:
    """Whether a file in a folder of data describes boxes. It may be there for another reason."""
    if (suffix := file.suffix.lower()) in ultralytics.SUFFIXES:
        with contextlib.suppress(InputError):
            described = ultralytics.describe(file)
            return bool(described.first("names") and described.first(*TRAINING))
        return False
    if suffix == voc.SUFFIX:
        return file.parent.name.lower() == "annotations"
    return suffix in (coco.SUFFIX, darknet.SUFFIX) and _file_holds_boxes(file)


def holds_boxes(source: str | Path) -> bool:
    """Whether the path holds a detector's data. A folder of class folders never does."""
    if not (path := Path(source).expanduser()).is_dir():
        return path.is_file() and _file_holds_boxes(path)
    files = sorted(x for x in path.iterdir() if not pictures.is_hidden(x.name) and x.is_file())
    if _any_has_labels(x for x in files if pictures.is_picture(x.name)):
        return True
    named = *PICTURE_FOLDERS, "annotations"
    inner = (x for x in subfolders(path) if x.name.lower() in named or is_called(x, TRAINING))
    return any(map(_describes_boxes, files)) or any(map(holds_boxes, inner))
