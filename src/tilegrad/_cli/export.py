"""`tilegrad export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from tilegrad import darknet
from tilegrad._cli import networks, options, out_files
from tilegrad._cli.output import say, say_json
from tilegrad._errors import InputError, listed
from tilegrad._tensor.files import write_whole
from tilegrad._training.inference.onnx_export import onnx_model
from tilegrad._training.storage import folders, saved_run
from tilegrad.darknet._network import Network


def _darknet(run: saved_run.Run, file: Path) -> dict[str, str]:
    if not isinstance(run.model, Network):
        raise InputError(
            f"this run's model is {run.name}, and only one trained from a .cfg has a .weights "
            f"form; use its {folders.WEIGHTS}"
        )
    darknet.save(run.model, file)
    return {}


def _onnx(run: saved_run.Run, file: Path) -> dict[str, str]:
    model, metadata = onnx_model(run)
    write_whole(file, model.SerializeToString())
    return {key: metadata[key] for key in ("input", "output") if key in metadata}


_WRITERS = {".onnx": _onnx, ".weights": _darknet}
_ENDINGS = " or ".join(_WRITERS)


def export(
    source: options.RunOrCfg,
    file: Annotated[Path, Argument(help=f"The file to write. It ends in {_ENDINGS}.")],
    weights: options.CfgWeights = None,
    names: options.Names = None,
    overwrite: options.Overwrite = False,
    trust_code: options.TrustCode = False,
    json: options.Json = False,
) -> None:
    """Write a run's model, or a cfg's, in another program's format."""
    if not (write := _WRITERS.get(file.suffix.lower())):
        raise InputError(f"cannot tell a format from the name {file}; end it in {_ENDINGS}")
    out_files.check_writable(file := file.expanduser(), overwrite=overwrite)
    notes = write(run := networks.load(source, weights, names, trust_code=trust_code), file)
    if json:
        say_json({"file": str(file), "classes": run.classes, **notes})
        return
    classes = f" Its classes, in order, are {listed(run.classes)}" if run.classes else ""
    say(f"Wrote {file}, for {run.name}.{classes}")
    for name, text in notes.items():
        say(f"Its {name} is {text}")
