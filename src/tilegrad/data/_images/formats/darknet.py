"""Darknet's .data files, which name lists of pictures whose paths hold their labels."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tilegrad._errors import InputError, listed
from tilegrad.data._images import pictures
from tilegrad.data._images.images import Images, ImageShape
from tilegrad.data._samples import positions
from tilegrad.data._text import text_files

SUFFIX = ".data"


@dataclass(frozen=True)
class ClassifierFiles:
    """A .data file's contents. `labels` are looked for in paths; `names` are their classes."""

    train: Path
    valid: Path | None
    labels: Sequence[str]
    names: Sequence[str]


class Settings:
    """The lines of a .data file, a classifier's or a detector's."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: dict[str, tuple[str, int]] = {}
        for number, line in text_files.lines(text_files.read(path, "a .data file", 1 << 20)):
            if line.startswith(("#", ";")):
                continue
            key, equals, value = re.split(r"\s[#;]", line)[0].partition("=")
            if not equals:
                raise InputError(
                    f"{path}, line {number}: write {line[:60]!r} as key = value, "
                    "or give --label if the file is a table"
                )
            self._entries.setdefault(key.strip().lower(), (value.strip(), number))

    def value(self, key: str) -> str | None:
        return self._entries[key][0] if key in self._entries else None

    def file(self, key: str) -> Path | None:
        if key not in self._entries:
            return None
        written, line = self._entries[key]
        return pictures.listed_file(written, self._path, line)

    def check_classes(self, names: Sequence[str], names_file: Path) -> None:
        if (stated := self.value("classes")) not in (None, str(len(names))):
            raise InputError(
                f"{self._path}, line {self._entries['classes'][1]}: classes is {stated!r}, but "
                f"{names_file} lists {len(names)}: {listed(names)}; make them agree"
            )


def describe(path: Path, *, may_guess: bool = False) -> ClassifierFiles:
    settings = Settings(path)
    file = settings.file
    train, labels_file = file("train"), file("labels") or file("names")
    if not train or not labels_file:
        missing = (
            "labels = FILE, a list of classes" if train else "train = FILE, a list of pictures"
        )
        raise InputError(f"{path} needs the line {missing}")
    names_file = file("names") or labels_file
    labels, names = (text_files.names(x, may_guess=may_guess) for x in (labels_file, names_file))
    if len(set(labels)) < len(labels):
        repeated = next(label for label in labels if labels.count(label) > 1)
        raise InputError(f"{labels_file} lists {repeated!r} twice; give each class its own label")
    if len(names) != len(labels):
        raise InputError(
            f"{names_file} has {len(names)} names for the {len(labels)} labels in {labels_file}; "
            "give each class one line in both"
        )
    settings.check_classes(labels, labels_file)
    return ClassifierFiles(train, file("valid"), labels, names)


class _Matcher:
    """Darknet looks for a label anywhere in the path, and so finds cat in classification/dog.

    Here whole words come before parts of words, and the end of the path before its beginning.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = set(labels)
        any_label = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
        edge = r"(?!(?<=[^\W\d_])[^\W\d_]|(?<=\d)\d)"  # Not between two letters or two digits.
        self._word = re.compile(f"{edge}({any_label}){edge}")
        self._start = re.compile(f"{edge}({any_label})")
        self._part = re.compile(any_label)

    def candidates(self, path: PurePosixPath, *, sorted_in_folders: bool) -> list[str]:
        name, folder = path.stem, path.parent.name
        if sorted_in_folders and folder in self._labels:
            return [folder]
        searches = [(self._word, name), (self._word, folder), (self._start, folder)]
        searches += [(self._part, name)]
        searches += [(self._start, each) for each in reversed(path.parts[:-2])]
        searches += [(self._word, str(path))]
        found = (pattern.findall(text) for pattern, text in searches)
        return sorted(set(next(filter(None, found), [])))


def _labelled(file: Path, lines: Sequence[tuple[int, str]], labels: Sequence[str]) -> list[int]:
    paths = [PurePosixPath(unicodedata.normalize("NFC", x).replace("\\", "/")) for _, x in lines]
    matcher, several_folders = _Matcher(labels), len({path.parent for path in paths}) > 1
    places, result = {label: place for place, label in enumerate(labels)}, []
    for (number, line), path in zip(lines, paths, strict=True):
        found = matcher.candidates(path, sorted_in_folders=several_folders)
        if len(found) != 1:
            problem = f"the labels {listed(found)}" if found else f"none of {listed(labels)}"
            raise InputError(
                f"{file}, line {number}: {line!r} holds {problem}; "
                "put one label in the name of the picture or of its folder"
            )
        result.append(places[found[0]])
    return result


def read(
    file: Path, listing: ClassifierFiles, shape: ImageShape | int, classes: Sequence[str] | None
) -> Images:
    """The pictures in a list. `shape` is that of the result, or its longest side."""
    entries = pictures.in_list(file)
    lines, paths = [(number, line) for number, line, _ in entries], [x for _, _, x in entries]
    labels = _labelled(file, lines, listing.labels)
    if classes is not None and list(classes) != list(listing.names):
        called = listing.labels if set(listing.labels) <= set(classes) else listing.names
        labels = positions(called, classes, file)[labels].tolist()
    return pictures.labelled(paths, labels, classes or listing.names, shape, str(file))
