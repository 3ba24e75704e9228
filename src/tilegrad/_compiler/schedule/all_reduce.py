"""Launches that are not kernels: they start or finish a sum over all ranks, in place."""

from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._graph import ops


@dataclass(eq=False)
class AllReduceLaunch(tl.Kernel):
    """It has no code. It is scheduled like a kernel that overwrites its one buffer."""

    starts: bool = False


def all_reduce_launch(op: ops.AllReduce, buffer: tl.Buffer) -> AllReduceLaunch:
    starts, nothing = isinstance(op, ops.AllReduceStart), tl.Value(tl.Type.INDEX)
    name = f"all_reduce_{'start' if starts else 'wait'}_{buffer.size}"
    launch = AllReduceLaunch(name, 0, 0, nothing, nothing, starts=starts)
    launch.arguments[buffer] = None
    launch.written.add(buffer)
    return launch
