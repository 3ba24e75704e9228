"""Where Fashion-MNIST is: the sample in the package, Debian's copy, or a verified download."""

import gzip
import hashlib
import http.client
import io
import urllib.request
import zlib
from pathlib import Path

from tilegrad._backends import cache
from tilegrad._errors import InputError
from tilegrad._tensor.files import write_whole

NAME = "fashion-mnist"
CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
SAMPLE = Path(__file__).parents[2] / "fashion_sample"
INSTALLED = Path("/usr/share/datasets/fashion-mnist")
ADDRESS = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"

# SHA-256 of the unpacked files, since copies differ in their gzip headers.
CHECKSUMS = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_MOST_BYTES, _TIMEOUT_SECONDS = 64 << 20, 30


def folder() -> Path:
    """The folder of the four files. Missing or damaged downloads are fetched."""
    if all((INSTALLED / f"{name}.gz").is_file() for name in CHECKSUMS):
        return INSTALLED
    target = cache.folder() / NAME
    for name, checksum in CHECKSUMS.items():
        path = target / f"{name}.gz"
        if not (path.is_file() and _matches(path.read_bytes(), checksum)):
            _download(path, checksum)
    return target


def _matches(packed: bytes, checksum: str) -> bool:
    try:
        with gzip.open(io.BytesIO(packed)) as file:
            content = file.read(_MOST_BYTES)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        return False
    return hashlib.sha256(content).hexdigest() == checksum


def _download(path: Path, checksum: str) -> None:
    address = f"{ADDRESS}/{path.name}"
    advice = (
        "try again, install Debian's dataset-fashion-mnist, or give a folder with the four files"
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with urllib.request.urlopen(address, timeout=_TIMEOUT_SECONDS) as response:
            packed = response.read(_MOST_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"cannot download {address} ({error}); {advice}") from error
    if not _matches(packed, checksum):
        raise InputError(f"the download of {address} has the wrong checksum; {advice}")
    write_whole(path, packed)
