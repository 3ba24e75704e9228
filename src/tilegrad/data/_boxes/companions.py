"""Finds the files that go with pictures: each one's labels, and the names of the classes."""

from pathlib import Path

from tilegrad.data._text import text_files

PICTURE_FOLDERS = ("images", "jpegimages")
_LABEL_FOLDERS = ("labels", "Labels", "Annotations", "annotations")
_NAME_LISTS = ("classes.txt", "_darknet.labels", "labels.txt", "label_list.txt")


def label_file(picture: Path, suffix: str) -> Path | None:
    """The file with the picture's name and this suffix.

    It is in the folder of labels that stands beside the last `images` or `JPEGImages` in the
    picture's path, or else beside the picture.
    """
    for path in picture, picture.absolute():
        parts = path.parent.parts
        places = [n for n, part in enumerate(parts) if part.lower() in PICTURE_FOLDERS][-1:]
        folders = [Path(*parts[:n], x, *parts[n + 1 :]) for n in places for x in _LABEL_FOLDERS]
        for folder in *folders, path.parent:
            for ending in suffix, suffix.upper():
                if (file := folder / (path.stem + ending)).is_file():
                    return file
    return None


def class_names(*folders: Path) -> list[str] | None:
    """The names in the first list of classes that one of these folders holds."""
    for folder in folders:
        files = [folder / name for name in _NAME_LISTS if (folder / name).is_file()]
        named = [x for x in folder.glob("*.names") if not x.name.startswith(".")]
        if files or len(named) == 1:
            return text_files.names((files or named)[0])
    return None
