"""Finds out which boxes a path holds, and which are for training and which held out."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from tilegrad._errors import InputError, listed
from tilegrad.data._boxes import coco, ultralytics, voc, yolo
from tilegrad.data._boxes.annotations import MOST_CLASSES, Annotations, Classes
from tilegrad.data._boxes.companions import PICTURE_FOLDERS, class_names, label_file
from tilegrad.data._images import pictures
from tilegrad.data._images.formats import darknet
from tilegrad.data._images.formats.folders import HELD_OUT, TRAINING, is_called, subfolders
from tilegrad.data._text import text_files

KINDS = (
    "a .data file, a data.yaml, COCO's JSON, or a folder of pictures with YOLO's or VOC's labels"
)

Reader = Callable[[Classes], Annotations]
_Source = TypeVar("_Source")


class BoxSplits(NamedTuple):
    """Readers of the part for training, and of that for scoring.

    Data that has only one part gives the same reader for both.
    """

    train: Reader
    held_out: Reader


def _splits(
    reader: Callable[[_Source], Reader], train: _Source | None, held_out: _Source | None, path: Path
) -> BoxSplits:
    if not (readers := [reader(each) for each in (train, held_out) if each is not None]):
        raise InputError(f"{path} names no pictures for training or validation; give {KINDS}")
    return BoxSplits(readers[0], readers[-1])


def _difficult(file: Path, count: int) -> list[Path | None]:
    """The label files of Darknet's `difficult` list, whose pictures need not exist."""
    lines = pictures.list_lines(file)
    if len(lines) != count:
        raise InputError(f"{file} has {len(lines)} lines; give it one for each of {count} pictures")
    paths = (Path(line.replace("\\", "/")) for _, line in lines)
    return [label_file(x, yolo.SUFFIX) or label_file(file.parent / x, yolo.SUFFIX) for x in paths]


def _from_darknet(path: Path) -> BoxSplits:
    settings = darknet.Settings(path)
    names: Sequence[str] | None = None
    if names_file := settings.file("names"):
        settings.check_classes(names := text_files.names(names_file), names_file)
    elif (count := settings.value("classes") or "").isdecimal() and len(count) < 9:
        names = list(map(str, range(min(int(count), MOST_CLASSES)))) or None

    def read(key: str, wanted: Classes) -> Annotations:
        file = settings.file(key)
        assert file is not None
        paths = [picture for _, _, picture in pictures.in_list(file)]
        difficult = settings.file("difficult") if key == "valid" else None
        own = names if names_file or not isinstance(wanted, Sequence) else None
        return yolo.read(
            paths, own, wanted, str(file), _difficult(difficult, len(paths)) if difficult else None
        )

    train, valid = (key if settings.value(key) else None for key in ("train", "valid"))
    return _splits(lambda key: partial(read, key), train, valid, path)


def _from_yaml(path: Path) -> BoxSplits:
    described = ultralytics.describe(path)

    def read(key: str, wanted: Classes) -> Annotations:
        return yolo.read(described.pictures(key), described.names(), wanted, f"{path} ({key})")

    train, held_out = described.first(*TRAINING), described.first(*HELD_OUT)
    return _splits(lambda key: partial(read, key), train, held_out, path)


def _labelled(source: Path, root: Path, wanted: Classes) -> Annotations:
    """A folder or list of pictures, each with a label file. `root` may hold the classes' names."""
    paths = pictures.expand_folders_and_lists([source])
    if any(file := label_file(path, yolo.SUFFIX) for path in paths) and file:
        return yolo.read(paths, class_names(file.parent, root), wanted, str(source))
    if any(file := label_file(path, voc.SUFFIX) for path in paths) and file:
        return voc.read(paths, class_names(file.parent, root), wanted, str(source))
    raise InputError(f"no picture in {source} has a .txt or .xml file of labels; give {KINDS}")


def _child(folder: Path, names: Sequence[str]) -> Path | None:
    """The subfolder with the first of these names, in any case, and with or without a year."""
    by_name = {x.name.lower().rstrip("0123456789"): x for x in subfolders(folder)}
    by_name |= {x.name.lower(): x for x in subfolders(folder)}
    return next((by_name[name] for name in names if name in by_name), None)


def _files(folder: Path, *suffixes: str) -> list[Path]:
    found = (x for x in folder.iterdir() if x.suffix.lower() in suffixes and x.is_file())
    return sorted(x for x in found if not pictures.is_hidden(x.name))


