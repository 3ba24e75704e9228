"""COCO's annotations: one JSON file of `images`, `categories` and `annotations` in pixels."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from tilegrad._errors import InputError
from tilegrad.data._boxes.annotations import (
    Annotations,
    Box,
    Classes,
    assemble,
    class_name,
    labelled_size,
    number,
)
from tilegrad.data._text import text_files

SUFFIX = ".json"
_MOST_BYTES = 1 << 30

Record = Mapping[str, Any]


def _parse(file: Path) -> Any:
    text = text_files.read(file, "COCO's annotations", _MOST_BYTES)
    try:
        return json.loads(text.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON ({error}); correct it, or export it again") from error


def _records(content: Any, key: str, fields: Sequence[str], file: Path) -> list[Record]:
    """The list called `key`, each of whose entries must have the `fields`."""
    if not isinstance(content, dict) or not isinstance(records := content.get(key), list):
        raise InputError(f"{file} has no list of {key!r}; export the boxes in COCO's format")
    for position, record in enumerate(records, 1):
        for field in fields:
            if not isinstance(record, dict) or record.get(field) is None:
                raise InputError(
                    f"{file}: entry {position} of {key!r} has no {field!r}; "
                    "export the boxes in COCO's format"
                )
    return records


def _by_id(records: Sequence[Record], key: str, file: Path) -> dict[str, Record]:
    found: dict[str, Record] = {}
    for record in records:
        if found.setdefault(str(record["id"]), record) is not record:
            raise InputError(f"{file}: two {key} have the id {record['id']}; give each its own")
    return found


def _names(categories: Mapping[str, Record], used: set[str], file: Path) -> dict[str, str]:
    """The classes by id, in order. Roboflow adds their parent, with id 0, which is left out."""
    ids = sorted(categories, key=lambda x: number(x, str(file), "a category's id"))
    if "0" in categories and "0" not in used:
        parents = {str(x.get("supercategory")) for key, x in categories.items() if key != "0"}
        if parents == {str(categories["0"]["name"])}:
            ids.remove("0")
    return {each: class_name(str(categories[each]["name"])) for each in ids}


def _picture(name: str, file: Path) -> Path:
    """A picture beside the file, or in a folder like `images` or `val2017` there or one up."""
    written, part = PurePosixPath(name.replace("\\", "/")), file.stem.rpartition("_")[2]
    folders = "", part, f"images/{part}", "images", "JPEGImages", "data"
    for spelling in written, written.name:
        for root in file.parent, file.absolute().parent.parent:
            for folder in folders:
                if (path := root / folder / spelling).is_file():
                    return path
    raise InputError(
        f"{file} lists the picture {name[:200]!r}, which is missing; put the pictures beside it, "
        f"or in a folder called images or {part}"
    )


def read(file: Path, wanted: Classes) -> Annotations:
    content = _parse(file)
    images = _by_id(_records(content, "images", ("id", "file_name"), file), "images", file)
    categories = _by_id(_records(content, "categories", ("id", "name"), file), "categories", file)
    objects = _records(content, "annotations", ("image_id", "category_id", "bbox"), file)
    names = _names(categories, {str(each["category_id"]) for each in objects}, file)
    paths = {key: _picture(str(image["file_name"]), file) for key, image in images.items()}
    sizes = {
        key: labelled_size(paths[key], x.get("width"), x.get("height"), f"{file}, image {key}")
        for key, x in images.items()
    }
    boxes: dict[str, list[Box]] = {key: [] for key in images}
    for position, each in enumerate(objects, 1):
        which = f"with id {each['id']}" if "id" in each else f"number {position}"
        place = f"{file}, annotation {which}"
        image, category = str(each["image_id"]), str(each["category_id"])
        if image not in images:
            raise InputError(f"{place}: no image has the id {image}; add it to 'images'")
        if category not in names:
            raise InputError(f"{place}: no category has the id {category}; add it to 'categories'")
        if not isinstance(each["bbox"], list) or len(each["bbox"]) != 4:
            raise InputError(f"{place}: bbox must be [left, top, width, height]; correct it")
        left, top, width, height = (number(x, place, "a value of bbox") for x in each["bbox"])
        corners = left, top, left + width, top + height
        box = Box.from_pixels(place, names[category], corners, sizes[image])
        boxes[image].append(box._replace(crowd=each.get("iscrowd") in (1, "1")))
    return assemble([*paths.values()], [*boxes.values()], [*names.values()], wanted, str(file))
