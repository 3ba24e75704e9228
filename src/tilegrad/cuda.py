"""What PyTorch scripts ask of `torch.cuda`. To use any kind of GPU, name the device `auto`."""

import contextlib

from tilegrad._backends import registry
from tilegrad._backends.interface import DeviceError
from tilegrad._tensor import devices, seeds

__all__ = [
    "device_count",
    "get_device_name",
    "is_available",
    "manual_seed",
    "manual_seed_all",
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


manual_seed = manual_seed_all = seeds.manual_seed  # All devices share one seed.
