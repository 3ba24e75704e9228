"""A run as a C library that goes from plain inputs to what `predict` prints, and may train."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import tilegrad.nn.functional as F
from tilegrad import optim
from tilegrad._backends.interface import OutOfMemory
from tilegrad._errors import InputError
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.compiled import compile
from tilegrad._training.inference.onnx_export import detector_metadata, plain_inputs
from tilegrad._training.jobs.freezing import freeze, frozen_norms
from tilegrad._training.placement import explaining_failures
from tilegrad._training.storage.saved_run import Run
from tilegrad.darknet._detection import decoded
from tilegrad.darknet._network import Network
from tilegrad.data._tables.encoding import Encoding
from tilegrad.models._recipe import Recipe

TRAINING_BATCH = 8


@dataclass(frozen=True)
class NativeOptions:
    """`batch_size` is that of `train` or, without one, that of `predict`."""

    train: bool = False
    target: str | None = None
    device: str | None = None
    batch_size: int | None = None
    freeze: Sequence[str] | None = None
    memory_limit: int | None = None


def _detector(run: Run) -> Network | None:
    return run.model if isinstance(run.model, Network) and run.model.heads else None


def _predict(run: Run) -> Callable[[Tensor], dict[str, Tensor]]:
    model, detector = run.model, _detector(run)
    plain, scale = plain_inputs(run.preprocessing), run.preprocessing.scale

    def predict(inputs: Tensor) -> dict[str, Tensor]:
        model.eval()
        with no_grad():
            if detector:
                return {"candidates": decoded(detector, inputs)}
            y = plain.logits(model, inputs)
            if scale:
                return {"values": y * scale.std + scale.mean}
            return {"probabilities": y.softmax(1)}

    return predict


def _train(run: Run) -> Callable[[Tensor, Tensor], dict[str, Tensor]]:
    """A step of fine-tuning. Frozen batch norms keep their statistics too."""
    model, recipe = run.model, Recipe().for_fine_tuning()
    plain, scale = plain_inputs(run.preprocessing), run.preprocessing.scale
    if not (learned := [each for each in model.parameters() if each.requires_grad]):
        raise InputError("the model has no parameter to train; freeze less")
    optimizer = optim.AdamW(learned, recipe.lr, weight_decay=recipe.weight_decay)
    frozen = frozen_norms(model)

    def train(inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        model.train()
        for each in frozen:
            each.eval()
        y = plain.logits(model, inputs)
        if scale:
            loss = F.mse_loss(y.reshape(-1), (labels - scale.mean) / scale.std)
        else:  # A label of -100 would be ignored, and here it is as wrong as -1.
            loss = F.cross_entropy(y, labels.clamp(min=-1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss.detach()}

    return train


def _functions(run: Run, options: NativeOptions) -> dict[str, Any]:
    def batch(size: int) -> Any:
        return np.zeros((size, *plain_inputs(run.preprocessing).shape), np.float32)

    if not options.train:
        return {"predict": (_predict(run), batch(options.batch_size or 1))}
    if _detector(run):
        raise InputError("a detector's library can only predict; leave out --train")
    freeze(run.model, options.freeze or ())
    size = options.batch_size or TRAINING_BATCH
    labels = np.zeros(size, np.float32 if run.preprocessing.scale else np.int64)
    return {"predict": (_predict(run), batch(1)), "train": (_train(run), (batch(size), labels))}


def export_run(
    run: Run, folder: Path, options: NativeOptions, *, overwrite: bool
) -> dict[str, str]:
    """Returns what the input is and, for a detector, the output."""
    from tilegrad.native._export import write  # It loads LLVM, which most commands never need.
    from tilegrad.native._targets import platform_for

    if isinstance(run.preprocessing, Encoding) and run.preprocessing.texts:
        raise InputError(
            f"{run.name} takes texts of any length, and a native library's shapes are fixed; "
            "export it to ONNX"
        )
    detector = _detector(run)
    about = detector_metadata(detector) if detector else plain_inputs(run.preprocessing).metadata
    notes = [f"{key}: {text}" for key, text in about.items()]
    notes += [f"class {number}: {name}" for number, name in enumerate(run.classes)]
    platform = platform_for(options.target, options.device or "cpu")
    examples, named, limit = _functions(run, options), {"model": run.model}, options.memory_limit

    def attempt(*, winograd: bool) -> None:
        functions = {x: (compile(f, winograd=winograd), y) for x, (f, y) in examples.items()}
        write(folder, functions, platform, named, limit, overwrite, notes)

    with explaining_failures(options.batch_size or (TRAINING_BATCH if options.train else 1)):
        try:
            attempt(winograd=True)
        except OutOfMemory:  # Winograd's algorithm takes up to four times the weights' memory.
            attempt(winograd=False)
    return {key: about[key] for key in ("input", "output") if key in about}
