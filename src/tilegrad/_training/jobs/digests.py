"""Hashes of what a run depends on, so that resuming can tell whether any of it has changed."""

import hashlib
import json
from dataclasses import asdict

from tilegrad._training.storage.data_record import SampleHashes
from tilegrad._training.storage.saved_run import Run
from tilegrad.darknet._network import Network
from tilegrad.models import _python_file
from tilegrad.models._factories import PYTHON_COPY


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()


def _layers(network: Network) -> bytes:
    """The layers' settings, without the cfg's comments and its [net] section."""
    sections = [layer.section for layer in network.layers]
    settings = [(x.kind, {key: each.value for key, each in x.entries.items()}) for x in sections]
    return json.dumps(settings, sort_keys=True).encode()


def _preprocessing(run: Run) -> bytes:
    """Means and deviations are rounded, since their last bits may differ between machines."""
    text = json.dumps(asdict(run.preprocessing))
    return json.dumps(json.loads(text, parse_float=lambda x: f"{float(x):.6g}")).encode()


def digests(run: Run, hashes: SampleHashes) -> dict[str, str]:
    """A hash for each thing, under the name that a message calls it by."""
    found = {
        "the training data": _digest(hashes.train.tobytes(), _preprocessing(run)),
        "the validation data": _digest(hashes.valid.tobytes()),
    }
    if isinstance(run.model, Network):
        found["a layer of the cfg"] = _digest(_layers(run.model))
    if PYTHON_COPY in run.files:
        for name, source in _python_file.local_imports(run.name).items():
            found[f"{name}, which the model imports,"] = _digest(source)
    return found
