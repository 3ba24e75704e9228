"""What PyTorch scripts ask of `torch.accelerator`. It is the GPU that `auto` chooses."""

from tilegrad._backends import registry
from tilegrad._tensor import devices

__all__ = ["current_accelerator", "device_count", "is_available", "synchronize"]


def current_accelerator(check_available: bool = False) -> devices.device | None:
    """The GPU that `auto` chooses, or None. `check_available` has no effect."""
    chosen = devices.device("auto")
    return None if chosen == "cpu" else chosen


def is_available() -> bool:
    return current_accelerator() is not None


def device_count() -> int:
    """The number of devices of the current accelerator's kind."""
    chosen = current_accelerator()
    return 0 if chosen is None else len(registry.describe(chosen.type))


def synchronize(device: str | None = None, /) -> None:
    devices.synchronize(device)
