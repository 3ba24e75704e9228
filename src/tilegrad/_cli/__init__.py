"""The `tilegrad` command."""

import functools
import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import tilegrad as tg
from tilegrad._backends.interface import DeviceError
from tilegrad._cli.commands import (
    anchors,
    check,
    detect,
    devices,
    evaluate,
    export,
    predict,
    summary,
    train,
    tune,
)
from tilegrad._cli.output import note, say
from tilegrad._errors import InputError

app = typer.Typer(
    help="Train neural networks on any CPU, OpenCL GPU or CUDA GPU.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("devices")(devices.devices)
app.command("train")(train.train)
app.command("eval")(evaluate.evaluate)
app.command("predict")(predict.predict)
app.command("summary")(summary.summary)
app.command("detect")(detect.detect)
app.command("anchors")(anchors.anchors)
app.command("export")(export.export)
app.command("check")(check.check)
app.command("tune")(tune.tune)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"tilegrad {tg.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None: ...


def _fail(message: object) -> NoReturn:
    note(f"Error: {message}", style="red")
    sys.exit(2)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command and exit. A user's mistake gets one message and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may lie outside the output's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    note_once = functools.cache(note)
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_, **__: note_once(f"Warning: {text}", "yellow")
        try:
            app(arguments, prog_name="tilegrad")
        except (InputError, DeviceError) as error:
            _fail(error)
        except OSError as error:
            advice = "; check the path, its permissions and the free space"
            _fail(f"{error}{advice}" if error.errno else error)  # Our own come with advice.
        except MemoryError:
            _fail("out of memory; use a smaller --batch-size, a smaller model or less data")