def _voc_reader(root: Path, image_set: Path | None) -> Reader:
    def read(wanted: Classes) -> Annotations:
        if (folder := _child(root, PICTURE_FOLDERS)) is None:
            raise InputError(f"{root} has no folder JPEGImages or images; put the pictures there")
        paths = voc.image_set(image_set, folder) if image_set else pictures.expand_folders([folder])
        return voc.read(paths, class_names(root), wanted, str(image_set or root))

    return read


def _from_voc(root: Path) -> BoxSplits:
    """The splits in ImageSets: `trainval` with `test`, or else `train` with `val`."""
    sets = {x.stem: x for x in root.glob("ImageSets/Main/*.txt") if x.stat().st_size}
    if {"trainval", "test"} <= sets.keys():
        return BoxSplits(_voc_reader(root, sets["trainval"]), _voc_reader(root, sets["test"]))
    train, held_out = sets.get("train"), sets.get("val") or sets.get("test")
    if train or held_out:
        return _splits(partial(_voc_reader, root), train, held_out, root)
    return BoxSplits(reader := _voc_reader(root, None), reader)


def _coco_files(folder: Path) -> list[Path]:
    """JSON files, less those of captions or key points, and those that go with one picture."""
    stems = {x.stem for x in folder.iterdir() if pictures.is_picture(x.name)}
    files = [x for x in _files(folder, coco.SUFFIX) if x.stem not in stems]
    return [x for x in files if is_called(x, ["instances", "coco"])] or files


def _from_coco(files: Sequence[Path], folder: Path) -> BoxSplits:
    def only(words: Sequence[str]) -> Path | None:
        found = next(filter(None, ([x for x in files if is_called(x, [w])] for w in words)), [])
        return found[0] if len(found) == 1 else None

    train, held_out = (files[0], None) if len(files) == 1 else (only(TRAINING), only(HELD_OUT))
    if len(files) > 1 and not (train and held_out):
        raise InputError(f"{folder} holds {listed(x.name for x in files)}; give one of those files")
    return _splits(lambda file: partial(coco.read, file), train, held_out, folder)


def _in_folder(folder: Path, root: Path) -> BoxSplits:
    for suffixes in ultralytics.SUFFIXES, (darknet.SUFFIX,):
        files = _files(folder, *suffixes)
        if len(files := [x for x in files if x.stem in ("data", "dataset")] or files) > 1:
            raise InputError(f"{folder} holds {listed(x.name for x in files)}; give one of those")
        if files:
            return locate(files[0])
    images, annotations = _child(folder, PICTURE_FOLDERS), _child(folder, ["annotations"])
    if annotations and _files(annotations, voc.SUFFIX):
        return _from_voc(folder)
    if annotations and (files := _coco_files(annotations)):
        return _from_coco(files, annotations)
    has_labels = _child(folder, ["labels"]) or any(
        label_file(x, suffix)
        for x in _files(folder, *pictures.SUFFIXES)
        for suffix in (yolo.SUFFIX, voc.SUFFIX)
    )
    if not has_labels and (files := _coco_files(folder)):
        return _from_coco(files, folder)
    for parent in filter(None, (images, folder)):
        train, held_out = _child(parent, TRAINING), _child(parent, HELD_OUT)
        if train or held_out:
            return _splits(lambda part: _in_folder(part, root).train, train, held_out, folder)
    return BoxSplits(reader := partial(_labelled, images or folder, root), reader)


def locate(source: str | Path) -> BoxSplits:
    path = Path(source).expanduser()
    suffix, above = path.suffix.lower(), path.absolute().parent
    if not path.exists():
        raise InputError(f"{path} does not exist; give {KINDS}")
    if path.is_dir():
        if path.name.lower() == "annotations" and not _files(path, *pictures.SUFFIXES):
            if _files(path, voc.SUFFIX):
                return _from_voc(path.parent)
            return _from_coco(_coco_files(path), path)
        return _in_folder(path, path)
    if suffix == darknet.SUFFIX:
        return _from_darknet(path)
    if suffix in ultralytics.SUFFIXES:
        return _from_yaml(path)
    if suffix == coco.SUFFIX:
        return _from_coco([path], path.parent)
    if suffix not in pictures.LIST_SUFFIXES:
        raise InputError(f"{path} holds no boxes that tilegrad reads; give {KINDS}")
    if above.parent.name == "ImageSets":
        return BoxSplits(reader := _voc_reader(above.parent.parent, path), reader)
    return BoxSplits(reader := partial(_labelled, path, path.parent), reader)
