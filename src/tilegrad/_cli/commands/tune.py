"""`tilegrad tune`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument

from tilegrad._backends import tunings
from tilegrad._cli import options
from tilegrad._cli.output import messages, note, say, say_json, say_table
from tilegrad._diagnostics import tune as tuning
from tilegrad._diagnostics.autotune import ProductTuning
from tilegrad._training.placement import Placement
from tilegrad._training.planning.synthetic_step import SyntheticStep
from tilegrad.models._catalogue import MODEL_NAMES


def _row(outcome: ProductTuning) -> list[str]:
    times = [outcome.seconds.get(label) for label in (outcome.default, outcome.chosen)]
    plan = "the cost model's" if outcome.chosen == outcome.default else outcome.chosen
    return [outcome.product, plan, *("-" if x is None else f"{x * 1e6:,.1f}" for x in times)]


def tune(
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
    """Time kernels for a model's training step on a device, and keep the fastest."""
    placement = Placement.choose(device, precision)
    file = tunings.path(placement.device)
    file.parent.mkdir(parents=True, exist_ok=True)
    with messages.status("Planning") as status:
        synthetic = SyntheticStep.of(
            model,
            data,
            label,
            batch_size,
            ignore=ignore,
            categorical=categorical,
            encoding=encoding,
        )
        found, size = tuning.tune(synthetic, placement, status.update), synthetic.size
    for outcome in found.products:
        for plan in outcome.wrong:
            note(
                f"Warning: {plan} gives wrong results for {outcome.product}; please report this "
                f"with the output of `tilegrad check --device {placement.device.name}`",
                style="yellow",
            )
    setting = {"device": placement.device.name, "precision": placement.precision}
    if json:
        say_json({**asdict(found), **setting, "batch_size": size, "file": str(file)})
        return
    say_table(["Product", "Plan"], ["Before (us)", "After (us)"], map(_row, found.products))
    say(
        f"\nA step on {size} samples, on {placement.device.name} in {placement.precision}: "
        f"{found.before * 1e3:.3f} ms before, {found.after * 1e3:.3f} ms after"
    )
    if found.stored:
        say(f"Plans for {found.stored} of {len(found.products)} products are stored in {file}")
    else:
        say("The step is no faster with other plans, so the cost model's stay")
