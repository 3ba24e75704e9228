"""`tilegrad export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilegrad import darknet
from tilegrad._cli import networks, options, out_files
from tilegrad._cli.output import say, say_json
from tilegrad._errors import InputError, listed
from tilegrad._tensor.files import write_whole
from tilegrad._training.inference.native_export import TRAINING_BATCH, NativeOptions, export_native
from tilegrad._training.inference.onnx_export import export_onnx
from tilegrad._training.storage import folders, saved_run
from tilegrad.darknet._network import Network


def _export_darknet(run: saved_run.Run, file: Path) -> dict[str, str]:
    """Write a cfg's text or its weights, as the file's name says. There are no notes to return."""
    if not isinstance(run.model, Network):
        raise InputError(
            f"this run's model is {run.name}, and only one trained from a .cfg has a {file.suffix} "
            f"form; use its {folders.WEIGHTS}"
        )
    if file.suffix.lower() == ".cfg":
        write_whole(file, run.model.text.encode())
    else:
        darknet.save(run.model, file)
    return {}


_WRITERS = {".onnx": export_onnx, ".weights": _export_darknet, ".cfg": _export_darknet}
_ENDINGS = " or ".join(_WRITERS)


def _check_options(file: Path, library: NativeOptions, *, native: bool) -> None:
    given = [f"--{name.replace('_', '-')}" for name, value in vars(library).items() if value]
    if given and not native:
        raise InputError(f"{given[0]} is for a C library; add --native, or leave it out")
    if library.freeze and not library.train:
        raise InputError("--freeze is for a library that trains; add --train, or leave it out")
    if native and file.suffix.lower() in _WRITERS:
        raise InputError(f"--native writes a folder of C sources, not {file}; give a folder's name")
    if not native and file.suffix.lower() not in _WRITERS:
        raise InputError(
            f"cannot tell a format from the name {file}; end it in {_ENDINGS}, or add --native"
        )


def export(
    source: options.RunOrCfg,
    file: Annotated[
        Path, Argument(help=f"The file to write, ending in {_ENDINGS}. With --native, a folder.")
    ],
    weights: options.CfgWeights = None,
    names: options.Names = None,
    native: Annotated[
        bool, Option("--native", help="Write the sources of a C library that needs no Python.")
    ] = False,
    train: Annotated[bool, Option("--train", help="Let the C library go on training.")] = False,
    target: Annotated[
        str | None,
        Option(
            metavar="T",
            help="The C library's system: linux-x86_64, linux-aarch64, android-aarch64, or host "
            "(the default).",
        ),
    ] = None,
    device: Annotated[
        str | None,
        Option(metavar="D", help="The C library's: cpu (the default) or opencl."),
    ] = None,
    batch_size: Annotated[
        int | None,
        Option(
            min=1,
            metavar="N",
            help=f"Samples to the C library's training step (default {TRAINING_BATCH}) or, "
            "without --train, to a prediction (default 1).",
        ),
    ] = None,
    freeze: Annotated[
        list[str] | None,
        Option(
            metavar="PREFIX",
            help="With --train, keep these parameters fixed; backbone is all but the head.",
        ),
    ] = None,
    memory_limit: options.MemoryLimit = None,
    overwrite: options.Overwrite = False,
    trust_code: options.TrustCode = False,
    json: options.Json = False,
) -> None:
    """Write a run's model, or a cfg's, in another program's format or as a C library."""
    library = NativeOptions(train, target, device, batch_size, freeze, memory_limit)
    _check_options(file := file.expanduser(), library, native=native)
    if not native:
        out_files.check_writable(file, overwrite=overwrite)
    run = networks.load(source, weights, names, trust_code=trust_code)
    if native:
        notes = export_native(run, file, library, overwrite=overwrite)
    else:
        notes = _WRITERS[file.suffix.lower()](run, file)
    if json:
        say_json({"file": str(file), "classes": run.classes, **notes})
        return
    classes = f" Its classes, in order, are {listed(run.classes)}" if run.classes else ""
    say(f"Wrote {file}, for {run.name}.{classes}")
    for name, text in notes.items():
        say(f"Its {name} is {text}")
