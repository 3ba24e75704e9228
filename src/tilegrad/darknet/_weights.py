"""The .weights format: a version, a count of images seen, then each layer's bare float32 arrays.

The file holds no shapes, so its length is the only evidence that it belongs to a cfg.
"""

import itertools
import math
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tilegrad._errors import InputError
from tilegrad._graph.dtypes import Array
from tilegrad.darknet._layers.base import ArrayShapes, Layer
from tilegrad.darknet._layers.weighted import BatchNorm, Connected
from tilegrad.darknet._network import Header, Network

_VERSION = struct.Struct("<3i")
_FLOAT = np.dtype("<f4")


def _is_transposed(header: Header, layer: Layer, name: str) -> bool:
    return max(header.version[:2]) > 1000 and isinstance(layer, Connected) and name == "weight"


def _stored(layer: Layer, header: Header) -> ArrayShapes:
    lacks_bias = isinstance(layer, BatchNorm) and not header.has_batchnorm_bias
    return layer.stored[1:] if lacks_bias else layer.stored


def _ends(network: Network, header: Header) -> list[int]:
    """The offset at which the header ends, and then each layer."""
    counts = (sum(math.prod(shape) for _, shape in _stored(x, header)) for x in network.layers)
    sizes = (_FLOAT.itemsize * count for count in counts)
    return list(itertools.accumulate(sizes, initial=_VERSION.size + header.counter_bytes))


def _read_header(file: BinaryIO, path: Path, size: int, network: Network) -> Header:
    """The header in the layout that fits the file's size, or else in that of its version."""
    start = file.read(_VERSION.size + 8)
    if len(start) < _VERSION.size + 4:
        first = next((layer for layer in network.layers if layer.stored), network.layers[0])
        raise InputError(
            f"{path} has only {size} bytes, and ends before {first.title}; fetch it again"
        )
    major, minor, revision = _VERSION.unpack_from(start)
    if not all(0 <= number < 1 << 16 for number in (major, minor, revision)):
        raise InputError(
            f"{path} is not a Darknet .weights file: it begins with {start!r}; "
            "check the path, or fetch it again"
        )
    widths = (4, 8) if max(major, minor) > 1000 else (8,) if 10 * major + minor >= 2 else (4,)
    headers = [
        Header((major, minor, revision), int.from_bytes(start[12:][:width], "little"), width, bias)
        for width in widths
        for bias in (revision >= 5, revision < 5)
    ]
    return next((x for x in headers if _ends(network, x)[-1] == size), headers[0])


def _other_classes(network: Network, surplus: int) -> str | None:
    """A hint for the user, if another number of classes would explain the `surplus` bytes."""
    layers = network.class_layers
    widths = [len(head.anchors) for head in network.heads] or [1]
    if len(layers) != len(widths):
        return None
    each = sum(
        x.weight_count // x.shape[0] * width for x, width in zip(layers, widths, strict=True)
    )
    if not each:
        return None
    more, rest = divmod(surplus, _FLOAT.itemsize * each)
    classes = network.heads[0].classes if network.heads else layers[0].shape[0]
    if rest or classes + more < 1:
        return None
    titles = " and ".join(layer.title for layer in layers)
    return f"Its length suits {classes + more} classes, not {classes}, in {titles}"


def _layers_held(network: Network, path: Path, size: int, ends: list[int], partial: bool) -> int:
    """How many leading layers the file has the weights of."""
    if size == ends[-1]:
        return len(network.layers)
    whole = sum(end <= size for end in ends[1:])
    is_backbone = size > ends[0] and size in ends
    classes = None if is_backbone else _other_classes(network, size - ends[-1])
    if partial and (is_backbone or classes):
        return whole if is_backbone else network.class_layers[0].index
    if whole < len(network.layers):
        problem = f"ends {'before' if size in ends else 'inside'} {network.layers[whole].title}"
    else:
        last = next((x for x in reversed(list(network.layers)) if x.stored), network.layers[-1])
        problem = f"goes on after {last.title}"
    advice = "Use the cfg that it was trained with, or fetch it again"
    option = "give --partial-weights (in Python, partial=True)"
    if is_backbone:
        advice = f"Fetch it again or, to train on from only a backbone, {option}"
    elif classes:
        advice = f"{classes}. Correct the cfg or, to train on from the layers before, {option}"
    raise InputError(
        f"{path} {problem}: it has {size:,} bytes, and {network.net.origin} needs {ends[-1]:,}. "
        f"{advice}"
    )


def _arrays(file: BinaryIO, layer: Layer, header: Header) -> Iterator[tuple[str, Array]]:
    for name, shape in _stored(layer, header):
        flat = np.frombuffer(file.read(_FLOAT.itemsize * math.prod(shape)), _FLOAT)
        transposed = _is_transposed(header, layer, name)
        yield name, flat.reshape(shape[::-1]).T.copy() if transposed else flat.reshape(shape)


def fill(network: Network, path: Path, *, partial: bool) -> int:
    """Allocate every layer. Returns how many of them, from the first on, the file covers."""
    if not path.is_file():
        raise InputError(f"there is no file {path}; give the path of a .weights file")
    size, suspects = path.stat().st_size, []
    with path.open("rb") as file:
        header = _read_header(file, path, size, network)
        ends = _ends(network, header)
        held = _layers_held(network, path, size, ends, partial)
        file.seek(ends[0])
        for layer in network.layers:
            arrays = dict(_arrays(file, layer, header)) if layer.index < held else {}
            finite = all(np.isfinite(array).all() for array in arrays.values())
            if not finite or np.any(arrays.get("running_var", 0) < 0):
                suspects.append(layer)
            layer.allocate(arrays)
    if suspects:
        warnings.warn(
            f"{path} gives {suspects[0].title} a negative variance or a value that is not finite; "
            "it is damaged, belongs to another cfg, or comes from training that diverged",
            stacklevel=3,
        )
    network.header = header
    return held


def contents(network: Network) -> bytes:
    """The file's bytes, in the layout that was loaded unless that lacks a bias now in use."""
    header = network.header
    standalone = [layer for layer in network.layers if isinstance(layer, BatchNorm)]
    if not header.has_batchnorm_bias and any(layer.bias.numpy().any() for layer in standalone):
        header = Header(seen=header.seen)
    seen = header.seen % (1 << 8 * header.counter_bytes)
    parts = [_VERSION.pack(*header.version), seen.to_bytes(header.counter_bytes, "little")]
    for layer in network.layers:
        for name, _ in _stored(layer, header):
            array = getattr(layer, name).numpy().astype(_FLOAT, copy=False)
            parts.append((array.T if _is_transposed(header, layer, name) else array).tobytes())
    return b"".join(parts)
