"""Results go to standard output and all else to standard error. No text is ever read as markup."""

import json
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tilegrad._training.scores import Score

results = Console(markup=False, emoji=False, highlight=False)
messages = Console(markup=False, emoji=False, highlight=False, stderr=True)


def plain(text: str, style: str = "") -> Text:
    """File names may hold control characters, and bytes that are not text."""
    return Text("".join(x if x.isprintable() or x == "\n" else ascii(x)[1:-1] for x in text), style)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def merit(score: Score) -> tuple[str, str]:
    """The name of the figure that people go by, and its value."""
    if score.accuracy is None:
        return "RMSE", f"{score.rmse:.5g}"
    return "Accuracy", f"{score.accuracy:.2%}"


def note(text: str, style: str = "") -> None:
    messages.print(plain(text, style), soft_wrap=True)


def say(text: str) -> None:
    results.print(plain(text), soft_wrap=True)


def say_json(value: object) -> None:
    print(json.dumps(value))


def say_table(left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Columns with the headings `left` hold text, and those with `right` hold numbers."""
    columns = [Column(heading, overflow="fold") for heading in left]
    columns += [Column(heading, justify="right", no_wrap=True) for heading in right]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(plain, row))
    (results if results.is_terminal else Console(width=1 << 16)).print(table, crop=False)
