"""One small set of boxes, written in each of the forms that people have."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

NAMES = ["dog", "cat"]
SIZE = WIDTH, HEIGHT = 40, 20
PARTS = {
    "train": {"a": [(1, 0, 0, 10, 10)], "b": [(0, 10, 5, 30, 15), (1, 5, 5, 25, 10)]},
    "val": {"c": [(0, 20, 0, 40, 10), (1, 4, 2, 12, 18)], "d": []},
}
"""Each picture's objects: the class, and left, top, right and bottom in pixels."""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def picture(path, size=SIZE, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size).save(path, **options)


def shares(left, top, right, bottom):
    centre = (left + right) / 2 / WIDTH, (top + bottom) / 2 / HEIGHT
    return [*centre, (right - left) / WIDTH, (bottom - top) / HEIGHT]


def _labelled(images, labels, suffix=".txt"):
    """`images` and `labels` are folders, in which {} stands for the part."""
    for part, pictures in PARTS.items():
        for name, objects in pictures.items():
            picture(f"{images.format(part)}/{name}.jpg")
            if objects:
                text = _xml(objects) if suffix == ".xml" else _lines(objects)
                write(f"{labels.format(part)}/{name}{suffix}", text)


def _lines(objects):
    return "".join(" ".join(map(str, [label, *shares(*box)])) + "\n" for label, *box in objects)


def _xml(objects):
    lines = [f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"]
    for label, *box in objects:
        corners = zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        inside = "".join(f"<{tag}>{value}</{tag}>" for tag, value in corners)
        lines.append(f"<object><name>{NAMES[label]}</name><bndbox>{inside}</bndbox></object>")
    return "\n".join([*lines, "</annotation>\n"])


def _json(part, categories=()):
    objects = [(n, x) for n, each in enumerate(PARTS[part].values()) for x in each]
    return json.dumps(
        {
            "images": [
                {"id": n, "file_name": f"{name}.jpg", "width": WIDTH, "height": HEIGHT}
                for n, name in enumerate(PARTS[part])
            ],
            "categories": [
                *categories,
                {"id": 12, "name": "cat", "supercategory": "pets"},
                {"id": 3, "name": "dog", "supercategory": "pets"},
            ],
            "annotations": [
                {"id": n, "image_id": image, "category_id": (3, 12)[label]}
                | {"bbox": [left, top, right - left, bottom - top]}
                for n, (image, (label, left, top, right, bottom)) in enumerate(objects, 7)
            ],
        }
    )


def darknet():
    _labelled("set/obj", "set/obj")
    for part, pictures in PARTS.items():
        write(f"set/{part}.txt", "".join(f"obj/{name}.jpg\n" for name in pictures))
    write("set/obj.names", "dog\ncat\n")
    write("set/obj.data", "classes = 2\ntrain = train.txt\nvalid = val.txt\nnames = obj.names\n")
    return "set/obj.data"


def folders():
    _labelled("set/images/{}", "set/labels/{}")
    write("set/classes.txt", "dog\ncat\n")
    return "set"


def ultralytics():
    _labelled("set/images/{}", "set/labels/{}")
    names = "names:\n  1: cat\n  0: dog\n"
    write("set/data.yaml", f"path: ../set\ntrain: images/train\nval: images/val\ntest:\n{names}")
    return "set/data.yaml"


def roboflow():
    _labelled("set/{}/images", "set/{}/labels")
    parts = "train: ../train/images\nval: ../val/images\n"
    write("set/data.yaml", f"{parts}nc: 2\nnames: ['dog', 'cat']\n")
    return "set"


def voc():
    _labelled("set/JPEGImages", "set/Annotations", ".xml")
    for part, pictures in PARTS.items():
        write(f"set/ImageSets/Main/{part}.txt", "\n".join(pictures))
    return "set"


def voc_beside_pictures():
    _labelled("set/{}", "set/{}", ".xml")
    return "set"


def coco():
    for part, pictures in PARTS.items():
        write(f"set/annotations/instances_{part}2017.json", _json(part))
        write(f"set/annotations/captions_{part}2017.json", "{}")
        for name in pictures:
            picture(f"set/{part}2017/{name}.jpg")
    return "set"


def roboflow_coco():
    for part, pictures in PARTS.items():
        write(f"set/{part}/_annotations.coco.json", _json(part, [{"id": 0, "name": "pets"}]))
        for name in pictures:
            picture(f"set/{part}/{name}.jpg")
    return "set"


ORDERED_FORMS = darknet, folders, ultralytics, roboflow, coco, roboflow_coco
FORMS = *ORDERED_FORMS, voc, voc_beside_pictures


def painted(folder, count, size=(32, 32)):
    """Black pictures with a red box in one half and a green one in the other."""
    random, (width, height) = np.random.default_rng(count), size
    write(Path(folder, "classes.txt"), "red\ngreen\n")
    for number in range(count):
        pixels, lines = np.zeros((height, width, 3), np.uint8), []
        for half, label in enumerate(random.permutation(2)):
            sides = random.integers(np.divide(size, 4), np.divide(size, 2))
            corner = random.integers((width // 2, height) - sides) + np.multiply(
                half, (width // 2, 0)
            )
            (left, top), (right, bottom) = corner, corner + sides
            pixels[top:bottom, left:right, label] = 255
            lines.append(" ".join(map(str, [label, *(corner + sides / 2) / size, *sides / size])))
        write(Path(folder, f"{number}.txt"), "\n".join(lines))
        Image.fromarray(pixels).save(Path(folder, f"{number}.png"))
    return folder
