"""`tilegrad export`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument

from tilegrad import darknet
from tilegrad._cli import _options as options
from tilegrad._cli._output import say, say_json
from tilegrad.darknet._network import Network
from tilegrad.data._errors import InputError, listed
from tilegrad.training import _runs


def _darknet(run: _runs.Run, file: Path) -> None:
    if not isinstance(run.model, Network):
        raise InputError(
            f"this run's model is {run.name}, and only one trained from a .cfg has a .weights "
            f"form; use its {_runs.WEIGHTS}"
        )
    darknet.save(run.model, file)


_WRITERS: dict[str, Callable[[_runs.Run, Path], None]] = {".weights": _darknet}
_ENDINGS = " or ".join(_WRITERS)


def export(
    folder: options.RunFolder,
    file: Annotated[Path, Argument(help=f"The file to write. It ends in {_ENDINGS}.")],
    json: options.Json = False,
) -> None:
    """Write a run's model in another program's format."""
    if not (write := _WRITERS.get(file.suffix.lower())):
        raise InputError(f"cannot tell a format from the name {file}; end it in {_ENDINGS}")
    write(run := _runs.load(folder), file)
    if json:
        say_json({"file": str(file), "classes": run.classes})
    else:
        say(f"Wrote {file}, for {run.name}. Its classes, in order, are {listed(run.classes)}")
