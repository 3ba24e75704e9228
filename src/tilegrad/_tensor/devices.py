"""Finding devices, and waiting for them."""

import contextlib
import operator
from typing import Self

from tilegrad._backends import registry
from tilegrad._backends.interface import Device, DeviceError
from tilegrad._runtime import tape
from tilegrad._runtime.context import Context


class device(str):
    """A device's name, with PyTorch's attributes. It equals the plain string."""

    __slots__ = ()

    def __new__(cls, type: str, index: int | None = None) -> Self:
        name = registry.device("auto").name if type == "auto" else type
        return super().__new__(
            cls, (name if index is None else f"{name}:{index}").removesuffix(":0")
        )

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return None if self == "cpu" else int(self.partition(":")[2] or 0)


def named(device: str) -> Device:
    if not isinstance(device, str):
        raise TypeError(f"a device is a string such as 'cpu', 'cuda' or 'auto', not {device!r}")
    return registry.device(device)


def cuda_name(device: str | int | None) -> str:
    """A CUDA device, given by its name or number, or else the first."""
    if not isinstance(device, str):
        return f"cuda:{device or 0}"
    if not device.startswith("cuda"):
        raise ValueError(f"{device!r} is not a CUDA device; use .to(device) or tg.synchronize")
    return device


def home(device: str | None) -> Device:
    """Where a new tensor goes. In a compiled function, the default is the function's device."""
    call = tape.thread.call
    if device is None and call is not None and call.device is not None:
        return call.device
    return named("cpu" if device is None else device)


def devices() -> list[str]:
    """The names of the devices that this machine can use."""
    names: list[str] = []
    for kind in reversed(registry.KINDS):
        with contextlib.suppress(DeviceError):
            names += registry.describe(kind)
    return names


def synchronize(device: str | None = None) -> None:
    """Run what has been recorded, and wait for one device or all in use.

    It raises if a label or an index of this thread's was out of range.
    """
    tape.needs_python("a device is waited for")
    tape.flush()
    for context in Context.opened() if device is None else [Context.of(named(device))]:
        context.device.synchronize()
        tape.thread.tape(context.device).raise_failed_check()


def set_num_threads(threads: int, /) -> None:
    """Set how many threads the `cpu` device uses. Results do not depend on it."""
    if operator.index(threads) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {threads}")
    tape.needs_python("the number of threads is set")
    named("cpu").host_threads = threads
