"""Starting from trained weights: where they come from, and which of them fit."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilegrad import nn
from tilegrad._errors import InputError, format_shape, listed
from tilegrad._tensor.tensor import Tensor
from tilegrad._training.jobs import hub, weight_files
from tilegrad._training.storage import folders, saved_run
from tilegrad.data._images.preprocessing import IMAGENET, Preprocessing
from tilegrad.data._tables.encoding import Encoding
from tilegrad.models._head import head_of
from tilegrad.models._mobilenet import MobileNetV2, key_from_timm

_ENDINGS = ".safetensors", ".pt", ".pth", ".pth.tar", ".ckpt", "pytorch_model.bin", ".index.json"
_MODEL_BY_KEY = {
    "layer4.2.conv3.weight": "resnet50",
    "layer4.1.conv2.weight": "resnet18",
    "features.18.0.weight": "mobilenet_v2",
    "blocks.6.0.conv_pwl.weight": "mobilenet_v2",
}


@dataclass(frozen=True)
class Pretrained:
    """Weights, and whatever is known about the model that they were trained in."""

    origin: str
    state: Mapping[str, Tensor]
    model: str | None = None
    preprocessing: Preprocessing | Encoding | None = None
    classes: Sequence[str] | None = None


def _from_timm(path: Path) -> Preprocessing | None:
    try:
        config: Any = json.loads(path.read_bytes())
        if "input_size" not in (config := config.get("pretrained_cfg", config)):
            return None
        return Preprocessing.from_dict({**config, "shape": config["input_size"]})
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise InputError(f"{path} is damaged ({error}); fetch it again, or remove it") from error


def is_state_dict(source: str) -> bool:
    """False for Darknet's weights files, which may have any ending."""
    path = Path(source).expanduser()
    return source.startswith(hub.PREFIX) or path.is_dir() or path.name.lower().endswith(_ENDINGS)


def fetch(source: str) -> Pretrained:
    """`source` is a file of weights, an index of shards, a folder with either, or hf:owner/name.

    A run's description or timm's config.json beside the file gives the preprocessing. Without
    either, a known network with ImageNet's 1,000 classes gets ImageNet's.
    """
    on_hub = source.startswith(hub.PREFIX)
    path = hub.download(source.removeprefix(hub.PREFIX)) if on_hub else Path(source).expanduser()
    path = weight_files.in_folder(path) if path.is_dir() else path
    state = weight_files.read(path)
    model = next((name for key, name in _MODEL_BY_KEY.items() if key in state), None)
    found = Pretrained(source, state, model)
    if path.name == folders.WEIGHTS and path.with_name(folders.DESCRIPTION).is_file():
        return Pretrained(source, state, *saved_run.describe(path.parent))
    if (config := path.with_name(hub.CONFIG)).is_file() and (preprocessing := _from_timm(config)):
        return replace(found, preprocessing=preprocessing)
    has_imagenets_head = model and any(x.shape == (1000,) for x in state.values())
    return replace(found, preprocessing=IMAGENET) if has_imagenets_head else found


def load(model: nn.Module, weights: Pretrained, classes: Sequence[str], *, partial: bool) -> str:
    """Load the weights, except a head that was for other classes. Returns a line for the user."""
    own, given, head = model.state_dict(), dict(weights.state), head_of(model)
    if isinstance(model, MobileNetV2):
        given = {key_from_timm(key): x for key, x in given.items()}
    fitting = {key: x for key, x in given.items() if key in own and x.shape == own[key].shape}
    same_classes = weights.classes is None or tuple(weights.classes) == tuple(classes)
    if new_head := not (same_classes and head.keys() <= fitting.keys()):
        fitting = {key: x for key, x in fitting.items() if key not in head}
    left = [x for x in own if x not in fitting | head and not x.endswith("num_batches_tracked")]
    spare = [key for key in given if key not in own]
    if not fitting or ((left or spare) and not partial):
        if misfit := next((key for key in left if key in given), None):
            theirs, ours = (format_shape(state[misfit].shape) for state in (given, own))
            cause = f"{misfit} is {theirs}, not {ours}"
        else:
            cause = f"it lacks {listed(left, 3)}" if left else f"it also has {listed(spare, 3)}"
        option = ", or --partial-weights to load only what fits" if fitting else ""
        raise InputError(
            f"{weights.origin} does not fit the model: {cause}; give the model that it was "
            f"trained in{option}"
        )
    model.load_state_dict(fitting, strict=False)
    report = f"{weights.origin}, with a new head" if new_head else weights.origin
    return f"{report}; these start untrained: {listed(left, 5)}" if left else report
