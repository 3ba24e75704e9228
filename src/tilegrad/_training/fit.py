"""`tg.fit`."""

from dataclasses import dataclass

from tilegrad import nn
from tilegrad._training.config import configure
from tilegrad._training.loop.epochs import Callbacks, train_epochs
from tilegrad._training.placement import Placement
from tilegrad.data._images.images import Images
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._tables.rows import Rows


@dataclass(frozen=True, kw_only=True)
class Result:
    """`loss`, and `accuracy` or `rmse`, are the kept `epoch`'s, on held-out data.

    `samples_per_second` is the speed of training.
    A model of images takes (pixel / 255 - mean) / std, with one `mean` and `std` to a channel. One
    that regresses gives (value - mean) / std.
    """

    accuracy: float | None
    rmse: float | None
    loss: float
    epoch: int
    samples_per_second: float
    device: str
    mean: tuple[float, ...]
    std: tuple[float, ...]


def fit(
    model: nn.Module,
    train: Images | Rows,
    valid: Images | Rows,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    augment: bool | None = None,
    flip: bool | None = None,
    keep_last: bool = False,
    device: str = "auto",
    precision: str | None = None,
    memory_limit: int | None = None,
    seed: int = 0,
) -> Result:
    """Train a model in place, and leave it on `device` in eval mode.

    It ends with the weights of the epoch with the lowest held-out loss, unless `keep_last`.
    `augment` shifts images at random, and `flip` mirrors them from left to right.
    What is left open comes from a built-in model's recipe, a Darknet network's cfg, or lenet's.
    `seed` fixes the order of the data, and is given to `tg.manual_seed` for all other draws.
    Under mpiexec, every rank makes the same call and learns from its share of each batch.
    """
    config = configure(
        model,
        train,
        valid,
        epochs=epochs,
        batch_size=batch_size,
        lr=lr,
        augment=augment,
        flip=flip,
        keep_last=keep_last,
    )
    placement = Placement.choose(device, precision, memory_limit)
    history, given = train_epochs(config, placement, seed, Callbacks()), config.preprocessing
    if isinstance(given, Preprocessing):
        mean, std = given.mean, given.std
    else:
        mean, std = ((given.scale.mean,), (given.scale.std,)) if given.scale else ((), ())
    return Result(
        accuracy=history.held_out.accuracy,
        rmse=history.held_out.rmse,
        loss=history.held_out.loss,
        epoch=history.kept_epoch,
        samples_per_second=history.samples_per_second,
        device=placement.device.name,
        mean=mean,
        std=std,
    )
