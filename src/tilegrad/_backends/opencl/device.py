"""OpenCL devices, through PyOpenCL. GPUs are numbered first."""

import atexit
import contextlib
import ctypes
import functools
import linecache
import os
import sys
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import numpy as np
import pyopencl

from tilegrad import _lang as tl
from tilegrad._backends import cache
from tilegrad._backends.interface import Device, DeviceError, Replay, Step, TooLarge
from tilegrad._backends.opencl.hardware import is_gpu, machine_of
from tilegrad._backends.opencl.launch import Launch
from tilegrad._backends.opencl.printer import by_slot
from tilegrad._backends.opencl.target import OpenClTarget

cl: Any = pyopencl

MOST_QUEUED = 2048
"""Launches in flight. Display drivers reset a GPU whose queue grows too long."""

_OUT_OF_MEMORY = {
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
}

P = ParamSpec("P")
T = TypeVar("T")


def _explained(function: Callable[P, T]) -> Callable[P, T]:
    """Raises the driver's errors as ours. Most drivers allocate only when memory is first used."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return function(*arguments, **options)
        except cl.Error as error:
            if isinstance(error, cl.MemoryError) or error.code in _OUT_OF_MEMORY:
                raise DeviceError(
                    f"the OpenCL device is out of memory ({error}); use a smaller batch, or close "
                    "other programs that use it"
                ) from error
            raise DeviceError(
                f"the OpenCL driver has failed ({error}); use another device, and report this "
                "with the output of `tilegrad check` for this one"
            ) from error

    return call


class OpenClReplay(Replay):
    """Each launch has a kernel object of its own, which keeps its arguments between runs."""

    def __init__(self, device: "OpenClDevice", steps: Sequence[Step], programs: list[Any]) -> None:
        self.device, self.programs = device, programs
        self.launches: list[Launch] = []
        self.owners: list[int] = []
        self.users: defaultdict[int, list[tuple[Any, int]]] = defaultdict(list)
        self.bound: dict[int, Any] = {}
        for owner, (step, program) in enumerate(zip(steps, programs, strict=True)):
            kernel = cl.Kernel(program.built, "run")
            device.check_fit(kernel, step.kernel)
            slots = by_slot(step.kernel, step.places)
            for position, slot in enumerate(slots):
                self.users[slot].append((kernel, position))
            for position, buffer in enumerate(step.kernel.buffers, len(slots)):
                kernel.set_arg(position, np.uint32(step.places[buffer].offset // 256))
            for groups in device.target.slices(step.kernel):
                self.launches.append(Launch(device.queue, kernel, groups, step.kernel.threads))
                self.owners.append(owner)

    @_explained
    def bind(self, slot: int, memory: "_Memory") -> None:
        if self.bound.get(slot) is not memory.identity:
            self.bound[slot] = memory.identity
            for kernel, position in self.users[slot]:
                kernel.set_arg(position, memory.buffer)

    @_explained
    def run(self) -> None:
        self.device.make_room(len(self.launches))
        for launch in self.launches:
            launch.start()

    @_explained
    def profile(self) -> list[float]:
        self.device.synchronize()
        timed = cl.command_queue_properties.PROFILING_ENABLE
        queue = cl.CommandQueue(self.device.context, properties=timed)
        events = [launch.with_event(queue) for launch in self.launches]
        queue.finish()
        seconds = [(event.profile.end - event.profile.start) * 1e-9 for event in events]
        return [float(each) for each in np.bincount(self.owners, seconds)]


class _Memory:
    """A replay remembers `identity`, which unlike the buffer costs nothing to keep."""

    def __init__(self, buffer: Any) -> None:
        self.buffer, self.identity = buffer, object()


class _Program:
    def __init__(self, built: Any, key: tuple[str, ...], *, saved: bool) -> None:
        self.built, self.key, self.saved = built, key, saved


def _keep_for_good(*things: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(things))


class OpenClDevice(Device):
    target: OpenClTarget

    def __init__(self, name: str, handle: Any) -> None:
        super().__init__(name, OpenClTarget(machine_of(handle)))
        self.handle, self.capacity = handle, handle.global_mem_size
        self.pool_bytes = self.capacity // 16  # An integrated GPU's memory is the host's too.
        self.context = cl.Context([handle])
        self._queue, self._is_forked = cl.CommandQueue(self.context), False
        self._programs: weakref.WeakValueDictionary[str, _Program] = weakref.WeakValueDictionary()
        self._queued, self._milestone = 0, None
        self._uploads: list[Any] = []
        self._handed_out: weakref.WeakSet[_Memory | Replay] = weakref.WeakSet()
        atexit.register(self._abandon)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._disown)

    @property
    def queue(self) -> Any:
        if self._is_forked:  # The driver's threads have stayed behind, so a call would hang.
            raise DeviceError(
                f"{self.name} was opened before this process was forked; "
                "start the process with multiprocessing's spawn method"
            )
        return self._queue

    def _disown(self) -> None:
        """What a forked child releases, NVIDIA's driver takes away from its parent."""
        self._is_forked = True
        _keep_for_good(self, *self._handed_out, *self._programs.values())

    def _abandon(self) -> None:
        """Some drivers crash if work is running or programs are released as the process ends."""
        with contextlib.suppress(DeviceError):
            self.synchronize()
        _keep_for_good(self.context, self._queue, *self._programs.values())

    def driver(self) -> str:
        return f"{self.handle.platform.version.strip()}, driver {self.handle.driver_version}"

    def reserve(self, nbytes: int) -> _Memory:
        try:
            memory = _Memory(cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, nbytes))
        except cl.Error as error:
            raise DeviceError(
                f"{self.name} has no room for {nbytes:,} more bytes; use a smaller batch"
            ) from error
        self._handed_out.add(memory)
        return memory

    @_explained
    def upload(self, memory: _Memory, data: np.ndarray[Any, Any]) -> None:
        """Small data, such as a learning rate, is copied so that the host need not wait."""
        if data.size > 4096 or len(self._uploads) > 256:
            cl.enqueue_copy(self.queue, memory.buffer, data)
            self._uploads.clear()
        else:
            event = cl.enqueue_copy(self.queue, memory.buffer, data.copy(), is_blocking=False)
            self._uploads.append(event)

    @_explained
    def download(self, memory: _Memory, data: np.ndarray[Any, Any]) -> None:
        cl.enqueue_copy(self.queue, data, memory.buffer)
        self._uploads.clear()

    @_explained
    def copy(self, target: _Memory, source: _Memory, nbytes: int, offset: int = 0) -> None:
        cl.enqueue_copy(
            self.queue, target.buffer, source.buffer, byte_count=nbytes, src_offset=offset
        )

    @_explained
    def synchronize(self) -> None:
        self.queue.finish()

    def make_room(self, launches: int) -> None:
        """Before so many more, wait until few enough are in flight."""
        queue = self.queue
        if self._queued > MOST_QUEUED // 2:
            if self._milestone is not None:
                self._milestone.wait()
            self._queued, self._milestone = 0, cl.enqueue_marker(queue)
        self._queued += launches

    @_explained
    def record(self, steps: Sequence[Step]) -> Replay:
        sources = list(dict.fromkeys(step.source for step in steps))
        builders = 1 if self.target.machine.emulated or "Oclgrind" in self.handle.name else None
        with warnings.catch_warnings(), ThreadPoolExecutor(builders) as pool:
            warnings.simplefilter("ignore", cl.CompilerWarning)
            programs = dict(zip(sources, pool.map(self._program, sources), strict=True))
            # Older versions of PyOpenCL warn when two kernels have the same name.
            warnings.filterwarnings("ignore", "Overwriting existing generated code")
            replay = OpenClReplay(self, steps, [programs[step.source] for step in steps])
        self._handed_out.add(replay)
        for name in [each for each in list(linecache.cache) if "pyopencl invoker" in each]:
            linecache.cache.pop(name, None)  # PyOpenCL leaves some source there for each kernel.
        for program in programs.values():  # Some drivers have no binary until a kernel exists.
            if not program.saved:
                program.saved = True
                cache.write(program.built.get_info(cl.program_info.BINARIES)[0], *program.key)
        return replay

    def _program(self, source: str) -> _Program:
        program = self._programs.get(source)
        if program is None:
            program = self._programs[source] = self._build(source)
        return program

    def _build(self, source: str) -> _Program:
        handle = self.handle
        key = source, handle.name, handle.driver_version, handle.platform.version
        if binary := cache.read(*key):
            try:
                built = cl.Program(self.context, [handle], [binary]).build()
                cl.Kernel(built, "run")
                return _Program(built, key, saved=True)
            except cl.Error:
                pass  # The driver has changed its mind about its own binary: build it again.
        try:
            built = cl.Program(self.context, source).build(cache_dir=False)
        except cl.Error as error:
            raise DeviceError(
                f"the driver of {self.name} cannot build a kernel; use another device, and report "
                f"this with the output of `tilegrad check --device {self.name}`. {error}"
            ) from error
        return _Program(built, key, saved=False)

    def check_fit(self, built: Any, kernel: tl.Kernel) -> None:
        """A driver may allow a kernel fewer threads than the device has, once it is built."""
        info = cl.kernel_work_group_info
        threads = built.get_work_group_info(info.WORK_GROUP_SIZE, self.handle)
        local_bytes = built.get_work_group_info(info.LOCAL_MEM_SIZE, self.handle)
        if threads < kernel.threads or local_bytes > self.handle.local_mem_size:
            raise TooLarge(kernel.threads)


@functools.cache
def _handles() -> list[Any]:
    """One broken driver does not hide the others."""
    handles = []
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                handles += platform.get_devices()
    if not handles:
        raise DeviceError(
            "no OpenCL driver was found. Install your GPU maker's (on Linux: intel-opencl-icd, "
            "mesa-opencl-icd or nvidia-opencl-icd); Mesa's Rusticl may also need RUSTICL_ENABLE "
            "set to your driver's name, such as radeonsi"
        )
    return sorted(handles, key=lambda handle: not is_gpu(handle))


def gpus() -> list[int]:
    return [number for number, handle in enumerate(_handles()) if is_gpu(handle)]


def identity(number: int) -> str:
    """The model of a device and the version of its driver."""
    handle = _handles()[number]
    return f"{handle.name}; {handle.driver_version}; {handle.platform.version}"


def describe() -> list[str]:
    return [
        f"{each.name.strip()}, {each.global_mem_size / 2**30:.1f} GiB, {each.platform.name}"
        for each in _handles()
    ]


@_explained
def open_device(number: int) -> Device:
    return OpenClDevice(f"opencl:{number}" if number else "opencl", _handles()[number])
