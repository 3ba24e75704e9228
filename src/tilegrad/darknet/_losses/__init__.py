"""What the detection layers learn from, computed on the device.

A detection layer has no loss that is differentiated. It gives a *delta* for each of its inputs,
which serves as minus the gradient. The rules are those of AlexeyAB's Darknet.
"""

from collections.abc import Sequence

from tilegrad._tensor.tensor import Tensor, record
from tilegrad.darknet._layers.heads import Head, Region, Yolo
from tilegrad.darknet._losses.region import RegionLoss
from tilegrad.darknet._losses.slots import BoxCoder
from tilegrad.darknet._losses.yolo import YoloLoss

Loss = YoloLoss | RegionLoss


def loss_of(head: Head) -> Loss:
    """The head's loss. Raises if the head, or one of its settings, cannot be trained."""
    if isinstance(head, Region):
        return RegionLoss.of(head)
    if isinstance(head, Yolo):
        return YoloLoss.of(head)
    raise head.section.error("can be run and scored, but not trained; train a cfg with [yolo]")


def deltas(
    head: Head, loss: Loss, raw: Tensor, truths: Tensor, image: Sequence[int], is_early: Tensor
) -> Tensor:
    """The float32 deltas of `raw`, the head's input, for images of this height and width.

    `truths` are [batch, boxes, 5]: centre x, centre y, width and height as shares of the image, and
    the class. Rows of zeros fill up an image's list. `is_early` is for `RegionLoss`.
    """
    coder = BoxCoder.of(head, raw.shape[2:], image)
    if isinstance(loss, RegionLoss):
        return record(loss.deltas, coder, raw.detach(), truths, is_early)
    return record(loss.deltas, coder, raw.detach(), truths)


def reported(head: Head, loss: Loss, deltas: Tensor) -> Tensor:
    """The sum of squares, less an IoU loss's box deltas, which do not shrink as boxes improve."""
    if isinstance(loss, YoloLoss) and loss.iou_loss != "mse":
        batch, _, rows, columns = deltas.shape
        deltas = deltas.reshape(batch, len(head.anchors), -1, rows, columns)[:, :, 4:]
    return (deltas * deltas).sum()
