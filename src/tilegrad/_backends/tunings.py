"""The plans that `tilegrad tune` has chosen: a file for each model of device and its driver."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from pathlib import Path

from tilegrad._backends import cache
from tilegrad._backends.interface import Device

FORMAT = 1


def _identity(device: Device) -> str:
    return f"{device.description}; {device.driver()}"


def path(device: Device) -> Path:
    digest = hashlib.sha256(_identity(device).encode()).hexdigest()[:16]
    return cache.folder() / "tuned" / f"{digest}.json"


def load(device: Device) -> dict[str, str]:
    """A plan's label for each product's key. A damaged file counts as missing."""
    try:
        content = json.loads(path(device).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError):
        content = None
    match content:
        case {"format": version, "plans": dict(plans)} if version == FORMAT:
            if all(isinstance(label, str) for label in plans.values()):
                return plans
    warnings.warn(
        f"ignoring {path(device)}, which is damaged; delete it, or run `tilegrad tune` again",
        stacklevel=1,
    )
    return {}


def save(device: Device, plans: Mapping[str, str]) -> None:
    content = {"format": FORMAT, "device": _identity(device), "plans": dict(plans)}
    cache.replace_file(path(device), json.dumps(content, indent=1).encode())
