"""From what the user asks for to a model, its data and its recipe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilegrad import nn
from tilegrad._errors import InputError
from tilegrad._tensor.seeds import manual_seed
from tilegrad._training.config import TrainingConfig, configure
from tilegrad._training.jobs import pretrained
from tilegrad._training.jobs.detection import read_boxes
from tilegrad._training.jobs.freezing import freeze, frozen_share
from tilegrad._training.jobs.pretrained import Pretrained
from tilegrad._training.storage.saved_run import Run
from tilegrad.darknet import _files
from tilegrad.darknet._detection import check_takes_pictures
from tilegrad.darknet._network import Header, Network
from tilegrad.darknet._recipe import check_trainable
from tilegrad.data._boxes.recognition import holds_boxes
from tilegrad.data._boxes.samples import BoxedPictures
from tilegrad.data._boxes.sources import KINDS
from tilegrad.data._images.images import Images
from tilegrad.data._images.preprocessing import Preprocessing
from tilegrad.data._samples import Samples
from tilegrad.data._sources import ReadOptions, read
from tilegrad.data._tables.encoding import Encoding
from tilegrad.data._tables.rows import Rows
from tilegrad.data._text import word_vectors
from tilegrad.models import _catalogue as catalogue
from tilegrad.models import _factories as factories
from tilegrad.models import _yolo
from tilegrad.models._factories import ModelFactory
from tilegrad.models._text import TextCNN


@dataclass(frozen=True, kw_only=True)
class Job:
    """The options of `tilegrad train` that decide the result. Checkpoints store these names."""

    model: str | None = None
    data: str | None = None
    valid: str | None = None
    label: str | None = None
    classify: bool = False
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    encoding: str | None = None
    format_1: bool = False
    fine_labels: bool = False
    vectors: str | None = None
    weights: str | None = None
    partial_weights: bool = False
    freeze: Sequence[str] = ()
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    augment: bool | None = None
    flip: bool | None = None
    keep_last: bool = False
    seed: int = 0


@dataclass(frozen=True)
class Setup:
    """`run` is saved once `config` has trained its model. `notes` are for the user, by heading."""

    run: Run
    config: TrainingConfig
    notes: Mapping[str, str]


def _of_network(name: str, network: Network) -> ModelFactory:
    return ModelFactory(name, lambda shape, outputs: network, network.shape, network=network)


def _from_cfg(cfg: str, weights: str | None, partial: bool, notes: dict[str, str]) -> ModelFactory:
    """Load and check a cfg's network. It needs no data, so mistakes show before that is read."""
    network = _files.describe(cfg)
    check_trainable(network)
    check_takes_pictures(network)
    report = _files.allocate(network, weights, partial=partial)
    if weights:
        notes["Weights"] = report
    if network.heads:  # The version says how pictures are fitted, and that is as in this training.
        network.header = Header()
    return _of_network(cfg, network)


def _factory_and_weights(
    job: Job, kept: Mapping[str, bytes] | None, notes: dict[str, str]
) -> tuple[ModelFactory | None, Pretrained | None]:
    """The model's factory, if the job or its weights name one, and any pretrained weights."""
    factory = None
    if catalogue.is_cfg(job.model):
        if job.weights and not pretrained.is_state_dict(job.weights):
            return _from_cfg(job.model, job.weights, job.partial_weights, notes), None
        factory = _from_cfg(job.model, None, False, notes)
    elif job.model and job.model != _yolo.NAME:
        factory = factories.by_name(job.model, kept)
    weights = pretrained.fetch(job.weights) if job.weights else None
    if job.model or not (weights and weights.model) or weights.model == _yolo.NAME:
        return factory, weights
    if weights.model not in catalogue.CATALOGUE:
        raise InputError(f"{job.weights} was trained from {weights.model}; give that as the model")
    return factories.by_name(weights.model), weights


