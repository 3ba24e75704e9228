"""Exports a run as a C library that predicts, and may train."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tilegrad.nn.functional as F
from tilegrad import nn, optim
from tilegrad._backends.interface import OutOfMemory
from tilegrad._errors import InputError
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.compiled import compile
from tilegrad._training.inference.signature import Signature
from tilegrad._training.jobs.freezing import freeze, frozen_norms
from tilegrad._training.placement import explaining_failures
from tilegrad._training.storage.saved_run import Run
from tilegrad.data._tables.encoding import Encoding
from tilegrad.models._recipe import Recipe

TRAINING_BATCH = 8


@dataclass(frozen=True)
class NativeOptions:
    """The options of `export --native`. `batch_size` is for `train` if any, else `predict`."""

    train: bool = False
    target: str | None = None
    device: str | None = None
    batch_size: int | None = None
    freeze: Sequence[str] | None = None
    memory_limit: int | None = None

    @property
    def size(self) -> int:
        """`batch_size`, or else its default."""
        return self.batch_size or (TRAINING_BATCH if self.train else 1)


def _predict(model: nn.Module, signature: Signature) -> Callable[[Tensor], dict[str, Tensor]]:
    def predict(inputs: Tensor) -> dict[str, Tensor]:
        model.eval()
        with no_grad():
            return {signature.output: signature.predict(inputs)}

    return predict


def _train(run: Run, signature: Signature) -> Callable[[Tensor, Tensor], dict[str, Tensor]]:
    """A step of fine-tuning. Frozen batch norms keep their statistics too."""
    model, scale, recipe = run.model, run.preprocessing.scale, Recipe().for_fine_tuning()
    if not (learned := [each for each in model.parameters() if each.requires_grad]):
        raise InputError("the model has no parameter to train; freeze less")
    optimizer = optim.AdamW(learned, recipe.lr, weight_decay=recipe.weight_decay)
    frozen = frozen_norms(model)

    def train(inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        model.train()
        for each in frozen:
            each.eval()
        y = signature.inputs.logits(model, inputs)
        if scale:
            loss = F.mse_loss(y.reshape(-1), (labels - scale.mean) / scale.std)
        else:  # A label of -100 would be ignored, and here it is as wrong as -1.
            loss = F.cross_entropy(y, labels.clamp(min=-1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss.detach()}

    return train


def _functions(run: Run, signature: Signature, options: NativeOptions) -> dict[str, Any]:
    """The library's functions by name, each with its example arguments."""

    def batch(size: int) -> Any:
        return np.zeros((size, *signature.inputs.shape), np.float32)

    predict, size = _predict(run.model, signature), options.size
    if not options.train:
        return {"predict": (predict, batch(size))}
    if run.detector:
        raise InputError("a detector's library can only predict; leave out --train")
    freeze(run.model, options.freeze or ())
    labels = np.zeros(size, np.float32 if run.preprocessing.scale else np.int64)
    train = _train(run, signature)
    return {"predict": (predict, batch(1)), "train": (train, (batch(size), labels))}


def export_native(
    run: Run, folder: Path, options: NativeOptions, *, overwrite: bool
) -> dict[str, str]:
    """Write the library's sources to `folder`. Returns the signature's notes."""
    from tilegrad.native._export import write  # It loads LLVM, which most commands never need.
    from tilegrad.native._targets import platform_for

    if isinstance(run.preprocessing, Encoding) and run.preprocessing.texts:
        raise InputError(
            f"{run.name} takes texts of any length, and a native library's shapes are fixed; "
            "export it to ONNX"
        )
    signature = Signature(run)
    notes = [f"{key}: {text}" for key, text in signature.metadata.items()]
    notes += [f"class {number}: {name}" for number, name in enumerate(run.classes)]
    platform = platform_for(options.target, options.device or "cpu")
    examples = _functions(run, signature, options)

    def attempt(*, winograd: bool) -> None:
        functions = {x: (compile(f, winograd=winograd), y) for x, (f, y) in examples.items()}
        write(
            folder,
            functions,
            platform,
            {"model": run.model},
            options.memory_limit,
            overwrite,
            notes,
        )

    with explaining_failures(options.size):
        try:
            attempt(winograd=True)
        except OutOfMemory:  # Winograd's algorithm takes up to four times the weights' memory.
            attempt(winograd=False)
    return signature.notes
