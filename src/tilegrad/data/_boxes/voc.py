"""Pascal VOC's annotations: an XML file for each picture, with named classes and pixels."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from tilegrad._errors import InputError, listed
from tilegrad.data._boxes.annotations import (
    Annotations,
    Box,
    Classes,
    assemble,
    class_name,
    labelled_size,
    number,
)
from tilegrad.data._boxes.companions import label_file
from tilegrad.data._images import pictures
from tilegrad.data._text import text_files

SUFFIX = ".xml"
_MOST_BYTES = 16 << 20
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def _parse(file: Path) -> Element:
    """The root element. Every element has its line's number as the attribute `line`."""
    text = text_files.read(file, "a VOC annotation", _MOST_BYTES).lstrip("\ufeff")
    blank_lines = text[: len(text) - len(text.lstrip())].count("\n")
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler = lambda tag, _: builder.start(
        tag, {"line": str(parser.CurrentLineNumber + blank_lines)}
    )
    parser.EndElementHandler, parser.CharacterDataHandler = builder.end, builder.data
    try:
        parser.Parse(text.lstrip(), True)
    except expat.ExpatError as error:
        raise InputError(
            f"{file}, line {error.lineno + blank_lines}: this is not XML "
            f"({expat.ErrorString(error.code)}); correct it, or export it again"
        ) from error
    if (root := builder.close()).tag != "annotation":
        raise InputError(f"{file} begins with <{root.tag}>, not <annotation>; export it as VOC")
    return root


def _text(element: Element, path: str) -> str | None:
    return element.findtext(path, "").strip() or None


def _boxes(picture: Path, file: Path) -> list[Box]:
    root, boxes = _parse(file), []
    size = labelled_size(picture, _text(root, "size/width"), _text(root, "size/height"), str(file))
    for each in root.findall("object"):
        place = f"{file}, line {each.get('line')}"
        if (name := _text(each, "name")) is None:
            raise InputError(f"{place}: the object has no <name>; give it its class")
        corners = [number(_text(each, f"bndbox/{x}"), place, f"<{x}>") for x in _CORNERS]
        is_difficult = (_text(each, "difficult") or "").lower() in ("1", "true")
        box = Box.from_pixels(place, class_name(name), corners, size)
        boxes.append(box._replace(ignored=is_difficult))
    return boxes


def image_set(file: Path, folder: Path) -> list[Path]:
    """The pictures in `folder` that a list in ImageSets names, without their endings."""
    by_name = {name: path for path in pictures.find(folder) for name in (path.stem, path.name)}
    paths = []
    for line, name in pictures.list_lines(file):
        if (path := by_name.get(name) or by_name.get(name.split()[0])) is None:
            raise InputError(
                f"{file}, line {line}: {folder} has no picture {name[:60]!r}; correct the list"
            )
        paths.append(path)
    if not paths:
        raise InputError(f"{file} is empty; list the pictures in it, one to a line")
    return paths


def read(
    paths: Sequence[Path], names: Sequence[str] | None, wanted: Classes, origin: str
) -> Annotations:
    """The pictures' boxes. Without the data's own `names`, classes are in alphabetical order."""
    boxes = [_boxes(x, file) if (file := label_file(x, SUFFIX)) else [] for x in paths]
    if names is None:
        names = sorted({box.label for in_picture in boxes for box in in_picture})
        if isinstance(wanted, int) and wanted > 1 and names:
            raise InputError(
                f"{origin} does not say how the network numbers {listed(names)}; "
                "give --names with its classes in order"
            )
    return assemble(paths, boxes, names, wanted, origin)
