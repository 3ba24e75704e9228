"""How a cfg says that its network is trained."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from tilegrad._errors import InputError, listed
from tilegrad.darknet import _augmentation, _keys
from tilegrad.darknet._augmentation import InputSizes
from tilegrad.darknet._detection import Suppression, class_count
from tilegrad.darknet._layers.base import Layer
from tilegrad.darknet._losses import loss_of
from tilegrad.darknet._network import Network
from tilegrad.darknet._schedule import schedule
from tilegrad.data._boxes.augmentation import Jitter
from tilegrad.data._images.crops import Crops

LARGEST_BATCH = 1 << 16


@dataclass(frozen=True, kw_only=True)
class CfgRecipe:
    """A cfg's training settings. An update takes a full `batch_size`, in `subdivisions` passes.

    The cfg's schedule is read at `pace` times the number of the update. A detector has `jitter`
    and `sizes`. A classifier that is to `augment` without `crops` shifts its images.
    """

    epochs: int
    updates: int
    pace: float
    batch_size: int
    subdivisions: int
    lr: float
    momentum: float
    weight_decay: float
    label_smoothing: float
    augment: bool
    crops: Crops | None
    jitter: Jitter | None
    sizes: InputSizes | None

    @property
    def pass_size(self) -> int:
        return self.batch_size // self.subdivisions


def check_trainable(network: Network) -> None:
    """Raise if the cfg is no classifier or detector that tilegrad can train. This needs no data."""
    if heads := network.heads:
        class_count(network)
        Suppression.of(network)
        for head in heads:
            loss_of(head)
        last: Layer = heads[0]
    elif softmax := network.softmax:
        softmax.section.refuse({"groups": 1}, " in training")
        last = softmax
    else:
        problem = "is the last layer; to train, end with [softmax] or [yolo]"
        raise network.layers[-1].section.error(problem)
    if not network.class_layers:
        raise last.section.error("has nothing to train; put a layer with weights before it")
    for section in network.net, *(layer.section for layer in network.layers):
        section.refuse(_keys.untrainable(section), " in training")
    schedule(network.net)


def check_classes(network: Network, classes: Sequence[str]) -> None:
    if (outputs := network.layers[-1].shape[0]) != len(classes):
        layer = network.class_layers[0]
        pooling = "" if layer.shape[0] == outputs else " and add [avgpool]"
        raise layer.section.error(
            f"gives the network {outputs} classes, but the data has {len(classes)}: "
            f"{listed(classes)}; set {layer.width_key}={len(classes)}{pooling}",
            layer.width_key,
        )


def asks_for_flips(network: Network) -> bool:
    """The cfg's `flip`. Without the key only detectors flip, though in Darknet all do."""
    return network.net.flag("flip") if "flip" in network.net.entries else bool(network.heads)


def batching(network: Network, batch_size: int | None) -> tuple[int, int]:
    """The images of an update, and the passes that they are divided into."""
    net = network.net
    batch = net.integer("batch", 1, most=LARGEST_BATCH)
    if batch_size is None:
        subdivisions = net.integer("subdivisions", 1, most=batch)
        return batch - batch % subdivisions, subdivisions
    if not 1 <= batch_size <= LARGEST_BATCH:
        raise InputError(f"a batch must have 1 to {LARGEST_BATCH:,} images, not {batch_size}")
    return batch_size, math.gcd(batch_size, net.integer("subdivisions", 1))


def recipe(
    network: Network,
    samples: int,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    augment: bool | None = None,
) -> CfgRecipe:
    """The cfg's settings, with the user's choices. `epochs` fits the schedule to that length."""
    check_trainable(network)
    net, (size, subdivisions) = network.net, batching(network, batch_size)
    per_epoch, planned = math.ceil(samples / size), net.integer("max_batches", 0, least=0)
    if epochs is None and not planned:
        raise net.error("sets no end to training; set max_batches, or give --epochs", "max_batches")
    if epochs is not None and epochs < 1:
        raise InputError(f"the number of epochs must be at least 1, not {epochs}")
    if lr is not None and not 0 < lr < math.inf:
        raise InputError(f"the learning rate must be a positive number, not {lr}")
    updates = planned if epochs is None else epochs * per_epoch
    classes = max(2, network.layers[-1].shape[0])
    smoothing = net.number("label_smooth_eps", 0, most=0.5) * classes / (classes - 1)
    is_detector, asks_for_crops = bool(network.heads), _augmentation.asks_for_crops(network)
    if augment is None:
        augment = is_detector or asks_for_crops
    has_crops = augment and asks_for_crops and not is_detector
    if size == 1 and batch_size is None:
        warnings.warn(
            f"{net.place('batch')}: a batch of 1 is the setting for prediction, and trains badly; "
            "raise batch, or give --batch-size",
            stacklevel=2,
        )
    return CfgRecipe(
        epochs=math.ceil(updates / per_epoch),
        updates=updates,
        pace=(planned or updates) / updates,
        batch_size=size,
        subdivisions=subdivisions,
        lr=net.number("learning_rate", 0.001) if lr is None else lr,
        momentum=net.number("momentum", 0.9, most=1),
        weight_decay=net.number("decay", 0.0001),
        label_smoothing=smoothing,
        augment=augment,
        crops=_augmentation.crops_of(network) if has_crops else None,
        jitter=_augmentation.jitter_of(network, augment=augment) if is_detector else None,
        sizes=InputSizes.of(network, augment=augment) if is_detector else None,
    )