def _reading(job: Job, factory: ModelFactory | None, weights: Pretrained | None) -> ReadOptions:
    """How to read the data. Trained weights bring their own image size or encoding."""
    reading = ReadOptions(
        shape=factory.images if factory else ReadOptions.shape,
        sequences=factory.name == "textcnn" if factory else None,
        seed=job.seed,
        label=job.label,
        classify=job.classify,
        ignore=job.ignore,
        categorical=job.categorical,
        text_encoding=job.encoding,
        format_1=job.format_1,
        fine_labels=job.fine_labels,
    )
    if job.vectors:
        reading = replace(
            reading, embedding_width=word_vectors.width(Path(job.vectors).expanduser())
        )
    match weights and weights.preprocessing:
        case Preprocessing(shape) if isinstance(reading.shape, int):
            return replace(reading, shape=shape)
        case Encoding() as encoding:
            return replace(reading, encoding=encoding)
    return reading


def _is_for_boxes(job: Job, factory: ModelFactory | None, weights: Pretrained | None) -> bool:
    if job.format_1:
        return False
    if factory:
        return bool(factory.network and factory.network.heads)
    if _yolo.NAME in (job.model, weights and weights.model):
        return True
    return job.data is not None and job.label is None and holds_boxes(job.data)


def _with_boxes(
    job: Job, factory: ModelFactory | None
) -> tuple[ModelFactory, BoxedPictures, BoxedPictures]:
    """A detector and its data. Without a factory, the built-in detector is sized to the data."""
    if job.data is None:
        raise InputError(f"a detector needs boxes; give --data with {KINDS}")
    for name in "label", "classify", "ignore", "categorical", "encoding", "fine_labels":
        if getattr(job, name):
            raise InputError(f"--{name.replace('_', '-')} is not for a detector; leave it out")
    network = factory.network if factory else None
    train, valid = read_boxes(job.data, job.valid, network, job.seed)
    if network is None:
        network = _yolo.detector_for(train)
    factory = factory or _of_network(_yolo.NAME, network)
    return factory, BoxedPictures(train, network.shape), BoxedPictures(valid, network.shape)


def _seed_embedding(model: nn.Module, train: Samples, vectors: Path) -> str:
    if not (isinstance(model, TextCNN) and isinstance(train, Rows)):
        raise InputError("--vectors are for textcnn; give that as the model, or leave them out")
    words, matrix = train._encoding.vocabulary, model.embed.weight._values()
    found = word_vectors.read(vectors, words)
    matrix[[1 + place for place in found]] = list(found.values())
    model.embed.load_state_dict({"weight": matrix})
    return f"{vectors} has {len(found):,} of the {len(words):,} words"


def prepare(
    job: Job,
    kept: Mapping[str, bytes] | None = None,
    check: Callable[[ModelFactory], None] = lambda factory: None,
) -> Setup:
    """Read the data and build the model. The same job gives the same initial weights.

    `kept` are the files of a run that is resumed. `check` may refuse the factory that the job
    names, before any of its code runs.
    """
    if job.partial_weights and not job.weights:
        raise InputError("--partial-weights says how to load --weights; give that too")
    if job.vectors and job.weights:
        raise InputError("--vectors and --weights would both fill the embedding; give only one")
    manual_seed(job.seed)
    notes: dict[str, str] = {}
    factory, weights = _factory_and_weights(job, kept, notes)
    if factory:
        check(factory)
    train: Images | Rows | BoxedPictures
    valid: Images | Rows | BoxedPictures
    if _is_for_boxes(job, factory, weights):
        factory, train, valid = _with_boxes(job, factory)
    else:
        train, valid = read(job.data, job.valid, _reading(job, factory, weights))
    factory = factory or factories.by_name(catalogue.name_for(train.shape))
    model = factory.build(train.shape, train.outputs)
    if weights:
        notes["Weights"] = pretrained.load(
            model, weights, train.classes, partial=job.partial_weights
        )
    if job.vectors:
        notes["Vectors"] = _seed_embedding(model, train, Path(job.vectors).expanduser())
    if job.freeze:
        freeze(model, job.freeze)
        notes["Frozen"] = frozen_share(model)
    config = configure(
        model,
        train,
        valid,
        trained_with=weights.preprocessing if weights else factory.preprocessing,
        fine_tuning=bool(weights or factory.preprocessing),
        epochs=job.epochs,
        batch_size=job.batch_size,
        lr=job.lr,
        augment=job.augment,
        flip=job.flip,
        keep_last=job.keep_last,
        format_1=job.format_1,
    )
    run = Run(factory.name, model, tuple(train.classes), config.preprocessing, factory.files)
    return Setup(run, config, notes)
