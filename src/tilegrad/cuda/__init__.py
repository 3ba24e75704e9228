"""What PyTorch scripts ask of `torch.cuda`. To use any kind of GPU, name the device `auto`."""

import contextlib
from typing import TYPE_CHECKING

from tilegrad._backends import registry
from tilegrad._backends.interface import DeviceError
from tilegrad._missing import explaining as _explaining
from tilegrad._tensor import devices, seeds
from tilegrad.cuda import amp

__all__ = [
    "amp",
    "current_device",
    "device_count",
    "get_device_name",
    "is_available",
    "manual_seed",
    "manual_seed_all",
    "set_device",
    "synchronize",
]


def device_count() -> int:
    with contextlib.suppress(DeviceError):
        return len(registry.describe("cuda"))
    return 0


def is_available() -> bool:
    return devices.named("auto").name == "cuda" if device_count() else False


def get_device_name(device: str | int | None = None) -> str:
    return devices.named(devices.cuda_name(device)).description.partition(",")[0]


def synchronize(device: str | int | None = None) -> None:
    devices.synchronize(devices.cuda_name(device))


def current_device() -> int:
    return 0


def set_device(device: str | int) -> None:
    """The name `cuda` always means the first card, so only that one can be chosen."""
    if devices.device(name := devices.cuda_name(device)) != "cuda":
        raise NotImplementedError(
            f"'cuda' always means the first card; use .to({name!r}), or set CUDA_VISIBLE_DEVICES"
        )
    devices.named(name)


manual_seed = manual_seed_all = seeds.manual_seed  # All devices share one seed.

if not TYPE_CHECKING:
    __getattr__ = _explaining(__name__)
