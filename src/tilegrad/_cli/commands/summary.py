"""`tilegrad summary`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument

from tilegrad._cli import options
from tilegrad._cli.output import messages, say, say_json, say_table
from tilegrad._errors import format_shape, in_mib
from tilegrad._training.placement import Placement
from tilegrad._training.planning.cfg_summary import summarise_cfg
from tilegrad._training.planning.model_summary import summarise
from tilegrad._training.planning.synthetic_step import SyntheticStep, cfg_network
from tilegrad.darknet._network import Network
from tilegrad.models._catalogue import MODEL_NAMES, is_cfg, kind_of


def _cfg_summary(
    network: Network, placement: Placement, batch_size: int | None, json: bool
) -> None:
    with messages.status("Planning"):
        found = summarise_cfg(network, batch_size, placement)
    if json:
        say_json(asdict(found))
        return
    rows = (
        (x.name, x.type, format_shape(x.output_shape), f"{x.parameters:,}", f"{x.operations:,}")
        for x in found.layers
    )
    say_table(["Layer", "Type"], ["Output", "Parameters", "Operations"], rows)
    work = "A training pass" if found.training else "Inference"
    images = "one image" if found.batch_size == 1 else f"{found.batch_size} images"
    say(
        f"\n{found.parameters:,} parameters, and {found.operations:,} operations for an image of "
        f"{format_shape(network.shape)}\n{work} on {images} needs {in_mib(found.peak_bytes)} "
        f"on {placement.device.name} in {placement.precision}"
    )


def summary(
    model: Annotated[str, Argument(help=f"{MODEL_NAMES}.")],
    data: options.SizingData = None,
    label: options.Label = None,
    ignore: options.Ignore = None,
    categorical: options.Categorical = None,
    encoding: options.TextEncoding = None,
    device: options.Device = "auto",
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
    json: options.Json = False,
) -> None:
    """List a model's layers, and the memory that a training step needs."""
    placement = Placement.choose(device, precision)
    if is_cfg(model):
        _cfg_summary(cfg_network(model, data, label), placement, batch_size, json)
        return
    with messages.status("Planning"):
        sized = SyntheticStep.of(
            model,
            data,
            label,
            batch_size,
            ignore=ignore,
            categorical=categorical,
            encoding=encoding,
        )
        found = summarise(sized, placement)
    if json:
        say_json(asdict(found))
        return
    rows = (
        (x.name, x.type, format_shape(x.output_shape), f"{x.parameters:,}") for x in found.layers
    )
    say_table(["Layer", "Type"], ["Output", "Parameters"], rows)
    inputs = {
        "images": f"images of {format_shape(sized.shape)}",
        "a table": f"rows of {sized.shape[0]:,} inputs",
        "text": f"texts of {sized.shape[0]:,} different words",
    }[kind_of(sized.shape)]
    outputs = f"in {sized.outputs} classes" if sized.outputs > 1 else "with values"
    say(
        f"\n{found.parameters:,} parameters, for {inputs} {outputs}\n"
        f"A training step on {sized.size} samples needs {in_mib(found.peak_bytes)} "
        f"on {placement.device.name} in {placement.precision}"
    )
