"""From a table and the user's options to training and validation rows, and their encoding."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilegrad._errors import InputError, listed
from tilegrad.data._samples import held_out
from tilegrad.data._tables import column_types, dates, numbers
from tilegrad.data._tables.column_types import ColumnType
from tilegrad.data._tables.columns import Column, Table, find_name
from tilegrad.data._tables.encoding import Encoding, vocabulary_of
from tilegrad.data._tables.features import Category, Date, Feature, Number, Words
from tilegrad.data._tables.labels import classes_of, labelled, labels_of
from tilegrad.data._tables.rows import LABEL, TEXT, Rows, encode

_FORMAT_1_ID = re.compile(r"(?i:id|index|rowid|rownames|unnamed: \d+|.*[ _]id)|.*[a-z]I[dD]")
_FULL_WIDTH_MARK = re.compile("[\uff0d\uff0e]")


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """`label` is the column to predict, and None for lines of text. `classify` takes numbers there
    for classes. An `encoding` is that of trained weights.

    With `sequences`, columns of text become tokens, and without it a bag of words. Left open, they
    become tokens if there is nothing else to learn from, or if they hold more than short names.

    `format_1` gives the samples and inputs that a checkpoint of that format had, to resume it.
    """

    label: str | None = None
    classify: bool = False
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    fine_labels: bool = False
    sequences: bool | None = None
    embedding_width: int = Encoding.embedding_width
    encoding: Encoding | None = None
    format_1: bool = False


@dataclass(frozen=True)
class Selection:
    """The rows of a table that have a `label`, and the columns that may serve as `inputs`."""

    table: Table
    label: str
    classify: bool
    inputs: Sequence[str]
    categorical: Sequence[str]

    def uses(self, classes: Sequence[str], of_inputs: Mapping[str, str]) -> dict[str, str]:
        """What becomes of every column, in words and in the table's order."""
        label = f"the label, {len(classes):,} classes" if classes else "the label, a value"
        known = {**of_inputs, self.label: label}
        return {name: known.get(name, "left out: --ignore") for name in self.table.columns}


def _columns_named(table: Table, options: Sequence[str]) -> list[str]:
    """The columns that options name. An option may list several, with commas between them."""
    names = []
    for option in options:
        parts = [option] if find_name(option, table.columns) else option.split(",")
        names += [table.chosen(part.strip()) for part in parts]
    return names


def select(table: Table, reading: TableOptions) -> Selection:
    """Applies --label, --ignore and --categorical."""
    label = LABEL if reading.label is None else table.chosen(reading.label)
    ignored, categorical = (_columns_named(table, x) for x in (reading.ignore, reading.categorical))
    if both := [name for name in ignored if name == label or name in categorical]:
        option = "--label" if both[0] == label else "--categorical"
        raise InputError(f"{both[0]!r} is given to --ignore and to {option}; give it to only one")
    for name in () if reading.format_1 else list(table.with_markers):
        if name in categorical and not numbers.is_numeric(table[name]):
            table = table.keeping(name, table.as_written(name).values)
        else:
            table = table.keeping(name, column_types.false_missing_markers(table, name))
    classify = reading.classify or reading.label is None or label in categorical
    inputs = [name for name in table.columns if name != label and name not in ignored]
    return Selection(labelled(table, label), label, classify, inputs, categorical)


def _format_1_type(column: Column) -> ColumnType:
    if numbers.mostly(column, lambda x: numbers.is_number(x) and not _FULL_WIDTH_MARK.search(x)):
        return ColumnType.NUMBER
    return ColumnType.TEXT if column_types.is_text(column) else ColumnType.CATEGORY


def _format_1_identifiers(train: Table, names: Iterable[str]) -> list[str]:
    return [x for x in names if _FORMAT_1_ID.fullmatch(x) and len(train[x].values) == len(train)]


def _types(chosen: Selection, train: Table, reading: TableOptions) -> dict[str, ColumnType]:
    """Each input's type. It is inferred from all rows, so it does not depend on the split."""
    if reading.label is None:
        return {TEXT: ColumnType.TEXT}
    if reading.format_1:
        return {name: _format_1_type(train[name]) for name in chosen.inputs}
    types = {}
    for name in chosen.inputs:
        if all(map(numbers.is_blank, train[name].values)):
            types[name] = ColumnType.EMPTY
        elif name in chosen.categorical:
            types[name] = ColumnType.CATEGORY
        else:
            types[name] = column_types.infer(chosen.table, name)
    return types


def _is_prose(column: Column) -> bool:
    return bool(np.mean([len(value.split()) for value in column.values[:1000]]) >= 5)


def _sequence_columns(
    chosen: Selection, train: Table, types: Mapping[str, ColumnType], sequences: bool | None
) -> list[str]:
    """The columns that become tokens. If those are asked for, categories of words may serve."""
    texts = [name for name, kind in types.items() if kind is ColumnType.TEXT]
    if sequences is None:
        sequences = len(texts) == len(types) or any(_is_prose(train[name]) for name in texts)
    if not sequences:
        return []
    return texts or [
        name
        for name, kind in types.items()
        if kind is ColumnType.CATEGORY
        and name not in chosen.categorical
        and not numbers.is_numeric(train[name])
    ]


