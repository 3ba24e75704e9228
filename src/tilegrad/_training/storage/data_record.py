"""Recognises the data that a run was trained on, and the samples that were held out of it.

Each sample gets a 64-bit hash of its input and label. A set's checksum is the sum of those, and
the held-out samples are marked by their rank among the hashes. So neither depends on the order
of the samples. A few training samples' hashes are kept too, to recognise data that has been edited.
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
from tilegrad.data._boxes.samples import BoxedPictures
from tilegrad.data._images.images import Images
from tilegrad.data._images.stream import Stream
from tilegrad.data._samples import Samples
from tilegrad.data._tables.rows import Rows

_ROWS_AT_ONCE, _PROBES = 256, 16


def _inputs(samples: Samples) -> Iterator[bytes]:
    """The bytes of each input. A streamed picture's are those of its file, to spare decoding it."""
    if isinstance(samples, BoxedPictures):
        for path, truth in zip(samples.annotations.paths, samples.annotations.truths, strict=True):
            yield path.read_bytes() + b"".join(field.tobytes() for field in truth)
        return
    assert isinstance(samples, Images | Rows)
    values = samples.pixels if isinstance(samples, Images) else samples._matrix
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


def _hex(number: np.uint64) -> str:
    return f"{int(number):016x}"


@dataclass(frozen=True)
class DataRecord:
    """`samples` and `checksum` cover the training and the held-out samples together.

    `held_out` has a bit for each, in the order of their hashes, as compressed base64. `probes`
    are the smallest hashes of training samples that have no duplicate.
    """

    samples: int
    checksum: str
    held_out: str
    probes: tuple[str, ...]

    @staticmethod
    def of(hashes: SampleHashes) -> "DataRecord":
        both = np.concatenate(hashes)
        bits = np.packbits(np.argsort(both, kind="stable") >= len(hashes.train)).tobytes()
        held_out = base64.b64encode(zlib.compress(bits)).decode()
        distinct, counts = np.unique(hashes.train, return_counts=True)
        probes = tuple(map(_hex, distinct[counts == 1][:_PROBES]))
        return DataRecord(len(both), _hex(both.sum()), held_out, probes)

    @staticmethod
    def from_dict(given: Mapping[str, Any]) -> "DataRecord":
        """The inverse of `dataclasses.asdict`. Raises ValueError if a field is damaged."""
        probes = tuple(_hex(np.uint64(int(each, 16))) for each in given["probes"])
        record = DataRecord(
            int(given["samples"]), str(given["checksum"]), given["held_out"], probes
        )
        if not len(record._held_out_ranks()):
            raise ValueError("held_out marks no sample")
        return record

    def _held_out_ranks(self) -> Array:
        try:
            bits = zlib.decompressobj().decompress(base64.b64decode(self.held_out), 1 << 24)
        except zlib.error as error:
            raise ValueError(f"held_out cannot be read: {error}") from error
        return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8))[: self.samples])

    def held_out_rows(self, hashes: Array) -> Array | None:
        """The positions of the held-out samples, if these are the hashes of the run's own data."""
        if (len(hashes), _hex(hashes.sum())) != (self.samples, self.checksum):
            return None
        return np.sort(np.argsort(hashes, kind="stable")[self._held_out_ranks()])

    def covers_training_set(self, hashes: Array) -> bool:
        """Whether these hashes seem to include most of the training samples."""
        probes = np.array([int(each, 16) for each in self.probes], np.uint64)
        return len(probes) > 0 and bool(np.isin(probes, hashes).mean() >= 0.75)
