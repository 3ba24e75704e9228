"""`tilegrad anchors`."""

from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from tilegrad._cli import options
from tilegrad._cli.output import messages, note, say, say_json
from tilegrad.darknet import _anchors, _files
from tilegrad.darknet._detection import Frame, class_count
from tilegrad.data._boxes import sources


def anchors(
    cfg: Annotated[Path, Argument(help="A Darknet detector's .cfg file.")],
    data: Annotated[str, Option(metavar="PATH", help=f"The boxes: {sources.KINDS}.")],
    count: Annotated[
        int | None,
        Option(min=1, max=_anchors.MOST_ANCHORS, metavar="N", help="Default: the cfg's num."),
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Seeds the search.")] = 0,
    json: options.Json = False,
) -> None:
    """Print anchors that are fitted to the training boxes, for a detector's cfg."""
    network = _files.describe(cfg.expanduser())
    class_count(network)
    frame, last = Frame.of(network), network.heads[-1]
    unit = last.anchor_unit(last.shape[1:], network.shape[1:])
    count = count or last.section.integer("num", 1, most=_anchors.MOST_ANCHORS)
    with messages.status("Fitting"):
        boxes = sources.locate(data).train(None)
        sizes = _anchors.box_sizes(boxes, frame) / unit
        fitted = _anchors.fit(sizes, count, seed)
    digits = 2 if last.section.kind == "region" else 0  # Darknet's own are written so.
    fitted = fitted.round(digits).clip(min=10**-digits)
    present = np.array([anchor for head in network.heads for anchor in head.anchors])
    after, before = _anchors.mean_iou(sizes, fitted), _anchors.mean_iou(sizes, present)
    if json:
        figures = {"mean_iou": after, "cfg_mean_iou": before, "boxes": boxes.box_count}
        counts = {"samples": len(boxes.paths), "background": boxes.background_count}
        say_json({"anchors": fitted.tolist(), **figures, **counts})
        return
    note(f"Fitted to {boxes.summary}")
    note(f"A box's best anchor has a mean IoU of {after:.1%}; with the cfg's it is {before:.1%}")
    say("anchors = " + ",  ".join(f"{width:g},{height:g}" for width, height in fitted))
    say(f"num = {count}")
