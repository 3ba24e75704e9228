"""Loading and saving networks."""

import os
import warnings
from pathlib import Path

from tilegrad import nn
from tilegrad._tensor.files import write_whole
from tilegrad.darknet import _cfg, _weights
from tilegrad.darknet._network import Network
from tilegrad.data._text import text_files

FilePath = str | os.PathLike[str]


def describe(cfg: FilePath) -> Network:
    """The network's layers and shapes, without any arrays yet."""
    return Network(text_files.read(Path(cfg), "a .cfg file", _cfg.MOST_BYTES), str(cfg))


def allocate(network: Network, weights: FilePath | None = None, *, partial: bool = False) -> str:
    """Give the network its arrays. Returns a report of where they came from."""
    if weights is None:
        for layer in network.layers:
            layer.allocate({})
        return "all layers start untrained"
    held = _weights.fill(network, Path(weights), partial=partial)
    left = [layer.index for layer in network.layers if layer.stored and layer.index >= held]
    if not left:
        return f"{weights} filled all layers"
    filled = sum(layer.weight_count for layer in network.layers if layer.index < held)
    total = sum(layer.weight_count for layer in network.layers)
    return (
        f"{weights} filled the layers before {held}, with {filled:,} of {total:,} values; "
        f"these start untrained: {', '.join(map(str, left))}"
    )


def load(cfg: FilePath, weights: FilePath | None = None, *, partial: bool = False) -> nn.Module:
    """The network of a .cfg file, on the CPU. With `weights`, it is in eval mode.

    It takes RGB from 0 to 1, as [batch, channels, height, width]. It returns the last layer's
    output or, for a detector, the list of raw tensors that enter its detection layers.

    With `partial`, `weights` may hold only a backbone, or be for another number of classes.
    A warning then reports which layers were filled.
    """
    network = describe(cfg)
    report = allocate(network, weights, partial=partial)
    if partial:
        warnings.warn(report, stacklevel=2)
    return network.train(weights is None)


def save(model: nn.Module, path: FilePath) -> None:
    """Write a .weights file for a network that `load` made. It appears whole or not at all."""
    if not isinstance(model, Network):
        raise TypeError(
            f"only a network from tg.darknet.load has a .weights form, not a "
            f"{type(model).__name__}; use tg.save(model.state_dict(), path)"
        )
    write_whole(path, _weights.contents(model))
