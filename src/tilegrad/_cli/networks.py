"""Opens the model that a command is given: a run, or a Darknet .cfg with its weights."""

from pathlib import Path

from tilegrad._errors import InputError
from tilegrad._training.storage import saved_run
from tilegrad._training.storage.saved_run import Run
from tilegrad.darknet import _files
from tilegrad.darknet._detection import check_takes_pictures, class_count
from tilegrad.darknet._network import Network
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._text import text_files
from tilegrad.models._catalogue import is_cfg
from tilegrad.models._yolo import NAME as DETECTOR


def _classifier_outputs(network: Network) -> int:
    if (softmax := network.softmax) is None:
        raise network.layers[-1].section.error(
            "is the last layer; end a classifier in [softmax], or a detector in [yolo]"
        )
    softmax.section.refuse({"groups": 1}, " by this command")
    check_takes_pictures(network)
    return softmax.shape[0]


def from_cfg(cfg: Path, weights: Path | None, names: Path | None, *, detector: bool = False) -> Run:
    """A cfg and its weights as a run.

    With `detector`, a classifier is refused. Without `names`, the classes are numbered.
    """
    network = _files.describe(cfg.expanduser())
    count = class_count(network) if detector or network.heads else _classifier_outputs(network)
    classes = text_files.names(names.expanduser()) if names else list(map(str, range(count)))
    if len(classes) != count:
        raise InputError(
            f"{names} has {len(classes)} names, but {cfg} has {count} classes; "
            "give the names that it was trained with, one to a line"
        )
    if weights is None:
        raise InputError(f"{cfg} holds no weights; give its .weights file with --weights")
    _files.allocate(network, weights.expanduser())
    return Run(str(cfg), network.eval(), tuple(classes), Preprocessing.plain(network.shape))


def load(source: Path, weights: Path | None, names: Path | None, *, trust_code: bool) -> Run:
    if is_cfg(source.name) and not source.is_dir():
        return from_cfg(source, weights, names)
    if weights or names:
        raise InputError(
            f"--weights and --names go with a .cfg file, and {source} is not one; "
            "a run has its own, so leave them out"
        )
    return saved_run.load(source, trust_code=trust_code)


def load_detector(folder: Path, weights: Path | None, names: Path | None) -> Run:
    """Load a detector's run. Any other run is refused before its Python code is read."""
    name, *_ = saved_run.describe(folder)
    is_darknet = is_cfg(name) or name == DETECTOR
    if is_darknet and (run := load(folder, weights, names, trust_code=False)).detector:
        return run
    raise InputError(f"{folder} is not a detector's run; use `tilegrad predict`")
