"""The two layouts of `torch.save`: a zip file and, before PyTorch 1.6, a row of pickles."""

import io
import mmap
import os
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tilegrad._graph.dtypes import Array
from tilegrad._tensor.torch_files import objects
from tilegrad._tensor.torch_files.objects import Builder, StorageRef
from tilegrad._tensor.torch_files.pickles import Allowance, Reader, Refused, check_plain, require

_ZIP, _MAGIC = b"PK\x03\x04", (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_ZIP_HEADER = struct.Struct("<26xHH")
"""It ends with the lengths of the two fields between it and an entry's contents."""
_BIG_ENDIAN = "was written on a big-endian machine; write it there with safetensors"
_DAMAGE = (
    *(ValueError, TypeError, LookupError, OverflowError, EOFError, OSError),
    *(NotImplementedError, zipfile.BadZipFile, struct.error),
)


def is_torch_file(path: str | os.PathLike[str]) -> bool:
    """By its first bytes. A safetensors file has a brace after the length of its header."""
    with Path(path).open("rb") as file:
        start = file.read(32)
    return (start.startswith(_ZIP) and start[8:9] != b"{") or (
        start.startswith(b"\x80") and _MAGIC in start
    )


def _from_zip(file: BinaryIO, whole: Array, device: str, allowance: Allowance) -> Any:
    with zipfile.ZipFile(file) as archive:
        entries = {each.filename.partition("/")[2]: each for each in archive.infolist()}
    if "constants.pkl" in entries:
        raise Refused("is a TorchScript program; save the model's .state_dict()")
    if "data.pkl" not in entries:
        raise Refused("is a zip file that torch.save did not write; unpack it first")
    checked: dict[str, Array] = {}

    def entry(name: str) -> Array:
        if name not in checked:
            info = entries[name]
            if info.compress_type != zipfile.ZIP_STORED:
                raise Refused("was compressed after torch.save wrote it; use the original")
            require(info.header_offset >= 0, "an entry lies outside the file")
            lengths = _ZIP_HEADER.unpack_from(whole.data, info.header_offset)
            start = info.header_offset + _ZIP_HEADER.size + sum(lengths)
            checked[name] = data = whole[start : start + info.file_size]
            allowance.spend(len(data))
            # PyTorch can be told to write no checksums.
            require(not info.CRC or zlib.crc32(data.data) == info.CRC, "a checksum is wrong")
        return checked[name]

    if "byteorder" in entries and entry("byteorder").tobytes() != b"little":
        raise Refused(_BIG_ENDIAN)
    builder = Builder(lambda storage: entry(f"data/{storage.key}"), device, allowance)
    reader = Reader(builder.functions(), objects.constants(), objects.storage_of, allowance)
    return reader.read(io.BytesIO(entry("data.pkl").tobytes()))


def _from_pickles(file: mmap.mmap, whole: Array, device: str, allowance: Allowance) -> Any:
    """The storages follow the pickle that gives their sizes, so that one is read twice."""
    storages: dict[str, StorageRef] = {}
    blocks: dict[str, Array] = {}

    def note(identity: Any) -> None:
        storage = objects.storage_of(identity)
        storages[storage.key] = storage

    functions = Builder(lambda storage: blocks[storage.key], device, allowance).functions()
    skipped = {name: lambda *arguments: None for name in functions if "._rebuild_" in name}
    survey = Reader(functions | skipped, objects.constants(), note, allowance)
    _, _, system = (survey.read(file) for _ in range(3))
    if dict.get(system, "little_endian") is not True:
        raise Refused(_BIG_ENDIAN)
    start = file.tell()
    survey.read(file)
    keys, end = survey.read(file), file.tell()
    require(isinstance(keys, list) and all(type(x) is str for x in keys), "no storages are listed")
    for key in keys:
        (count,) = struct.unpack_from("<q", file, end)
        require(count == storages[key].count, "a storage has the wrong size")
        first, end = end + 8, end + 8 + storages[key].nbytes
        blocks[key] = whole[first:end]
    require(end <= len(whole), "it is cut short")
    file.seek(start)
    return Reader(functions, objects.constants(), objects.storage_of, allowance).read(file)


def load(path: str | os.PathLike[str], device: str) -> Any:
    """The tensors, on `device`, and plain data in a file. Anything else raises ValueError."""
    with Path(path).open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        whole, allowance = np.frombuffer(mapped, np.uint8), Allowance(len(mapped))
        try:
            if mapped[: len(_ZIP)] == _ZIP:
                result = _from_zip(file, whole, device, allowance)
            else:
                result = _from_pickles(mapped, whole, device, allowance)
            check_plain(result)
        except Refused as error:
            raise ValueError(f"{path} {error}") from None
        except _DAMAGE as error:
            cause = "a part is missing" if isinstance(error, LookupError) else str(error)[:200]
            raise ValueError(f"{path} is damaged ({cause}); fetch or save it again") from error
    return result
