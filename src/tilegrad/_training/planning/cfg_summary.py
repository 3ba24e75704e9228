"""A Darknet network's layers, arithmetic and memory, found without running it."""

from dataclasses import dataclass

import numpy as np

from tilegrad._errors import InputError
from tilegrad._tensor.modes import no_grad
from tilegrad._training.loop.darknet_sgd import DarknetSGD
from tilegrad._training.placement import Placement, explaining_failures
from tilegrad._training.planning.model_summary import LayerSummary
from tilegrad._training.planning.synthetic_step import blank_targets
from tilegrad.darknet import _recipe as cfg
from tilegrad.darknet._files import allocate
from tilegrad.darknet._network import Network
from tilegrad.data._images.images import check_size


@dataclass(frozen=True)
class CfgLayerSummary(LayerSummary):
    """`operations` counts the multiplications and additions of a matrix product, for one image."""

    operations: int


@dataclass(frozen=True)
class CfgSummary:
    """`peak_bytes` is for `batch_size` images at once: in `training`, or else in inference."""

    parameters: int
    operations: int
    peak_bytes: int
    batch_size: int
    training: bool
    layers: list[CfgLayerSummary]


def _is_trainable(network: Network) -> bool:
    try:
        cfg.check_trainable(network)
    except InputError:
        return False
    return True


def _peak_bytes(
    network: Network, size: int, recipe: cfg.CfgRecipe | None, placement: Placement
) -> int:
    check_size((size, *network.shape), "a batch")
    inputs = np.broadcast_to(np.float32(0), (size, *network.shape))
    with explaining_failures(size):
        if recipe:
            step = placement.compile(DarknetSGD(network, recipe, placement).learn)
            return step.plan(inputs, blank_targets(network, size)).peak_bytes
        with no_grad():
            return placement.compile(network.eval()).plan(inputs).peak_bytes


def summarise_cfg(network: Network, batch_size: int | None, placement: Placement) -> CfgSummary:
    """A cfg's layers and memory: in training, or in inference if its batch is one image."""
    recipe, (size, _) = None, cfg.batching(network, batch_size)
    if size > 1 and _is_trainable(network):
        recipe = cfg.recipe(network, size, epochs=1, batch_size=batch_size, augment=False)
    size = recipe.pass_size if recipe else batch_size or 1
    allocate(network)
    network.to(placement.device.name)
    layers = [
        CfgLayerSummary(
            str(layer.index),
            layer.section.kind,
            layer.shape[:1] if layer.is_vector else layer.shape,
            sum(each.numel() for each in layer.parameters()),
            layer.operations,
        )
        for layer in network.layers
    ]
    parameters, operations = sum(x.parameters for x in layers), sum(x.operations for x in layers)
    peak_bytes = _peak_bytes(network, size, recipe, placement)
    return CfgSummary(parameters, operations, peak_bytes, size, recipe is not None, layers)
