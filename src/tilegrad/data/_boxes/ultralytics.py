"""The data.yaml of Ultralytics and Roboflow, which names the classes and the pictures' folders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilegrad._errors import InputError, listed
from tilegrad.data._boxes.annotations import class_name
from tilegrad.data._images import pictures
from tilegrad.data._text import text_files

SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Description:
    file: Path
    entries: dict[str, Any]

    def _has(self, key: str) -> bool:
        return self.entries.get(key) not in (None, "", "null", "~", [])

    def first(self, *keys: str) -> str | None:
        """The first of these keys that has a value."""
        return next(filter(self._has, keys), None)

    def names(self) -> list[str] | None:
        if not self._has("names"):
            return None
        if isinstance(names := self.entries["names"], dict):
            names = [names.get(str(number)) for number in range(len(names))]
        if not isinstance(names, list) or not all(isinstance(x, str) and x for x in names):
            raise InputError(
                f"{self.file}: names must list the classes, like [cat, dog], or number them from 0"
            )
        if self._has("nc") and self.entries["nc"] != str(len(names)):
            raise InputError(
                f"{self.file}: nc is not {len(names)}, the number of names in {listed(names)}; "
                "make them agree"
            )
        return list(map(class_name, names))

    def _find(self, key: str, written: str) -> Path:
        """The existing path for an entry. Roboflow writes ../train for a folder beside the file."""
        here, given = self.file.parent, self.entries.get("path")
        top = Path(given.replace("\\", "/")) if isinstance(given, str) else Path()
        written = written.replace("\\", "/")
        paths = [here / top / written, here / written.removeprefix("../"), top / written]
        for path in paths:
            if path.exists():
                return path
        raise InputError(
            f"{self.file}: {key} names {written[:200]!r}, but there is no {paths[0]}; "
            "correct it, starting from this file's folder"
        )

    def pictures(self, key: str) -> list[Path]:
        """The pictures of a part. It is a folder, a list of pictures, or several of those."""
        given = self.entries[key]
        sources = given if isinstance(given, list) else [given]
        if not all(isinstance(each, str) for each in sources):
            raise InputError(f"{self.file}: {key} must be a folder or a list of pictures")
        return pictures.expand_folders_and_lists([self._find(key, each) for each in sources])


def describe(file: Path) -> Description:
    import yaml

    text = text_files.read(file, "a data.yaml", 4 << 20)
    try:  # This loader makes only strings, lists and dicts, so a class called `no` stays a name.
        entries = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{file}, line {mark.line + 1}" if mark else file
        cause = getattr(error, "problem", None) or type(error).__name__
        raise InputError(f"{place}: this is not YAML ({cause}); correct it") from error
    return Description(file, entries if isinstance(entries, dict) else {})
