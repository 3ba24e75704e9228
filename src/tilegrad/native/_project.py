"""The files of an exported library, but for its state."""

import re
import zlib
from pathlib import Path

from tilegrad.native._c_tables import Library, Tables, header
from tilegrad.native._launches import object_file

_RUNTIME, _TEMPLATES = Path(__file__).with_name("runtime"), Path(__file__).with_name("templates")
_BACKENDS = {"cpu": ("cpu", "pool", "processor"), "opencl": ("opencl", "opencl_driver")}
_KERNELS = "kernels.o"
_VERSION = """\
/* Written by tilegrad. It tells this runtime from another, should a program link two exports. */
#define TG_VERSION {:#010x}u
"""


def library_name(folder: Path) -> str:
    """An identifier that is safe in C, Make and CMake, and that is no system header's name."""
    words = re.findall(r"[A-Za-z0-9]+", folder.name)
    return "_".join(["tilegrad", *(words or ["model"])])


def _runtime(device: str) -> dict[str, bytes]:
    sources = {path: path.read_bytes() for path in sorted(_RUNTIME.glob("*.[ch]"))}
    others = {stem for name, stems in _BACKENDS.items() if name != device for stem in stems}
    files = {f"runtime/{x.name}": text for x, text in sources.items() if x.stem not in others}
    version = _VERSION.format(zlib.crc32(b"".join(sources.values())))
    return files | {"runtime/version.h": version.encode()}


def files_of(library: Library) -> dict[str, bytes]:
    """The contents of the library's files, by their paths within its folder."""
    name, platform, tables = library.name, library.platform, Tables(library)
    files = {f"{name}.h": header(library).encode(), f"{name}.c": tables.source.encode()}
    files |= _runtime(platform.device)
    if platform.instructions:
        files[_KERNELS] = object_file(name, tables.kernels, platform.instructions)
    blanks = {
        "NAME": name,
        "TARGET": platform.name,
        "RUNTIME": " ".join(Path(x).stem for x in files if re.fullmatch(r"runtime/.*\.c", x)),
        "KERNELS": _KERNELS if platform.instructions else "",
        "LIBRARIES": "m" if platform.instructions else "dl",
    }
    for path in _TEMPLATES.iterdir():
        files[path.name] = re.sub(r"@(\w+)@", lambda x: blanks[x[1]], path.read_text()).encode()
    return files
