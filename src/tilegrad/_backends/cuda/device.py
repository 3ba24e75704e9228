"""CUDA devices. Each works in its primary context, on one stream."""

import functools
import os
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tilegrad._backends.cuda.driver import SUCCESS, checked, cu, is_pinned
from tilegrad._backends.cuda.graph import CudaReplay, Function
from tilegrad._backends.cuda.target import CudaTarget, nvrtc_version
from tilegrad._backends.interface import Device, DeviceError, Replay, Step

_OLDER = {"mma": (80, 1 << 20), "turing": (75, 64 << 10)}
"""The capability whose instructions are used, and the most shared memory."""


def _attribute(handle: Any, name: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(cu.cuDeviceGetAttribute(attribute, handle)))


def _capability(handle: Any) -> int:
    major, minor = (_attribute(handle, f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
    return 10 * major + minor


class CudaDevice(Device):
    """TILEGRAD_CUDA holds a card to older kernels: those of sm_80 (`mma`) or of `turing`."""

    target: CudaTarget
    DRIVER_BYTES = 512 << 20  # About what a context takes for itself.

    def __init__(self, name: str, handle: Any) -> None:
        if (capability := _capability(handle)) < 75:
            raise DeviceError(
                f"CUDA 13 needs sm_75 or later, and this is sm_{capability}; use opencl"
            )
        shared = _attribute(handle, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        older, room = _OLDER.get(os.environ.get("TILEGRAD_CUDA", ""), (None, shared))
        units = _attribute(handle, "MULTIPROCESSOR_COUNT")
        target = CudaTarget(capability, units, min(shared, room), older=older)
        super().__init__(name, target)
        self.context = checked(cu.cuDevicePrimaryCtxRetain(handle))
        checked(cu.cuCtxSetCurrent(self.context))
        self.stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self.capacity = int(checked(cu.cuDeviceTotalMem(handle))) - self.DRIVER_BYTES
        self.pool_bytes = self.capacity // 8
        self._loaded: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()

    def enter(self) -> Any:
        """Make this the calling thread's device, and return its stream."""
        cu.cuCtxSetCurrent(self.context)
        return self.stream

    def driver(self) -> str:
        major, minor = divmod(checked(cu.cuDriverGetVersion()) // 10, 100)
        compiler = ".".join(map(str, nvrtc_version()))
        return f"CUDA {major}.{minor}, NVRTC {compiler}" + ", wgmma" * self.target.warpgroups

    def reserve(self, nbytes: int) -> int:
        self.enter()
        return int(checked(cu.cuMemAlloc(nbytes)))

    def release(self, memory: int) -> None:
        cu.cuStreamSynchronize(self.enter())
        cu.cuMemFree(memory)

    def address(self, memory: int) -> int:
        return memory

    def over(self, array: np.ndarray[Any, Any]) -> int:
        return array.ctypes.data

    def stream_handle(self) -> int:
        return int(self.stream)

    def upload(self, memory: int, data: np.ndarray[Any, Any]) -> None:
        """The driver reads pageable memory during the call, but pinned memory in its own time."""
        checked(cu.cuMemcpyHtoDAsync(memory, data.ctypes.data, data.size, self.enter()))
        if is_pinned(data.ctypes.data):
            self.synchronize()

    def download(self, memory: int, data: np.ndarray[Any, Any]) -> None:
        checked(cu.cuMemcpyDtoHAsync(data.ctypes.data, memory, data.size, self.enter()))
        self.synchronize()

    def copy(self, target: int, source: int, nbytes: int, offset: int = 0) -> None:
        checked(cu.cuMemcpyDtoDAsync(target, source + offset, nbytes, self.enter()))

    def synchronize(self) -> None:
        checked(cu.cuStreamSynchronize(self.enter()))

    def record(self, steps: Sequence[Step]) -> Replay:
        self.enter()
        functions = {step.source: self._loaded.get(step.source) for step in steps}
        missing = sorted((s for s in functions if functions[s] is None), key=len, reverse=True)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for source, binary in zip(missing, pool.map(self.target.binary, missing), strict=True):
                limit = self.target.machine.local_bytes
                functions[source] = self._loaded[source] = Function(binary, limit)
        loaded = [self._loaded[step.source] for step in steps]
        return CudaReplay(steps, loaded, self.enter)


@functools.cache
def _handles() -> list[Any]:
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise DeviceError("no NVIDIA driver was found; install version 580 or later") from error
    if status != SUCCESS:
        raise DeviceError(f"no NVIDIA GPU can be used ({status.name}); see what nvidia-smi says")
    if checked(cu.cuDriverGetVersion()) < 13000:
        raise DeviceError("the NVIDIA driver is too old for CUDA 13; install version 580 or later")
    nvrtc_version()
    return [checked(cu.cuDeviceGet(number)) for number in range(checked(cu.cuDeviceGetCount()))]


def gpus() -> list[int]:
    return [number for number, handle in enumerate(_handles()) if _capability(handle) >= 75]


def describe() -> list[str]:
    lines = []
    for handle in _handles():
        name = checked(cu.cuDeviceGetName(128, handle)).split(b"\0")[0].decode()
        memory = checked(cu.cuDeviceTotalMem(handle)) / 2**30
        lines.append(f"{name}, {memory:.1f} GiB, sm_{_capability(handle)}")
    return lines


def open_device(number: int) -> Device:
    return CudaDevice(f"cuda:{number}" if number else "cuda", _handles()[number])
