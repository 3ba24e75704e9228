"""The plans that `tilegrad tune` has chosen: a file for each model of device and its driver."""

import hashlib
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from tilegrad._backends import cache
from tilegrad._backends.host import allowed_cores
from tilegrad._backends.interface import Device

FORMAT = 1


def _identity(device: Device) -> str:
    return f"{device.description}; {device.driver()}"


def _file_name(identity: str) -> str:
    return f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"


def path(device: Device) -> Path:
    return cache.folder() / "tuned" / _file_name(_identity(device))


def _path_without_quota(device: Device) -> Path:
    """A quota lowers the cores in a CPU's description, but plans stored without it still hold."""
    identity = re.sub(r", \d+ cores,", f", {allowed_cores()} cores,", _identity(device))
    return path(device).with_name(_file_name(identity))


def load(device: Device) -> dict[str, str]:
    """A plan's label for each product's key. A damaged file counts as missing."""
    file = path(device)
    try:
        if not file.exists():
            file = _path_without_quota(device)
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError):
        content = None
    match content:
        case {"format": version, "plans": dict(plans)} if version == FORMAT:
            if all(isinstance(label, str) for label in plans.values()):
                return plans
    warnings.warn(
        f"ignoring {file}, which is damaged; delete it, or run `tilegrad tune` again",
        stacklevel=1,
    )
    return {}


def save(device: Device, plans: Mapping[str, str]) -> None:
    content = {"format": FORMAT, "device": _identity(device), "plans": dict(plans)}
    cache.replace_file(path(device), json.dumps(content, indent=1).encode())
