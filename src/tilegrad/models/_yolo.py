"""The built-in detector, as the text of a Darknet cfg that is made to suit the data.

A residual backbone halves the input five times. Its last three stages are merged from the top
down, and [yolo] layers sit at strides of 16 and 8.
"""

import math
from collections.abc import Iterator

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad.darknet import _anchors
from tilegrad.darknet._augmentation import MOST_BOXES, USUAL_MOST_BOXES
from tilegrad.darknet._detection import Frame
from tilegrad.darknet._files import allocate
from tilegrad.darknet._network import Network
from tilegrad.data._boxes.annotations import Annotations
from tilegrad.data._boxes.samples import usual_size

NAME = "yolo"
_SIDE, _LEAST_SIDE, _STRIDE = 320, 64, 32
_BATCH, _LEAST_UPDATES, _LEAST_EPOCHS = 16, 1500, 50
_MASKS, _ANCHORS, _LEAST_SIZES = ("3,4,5", "0,1,2"), 6, 200
_FIRST_OBJECTNESS = 0.01


def _section(kind: str, **keys: object) -> str:
    return "".join([f"[{kind}]\n", *(f"{key}={value}\n" for key, value in keys.items())])


def _conv(filters: int, size: int, stride: int = 1) -> str:
    sizes = {"filters": filters, "size": size, "stride": stride, "pad": 1}
    return _section("convolutional", batch_normalize=1, **sizes, activation="leaky")


def _head(mask: str, anchors: str, classes: int, most_boxes: int) -> Iterator[str]:
    filters = len(mask.split(",")) * (5 + classes)
    yield _section("convolutional", filters=filters, size=1, stride=1, pad=1, activation="linear")
    yield _section(
        "yolo",
        mask=mask,
        anchors=anchors,
        classes=classes,
        num=_ANCHORS,
        max=most_boxes,
        jitter=0.2,
        resize=1.2,
        scale_x_y=1.1,
        ignore_thresh=0.7,
        iou_thresh=0.3,
        iou_loss="ciou",
        iou_normalizer=0.07,
        max_delta=5,
    )


def _layers(anchors: str, classes: int, most_boxes: int) -> list[str]:
    layers, stages = [_conv(16, 3, 2), _conv(32, 3, 2)], []
    for width in 64, 128, 256:
        layers += [_conv(width, 3, 2), _conv(width // 2, 1), _conv(width, 3)]
        layers.append(_section("shortcut", **{"from": -3}, activation="linear"))
        stages.append(len(layers) - 1)
    for mask, width, stage in zip(_MASKS, (128, 64), stages[1::-1], strict=True):
        if mask != _MASKS[0]:
            layers.append(_section("route", layers=-4))
        layers += [_conv(width // 2, 1), _section("upsample", stride=2)]
        layers += [_section("route", layers=f"-1,{stage}"), _conv(width // 2, 1), _conv(width, 3)]
        layers += _head(mask, anchors, classes, most_boxes)
    return layers


def _frame(data: Annotations) -> Frame:
    """The input size: in the pictures' proportions, and no larger than they are."""
    size = usual_size(data.paths)
    scale = min(1, _SIDE / math.sqrt(math.prod(size)))
    width, height = (max(_LEAST_SIDE, round(x * scale / _STRIDE) * _STRIDE) for x in size)
    return Frame(height, width, letterbox=False)


def _fitted_anchors(data: Annotations, frame: Frame) -> Array:
    """Anchors for box sizes that are varied as in training, so a few equal boxes are enough."""
    sizes = _anchors.box_sizes(data, frame)
    sizes = sizes.repeat(math.ceil(_LEAST_SIZES / len(sizes)), 0)
    varied = sizes * np.exp(np.random.default_rng(0).uniform(-0.25, 0.25, sizes.shape))
    return np.asarray(_anchors.fit(varied, _ANCHORS).round().clip(min=1))


def _cfg_for(data: Annotations) -> str:
    frame = _frame(data)
    anchors = ", ".join(f"{width:g},{height:g}" for width, height in _fitted_anchors(data, frame))
    updates = max(_LEAST_UPDATES, _LEAST_EPOCHS * math.ceil(len(data.paths) / _BATCH))
    net = _section(
        "net",
        batch=_BATCH,
        subdivisions=1,
        width=frame.width,
        height=frame.height,
        channels=3,
        momentum=0.9,
        decay=0.0005,
        saturation=1.5,
        exposure=1.5,
        hue=0.05,
        learning_rate=0.002,
        burn_in=200,
        max_batches=updates,
        policy="sgdr",
    )
    most_boxes = min(MOST_BOXES, max(USUAL_MOST_BOXES, *(len(x.labels) for x in data.truths)))
    return "\n".join([net, *_layers(anchors, len(data.classes), most_boxes)])


def detector_for(data: Annotations) -> Network:
    """A new detector. Its objectness starts low, so empty slots do not swamp early updates."""
    allocate(network := Network(_cfg_for(data), NAME))
    for head, layer in zip(network.heads, network.class_layers, strict=True):
        bias = np.zeros((len(head.anchors), 5 + head.classes), np.float32)
        bias[:, 4] = math.log(_FIRST_OBJECTNESS / (1 - _FIRST_OBJECTNESS))
        layer.load_state_dict({"bias": bias.ravel()}, strict=False)
    return network
