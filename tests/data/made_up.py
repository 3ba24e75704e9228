"""Small data sets that tests write for themselves."""

import gzip
import struct
from pathlib import Path

import numpy as np
from PIL import Image

from tilegrad.data import Images

TABLES = Path(__file__).parents[1] / "fixtures" / "tables"
COLOURS = {"blue": (30, 40, 220), "green": (30, 200, 40), "red": (220, 30, 30)}


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, prefix, pixels, labels, *, packed=False):
    folder.mkdir(exist_ok=True)
    for kind, array in ("images-idx3", pixels), ("labels-idx1", labels):
        content = idx_bytes(np.asarray(array, np.uint8))
        path = folder / f"{prefix}-{kind}-ubyte{'.gz' * packed}"
        path.write_bytes(gzip.compress(content) if packed else content)


def noisy(colour, random, size=(6, 6)):
    noise = random.integers(-25, 26, (*size, 3))
    return (noise + colour).astype(np.uint8)


def write_classes(folder, count, colours=COLOURS, size=(6, 6)):
    """`count` noisy squares of each colour, in a folder with its name."""
    random = np.random.default_rng(count)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            Image.fromarray(noisy(colour, random, size)).save(folder / name / f"{number}.png")
    return folder


def colour_images(count, size=(6, 6)):
    random, labels = np.random.default_rng(count), np.arange(count) % len(COLOURS)
    colours = list(COLOURS.values())
    pixels = np.stack([noisy(colours[label], random, size) for label in labels])
    return Images(pixels, labels, list(COLOURS))


def write_listing(folder, labels):
    """A Darknet .data file in the working directory, which trains and validates on `folder`."""
    Path("train.list").write_text("".join(f"{path}\n" for path in sorted(folder.glob("*/*.png"))))
    Path("labels.txt").write_text("\n".join(labels) + "\n")
    (listing := Path("set.data")).write_text(
        f"classes = {len(labels)}\ntrain = train.list\nvalid = train.list\nlabels = labels.txt\n"
        "backup = .\ntop = 1\n"
    )
    return listing