def _feature(whole: Table, train: Table, name: str, kind: ColumnType) -> Feature | None:
    """The column's feature, measured on `train`. None if there is nothing to learn from it."""
    match kind:
        case ColumnType.NUMBER:
            return Number.measure(train, name, numbers.unit_of(whole[name]))
        case ColumnType.DATE:
            return Date.measure(train, name, dates.order_of(whole, name))
        case ColumnType.CATEGORY | ColumnType.TEXT:
            feature = (Words if kind is ColumnType.TEXT else Category).measure(train, name)
            return feature if any(feature.values) else None
    return None


def _measure(
    chosen: Selection, train: Table, reading: TableOptions
) -> tuple[Encoding, dict[str, str]]:
    """An encoding of the inputs, and the reason for each column that it leaves out."""
    types = _types(chosen, train, reading)
    sequences = True if reading.label is None else reading.sequences
    texts = _sequence_columns(chosen, train, types, sequences)
    if reading.format_1:  # An identifier could become tokens, and was left out only otherwise.
        types |= dict.fromkeys(_format_1_identifiers(train, types), ColumnType.IDENTIFIER)
    found = {
        x: _feature(chosen.table, train, x, kind) for x, kind in types.items() if x not in texts
    }
    features = tuple(filter(None, found.values()))
    if not (features or texts):
        raise InputError(
            f"{train.origin} has nothing to learn {chosen.label!r} from; "
            "add columns of numbers, of dates, of categories that recur, or of text"
        )
    reasons = {ColumnType.EMPTY: "empty", ColumnType.IDENTIFIER: "an identifier"}
    unused = {x: reasons.get(types[x], "no value recurs") for x in found if not found[x]}
    if unused:
        warnings.warn(
            f"{train.origin}: leaving out the columns that are empty or only tell the rows "
            f"apart: {listed(unused)}",
            stacklevel=2,
        )
    counters = (x.name for x in features if isinstance(x, Number) and len(features) > 1)
    if suspects := [name for name in counters if column_types.counts_rows(chosen.table[name])]:
        warnings.warn(
            f"{train.origin}: {suspects[0]!r} goes up by one from row to row; "
            "if it only numbers them, give it to --ignore",
            stacklevel=2,
        )
    vocabulary = vocabulary_of(train, texts)
    return Encoding(None, features, tuple(texts), vocabulary, reading.embedding_width), unused


def _check_fits(encoding: Encoding, chosen: Selection) -> None:
    """Raises if the options ask for other inputs than trained weights have."""
    if find_name(chosen.label, encoding.names):
        raise InputError(
            f"the weights read {chosen.label!r} as an input, so they cannot learn to predict it; "
            "leave out --weights"
        )
    categories = [x.name for x in encoding.features if isinstance(x, Category)]
    for given in encoding.names:
        name = chosen.table.name_of(given)
        if name not in chosen.inputs or (name in chosen.categorical and given not in categories):
            raise InputError(
                f"the weights read {name!r} as they did in training; leave out --weights, or do "
                "not give the column to --ignore or --categorical"
            )


def _use(feature: Feature) -> str:
    match feature:
        case Number():
            use = f"numbers in {feature.unit}" if feature.unit else "numbers"
            return f"{use}, some missing" if feature.gaps else use
        case Category():
            return f"categories, {feature.width:,} that recur"
        case Words():
            return f"a bag of {feature.width:,} words"
        case Date():
            return f"dates, as {', '.join(['days', *feature.cycles])}"


def prepare(
    chosen: Selection, valid: Table | None, reading: TableOptions, seed: int
) -> tuple[Rows, Rows]:
    """Training and validation rows, with an encoding that is measured on the first alone."""
    train, label = chosen.table, chosen.label
    classes = classes_of(train, label, chosen.classify)
    if valid is None:
        held, words = held_out(labels_of(train, label, classes), seed, train.origin)
        train, valid = train.subset(~held), train.subset(held, words)
    if encoding := reading.encoding:
        _check_fits(encoding, chosen)
        unused = dict.fromkeys(chosen.inputs, "the weights do not read it")
    else:
        encoding, unused = _measure(chosen, train, reading)
    encoding = replace(
        encoding,
        label=None if reading.label is None else label,
        scale=None if classes else Number.measure(train, label),
        fine_labels=reading.fine_labels,
        column_count=len(train.columns) if train.positional else None,
    )
    rows = encode(train, encoding, classes)
    if reading.label is not None:
        uses = {name: f"left out: {reason}" for name, reason in unused.items()}
        uses |= {train.name_of(feature.name): _use(feature) for feature in encoding.features}
        text = f"text, with {len(encoding.vocabulary):,} different words"
        uses |= dict.fromkeys(map(train.name_of, encoding.texts), text)
        rows = replace(rows, _column_uses=chosen.uses(classes, uses))
    return rows, encode(valid, encoding, classes)
