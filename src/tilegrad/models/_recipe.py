"""How a model is trained."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from tilegrad._errors import InputError

_LEAST_BATCH, _LEAST_STEPS_TO_AN_EPOCH = 16, 16


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`lr` is the peak of a one-cycle schedule. `head_lr`, if any, is that of the last layer.

    With `decay_epochs`, weight decay is set so that at the peak rate it alone would shrink the
    weights by a factor of e in that many epochs. So small data sets get a strong decay, and large
    ones a weak one. A very short epoch counts as 16 steps, lest the model underfit.
    """

    optimizer: Literal["adamw", "nesterov"] = "adamw"
    epochs: int = 5
    batch_size: int = 128
    lr: float = 3e-3
    head_lr: float | None = None
    weight_decay: float = 0.01
    decay_epochs: float | None = None
    label_smoothing: float = 0.0
    augment: bool = False

    def __post_init__(self) -> None:
        for name, count in ("the number of epochs", self.epochs), ("a batch", self.batch_size):
            if count < 1:
                raise InputError(f"{name} must be at least 1, not {count}")
        if not 0 < self.lr < math.inf:
            raise InputError(f"the learning rate must be a positive number, not {self.lr}")

    @property
    def pass_size(self) -> int:
        return self.batch_size

    def for_fine_tuning(self) -> "Recipe":
        """The recipe for pretrained weights: a low rate, and a higher one for the head."""
        return Recipe(epochs=4, batch_size=64, lr=3e-4, head_lr=1e-2, augment=self.augment)

    def adapted(
        self,
        samples: int,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        augment: bool | None = None,
    ) -> "Recipe":
        """The recipe with the user's choices. Small data gets smaller batches, and SGD's rate
        shrinks with the batch.
        """
        if batch_size is None:
            batch_size = max(_LEAST_BATCH, samples // _LEAST_STEPS_TO_AN_EPOCH)
            batch_size = min(batch_size, self.batch_size)
        batch_size = min(batch_size, samples)
        head_lr = self.head_lr if lr is None else None
        if lr is None:
            scale = min(1, batch_size / self.batch_size) if self.optimizer == "nesterov" else 1
            lr = self.lr * scale
        chosen = replace(
            self,
            epochs=self.epochs if epochs is None else epochs,
            batch_size=batch_size,
            lr=lr,
            head_lr=head_lr,
            augment=self.augment if augment is None else augment,
        )
        if self.decay_epochs is None:
            return chosen
        steps = self.decay_epochs * max(samples / batch_size, _LEAST_STEPS_TO_AN_EPOCH)
        return replace(chosen, weight_decay=1 / (lr * steps))


FOR_TABLES = Recipe(epochs=20, batch_size=256, lr=1e-3)
MLP_FOR_TABLES = replace(FOR_TABLES, epochs=30, lr=5e-4, decay_epochs=20)
