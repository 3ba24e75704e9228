"""A step as one CUDA graph. Launches that do not wait for each other run side by side."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilegrad import _lang as tl
from tilegrad._backends.cuda.driver import checked, cu, encode
from tilegrad._backends.cuda.tensor_maps import Im2colMap, TiledMap
from tilegrad._backends.interface import Replay, Step


class Function:
    """A loaded kernel."""

    def __init__(self, binary: bytes, shared_bytes: int) -> None:
        module = checked(cu.cuModuleLoadData(binary))
        weakref.finalize(self, cu.cuModuleUnload, module).atexit = False
        self.handle = checked(cu.cuModuleGetFunction(module, b"run"))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cu.cuFuncSetAttribute(self.handle, limit, shared_bytes))


class _Launch:
    """A kernel with its arguments. The driver copies them from `values`, 128 bytes for each."""

    def __init__(self, step: Step, function: Function) -> None:
        self.step, self.function, self.node = step, function, None
        kernel = step.kernel
        self.arguments = list(kernel.arguments)
        self.values = np.zeros((len(self.arguments) + 1, 16), np.uint64)
        self.pointers = self.values.ctypes.data + 128 * np.arange(len(self.values))
        self.parameters = parameters = cu.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.sharedMemBytes = function.handle, kernel.local_bytes
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = kernel.groups, 1, 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = kernel.threads, 1, 1
        parameters.kernelParams = self.pointers.ctypes.data

    def set_argument(self, number: int, address: int) -> None:
        argument = self.arguments[number]
        if isinstance(argument, TiledMap | Im2colMap):
            self.values[number] = np.frombuffer(encode(argument, address), np.uint64)
        else:
            self.values[number, 0] = address

    def start(self, stream: Any) -> None:
        kernel = self.step.kernel
        shape = kernel.groups, 1, 1, kernel.threads, 1, 1, kernel.local_bytes
        arguments = self.function.handle, *shape, stream, self.pointers.ctypes.data
        if kernel.cooperative:
            checked(cu.cuLaunchCooperativeKernel(*arguments))
        else:
            checked(cu.cuLaunchKernel(*arguments, 0))

    def add_to(self, graph: Any, earlier: Sequence["_Launch"]) -> None:
        nodes = [each.node for each in earlier]
        self.node = checked(
            cu.cuGraphAddKernelNode(graph, nodes or None, len(nodes), self.parameters)
        )
        if self.step.kernel.cooperative:
            value, name = cu.CUkernelNodeAttrValue(), cu.CUkernelNodeAttrID
            value.cooperative = 1
            attribute = name.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            checked(cu.cuGraphKernelNodeSetAttribute(self.node, attribute, value))


class CudaReplay(Replay):
    """Binding other memory patches just the launches that use it; nothing is ever copied."""

    def __init__(
        self,
        steps: Sequence[Step],
        functions: Sequence[Function],
        enter: Callable[[], Any],
    ) -> None:
        self.launches = [_Launch(*pair) for pair in zip(steps, functions, strict=True)]
        self.enter = enter
        self.users: defaultdict[int, list[tuple[_Launch, int, int]]] = defaultdict(list)
        for launch in self.launches:
            for number, each in enumerate(launch.arguments):
                place = launch.step.places[each if isinstance(each, tl.Buffer) else each.buffer]
                self.users[place.slot].append((launch, number, place.offset))
        self.bound: dict[int, int] = {}
        self.changed: set[_Launch] = set()
        self.graph: Any = None

    def bind(self, slot: int, memory: int) -> None:
        if self.bound.get(slot) != memory:
            self.bound[slot] = memory
            self.enter()
            for launch, number, offset in self.users[slot]:
                launch.set_argument(number, memory + offset)
                self.changed.add(launch)

    def run(self) -> None:
        stream = self.enter()
        if len(self.launches) < 3:
            for launch in self.launches:
                launch.start(stream)
            return
        if self.graph is None:
            self._instantiate()
        while self.changed:
            launch = self.changed.pop()
            checked(cu.cuGraphExecKernelNodeSetParams(self.graph, launch.node, launch.parameters))
        checked(cu.cuGraphLaunch(self.graph, stream))

    def _instantiate(self) -> None:
        graph = checked(cu.cuGraphCreate(0))
        weakref.finalize(self, cu.cuGraphDestroy, graph).atexit = False
        for launch in self.launches:
            launch.add_to(graph, [self.launches[each] for each in launch.step.after])
        self.graph = checked(cu.cuGraphInstantiate(graph, 0))
        weakref.finalize(self, cu.cuGraphExecDestroy, self.graph).atexit = False
        self.changed.clear()

    def profile(self) -> list[float]:
        """The launches go one by one, each between two events. That adds about 2 us to each."""
        stream = self.enter()
        events = [checked(cu.cuEventCreate(0)) for _ in range(len(self.launches) + 1)]
        checked(
            cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        )
        external = cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL.value
        checked(cu.cuEventRecordWithFlags(events[0], stream, external))
        for launch, event in zip(self.launches, events[1:], strict=True):
            launch.start(stream)
            checked(cu.cuEventRecordWithFlags(event, stream, external))
        graph = checked(cu.cuStreamEndCapture(stream))
        runnable = checked(cu.cuGraphInstantiate(graph, 0))
        checked(cu.cuGraphLaunch(runnable, stream))
        checked(cu.cuStreamSynchronize(stream))
        seconds = [
            checked(cu.cuEventElapsedTime(*pair)) / 1e3 for pair in itertools.pairwise(events)
        ]
        cu.cuGraphExecDestroy(runnable)
        cu.cuGraphDestroy(graph)
        for event in events:
            cu.cuEventDestroy(event)
        return seconds
