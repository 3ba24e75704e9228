"""Launches that ask for no event.

PyOpenCL asks for one every time, and on an H200 each then holds the next kernel up for about 2 us.
"""

import ctypes
import sys
from typing import Any

import pyopencl

cl: Any = pyopencl

_enqueue = ctypes.CDLL(
    "OpenCL.dll" if sys.platform == "win32" else cl._cl.__file__
).clEnqueueNDRangeKernel


class Launch:
    """Some `groups` of a kernel, for one queue."""

    def __init__(self, queue: Any, kernel: Any, groups: range, threads: int) -> None:
        offset = (groups.start * threads,) if groups.start else None
        self._queue, self._kernel = queue, kernel
        self._shape = (len(groups) * threads,), (threads,), offset
        size, local, start = (each and (ctypes.c_size_t * 1)(*each) for each in self._shape)
        handles = (ctypes.c_void_p(each.int_ptr) for each in (queue, kernel))
        self._arguments = *handles, 1, start, size, local, 0, None, None

    def start(self) -> None:
        """PyOpenCL repeats a launch that the driver refuses, and raises its error."""
        if _enqueue(*self._arguments):
            self.with_event(self._queue)

    def with_event(self, queue: Any) -> Any:
        return cl.enqueue_nd_range_kernel(queue, self._kernel, *self._shape)
