"""Reads a detector's training data, and tells whether its classes suit the network."""

from tilegrad._errors import listed
from tilegrad.darknet._network import Network
from tilegrad.data._boxes import sources
from tilegrad.data._boxes.annotations import Annotations
from tilegrad.data._boxes.samples import hold_out


def _for_network(parts: sources.Parts, network: Network) -> Annotations:
    """Labels that come without names may leave out the network's last classes."""
    data, heads = parts.train(None), network.heads
    if (count := len(data.classes)) == heads[0].classes:
        return data
    if data.classes == tuple(map(str, range(count))):
        return parts.train(heads[0].classes)
    widths = dict.fromkeys(str(head.channels_for(count)) for head in heads)
    raise heads[0].section.error(
        f"does not suit the data's {listed(data.classes)}; set classes={count} in each "
        f"[{heads[0].section.kind}], and filters={' or '.join(widths)} in the layer before it",
        "classes",
    )


def read_boxes(
    source: str, valid: str | None, network: Network | None, seed: int
) -> tuple[Annotations, Annotations]:
    """For training and for validation. Data with one part gives up a tenth of its pictures."""
    parts = sources.locate(source)
    others = sources.locate(valid) if valid else parts
    train = _for_network(parts, network) if network else parts.train(None)
    if others.held_out is parts.train:
        return hold_out(train, seed)
    return train, others.held_out(train.classes)
