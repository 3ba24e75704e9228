"""Results go to standard output and all else to standard error. No text is ever read as markup."""

import json
from collections.abc import Iterable, Sequence

import numpy as np
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tilegrad._training.metrics.scores import Score

messages = Console(markup=False, emoji=False, highlight=False, stderr=True)


def _printable(text: str) -> str:
    """Escape control characters and undecodable bytes, which file names may hold."""
    if text.isprintable():
        return text
    return "".join(x if x.isprintable() or x == "\n" else ascii(x)[1:-1] for x in text)


def rounded(value: float, digits: int) -> str:
    """The value to `digits` significant digits, without an exponent."""
    return np.format_float_positional(value, digits, fractional=False, trim="-")


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def main_metric(score: Score) -> tuple[str, str]:
    """The name and value of the accuracy or, for a regression, of the RMSE."""
    if score.accuracy is None:
        return "RMSE", rounded(score.rmse or 0, 5)
    return "Accuracy", f"{score.accuracy:.2%}"


def note(text: str, style: str = "") -> None:
    messages.print(Text(_printable(text), style), soft_wrap=True)


def say(text: str) -> None:
    print(_printable(text), flush=True)


def say_json(value: object) -> None:
    """Print one line of JSON. NaN and infinity, which JSON lacks, become null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None)), flush=True)


def say_table(left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print aligned columns: text under the headings `left`, then numbers under `right`."""
    lines = [[_printable(x).replace("\n", r"\n") for x in row] for row in ([*left, *right], *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(x)) for x, width in zip(line, widths, strict=True)]
        cells = (x + gaps[n] if n < len(left) else gaps[n] + x for n, x in enumerate(line))
        say("  ".join(cells).rstrip())
