"""Reads a detector's training data, and tells whether its classes suit the network."""

from tilegrad._errors import listed
from tilegrad.darknet._network import Network
from tilegrad.data._boxes import sources
from tilegrad.data._boxes.annotations import Annotations
from tilegrad.data._boxes.samples import hold_out


def _for_network(splits: sources.BoxSplits, network: Network) -> Annotations:
    """The training boxes, if their classes suit the network. Unnamed labels may omit the last."""
    data, heads = splits.train(None), network.heads
    if (count := len(data.classes)) == heads[0].classes:
        return data
    if data.classes == tuple(map(str, range(count))):
        return splits.train(heads[0].classes)
    widths = dict.fromkeys(str(head.channels_for(count)) for head in heads)
    raise heads[0].section.error(
        f"does not suit the data's {listed(data.classes)}; set classes={count} in each "
        f"[{heads[0].section.kind}], and filters={' or '.join(widths)} in the layer before it",
        "classes",
    )


def read_boxes(
    source: str, valid: str | None, network: Network | None, seed: int
) -> tuple[Annotations, Annotations]:
    """The training and validation boxes. Without a validation part, a tenth is held out."""
    splits = sources.locate(source)
    others = sources.locate(valid) if valid else splits
    train = _for_network(splits, network) if network else splits.train(None)
    if others.held_out is splits.train:
        return hold_out(train, seed)
    return train, others.held_out(train.classes)
