"""Recognises the data that a run was trained on, and the samples that were held out of it.

Each sample gets a 64-bit hash of its input and label. A set's checksum is the sum of those, and
the held-out samples are marked by their rank among the hashes. So neither depends on the order
of the samples, and the record reveals nothing about any one of them.
"""

import base64
import hashlib
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad.data._images.images import Images
from tilegrad.data._images.stream import Stream
from tilegrad.data._samples import Samples
from tilegrad.data._tables.rows import Rows

_ROWS_AT_ONCE = 256


def _inputs(samples: Samples) -> Iterator[bytes]:
    """The bytes of each input. A streamed picture's are those of its file, to spare decoding it."""
    assert isinstance(samples, Images | Rows)
    values = samples.pixels if isinstance(samples, Images) else samples.features
    if isinstance(values, Stream) and isinstance(values.keys[0], str):
        yield from (Path(name).read_bytes() for name in values.keys)
        return
    tokens = samples.tokens if isinstance(samples, Rows) else None
    for start in range(0, len(samples), _ROWS_AT_ONCE):
        for number, row in enumerate(np.asarray(values[start : start + _ROWS_AT_ONCE]), start):
            yield row.tobytes() + (tokens[number].tobytes() if tokens else b"")


def sample_hashes(samples: Samples) -> Array:
    """A uint64 for each sample."""
    pairs = zip(_inputs(samples), samples.labels.astype("<f8"), strict=True)
    hashes = (hashlib.sha256(given + label.tobytes()).digest()[:8] for given, label in pairs)
    return np.fromiter(hashes, "S8", len(samples)).view("<u8")


class SampleHashes(NamedTuple):
    train: Array
    valid: Array


def _checksum(hashes: Array) -> str:
    return f"{int(hashes.sum()):016x}"


@dataclass(frozen=True)
class DataRecord:
    """`held_out` has a bit for each of the `samples`, in the order of their hashes, as compressed
    base64. `checksum` covers training and held-out samples, and `train_checksum` only the former.
    """

    samples: int
    train_samples: int
    checksum: str
    train_checksum: str
    held_out: str

    @staticmethod
    def of(hashes: SampleHashes) -> "DataRecord":
        both, count = np.concatenate(hashes), len(hashes.train)
        bits = np.packbits(np.argsort(both, kind="stable") >= count).tobytes()
        held_out = base64.b64encode(zlib.compress(bits)).decode()
        return DataRecord(len(both), count, _checksum(both), _checksum(hashes.train), held_out)

    @staticmethod
    def described(given: Mapping[str, Any]) -> "DataRecord":
        """The inverse of `dataclasses.asdict`. Raises ValueError if the fields do not agree."""
        counts = (int(given[name]) for name in ("samples", "train_samples"))
        texts = (str(given[name]) for name in ("checksum", "train_checksum", "held_out"))
        record = DataRecord(next(counts), next(counts), *texts)
        if not 0 < len(record._held_out_ranks()) == record.samples - record.train_samples:
            raise ValueError("held_out does not match the numbers of samples")
        return record

    def _held_out_ranks(self) -> Array:
        try:
            bits = zlib.decompressobj().decompress(base64.b64decode(self.held_out), 1 << 24)
        except zlib.error as error:
            raise ValueError(f"held_out cannot be read: {error}") from error
        return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8))[: self.samples])

    def held_out_rows(self, samples: Samples) -> Array | None:
        """The positions of the held-out ones, if `samples` are all of the run's data."""
        if len(samples) != self.samples:
            return None
        if _checksum(hashes := sample_hashes(samples)) != self.checksum:
            return None
        return np.sort(np.argsort(hashes, kind="stable")[self._held_out_ranks()])

    def is_training_set(self, samples: Samples) -> bool:
        return (
            len(samples) == self.train_samples
            and _checksum(sample_hashes(samples)) == self.train_checksum
        )
