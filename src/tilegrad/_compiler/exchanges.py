"""Launches that are not kernels: they start or finish a sum over all ranks, in place."""

from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._graph import ops


@dataclass(eq=False)
class Exchange(tl.Kernel):
    """It has no code. It is scheduled like a kernel that overwrites its one buffer."""

    starts: bool = False


def exchange(op: ops.Message, buffer: tl.Buffer) -> Exchange:
    name, nothing = f"{type(op).__name__.lower()}_{buffer.size}", tl.Value(tl.Type.INDEX)
    launch = Exchange(name, 0, 0, nothing, nothing, starts=isinstance(op, ops.Send))
    launch.arguments[buffer] = None
    launch.written.add(buffer)
    return launch
