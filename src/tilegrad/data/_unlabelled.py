"""Reads the inputs of `tilegrad predict`: pictures, tables and sentences without labels."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilegrad.data._images import pictures
from tilegrad.data._images.formats import picture_tables
from tilegrad.data._images.images import Images, ImageShape
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._samples import Samples
from tilegrad.data._sources import read_table
from tilegrad.data._tables import rows
from tilegrad.data._tables.columns import Table
from tilegrad.data._tables.encoding import Encoding
from tilegrad.data._tables.formats import table_files
from tilegrad.data._text import labelled_lines


class Unlabelled(NamedTuple):
    """`samples` whose labels are zeros, a name for each, and their `table` if they have one."""

    names: Sequence[str]
    table: Table | None
    samples: Samples


def _is_table(given: str) -> bool:
    return given.lower().endswith(table_files.SUFFIXES)


def _pictures(paths: Sequence[Path], table: Table | None, shape: ImageShape) -> Unlabelled:
    pixels = pictures.stream(paths, shape)
    return Unlabelled(pixels.keys.tolist(), table, Images(pixels, np.zeros(len(paths), int), [""]))


def _images(
    inputs: Sequence[str], shape: ImageShape, text_encoding: str | None
) -> Iterator[Unlabelled]:
    for are_tables, group in itertools.groupby(inputs, _is_table):
        paths = [Path(each).expanduser() for each in group]
        if not are_tables:
            yield _pictures(pictures.expand_folders(paths), None, shape)
            continue
        for path in paths:
            table = table_files.read(path, [], text_encoding)
            yield _pictures(picture_tables.paths_in(table), table, shape)


def _rows(
    inputs: Sequence[str], encoding: Encoding, text_encoding: str | None
) -> Iterator[Unlabelled]:
    """The rows of tables. A model of one text column also takes sentences, and files of them."""
    is_one_text = len(encoding.texts) == len(encoding.names) == 1
    for are_tables, group in itertools.groupby(inputs, lambda x: _is_table(x) or not is_one_text):
        if not are_tables:
            texts, table = labelled_lines.unlabelled(list(group), encoding.texts[0], text_encoding)
            yield Unlabelled(texts, table, rows.unlabelled(table, encoding))
            continue
        for given in group:
            table = read_table(Path(given).expanduser(), encoding, text_encoding)
            names = [f"{given}:{number}" for number in table.numbers]
            yield Unlabelled(names, table, rows.unlabelled(table, encoding))


def read(
    inputs: Sequence[str], preprocessing: Preprocessing | Encoding, text_encoding: str | None
) -> Iterator[Unlabelled]:
    """Each table, and each run of pictures or sentences, as a trained model expects it."""
    if isinstance(preprocessing, Encoding):
        return _rows(inputs, preprocessing, text_encoding)
    return _images(inputs, preprocessing.shape, text_encoding)
