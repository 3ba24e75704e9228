"""What `plan` and `profile` report."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilegrad._runtime.tape import Job


@dataclass(frozen=True)
class Launch:
    """`operations` counts a matrix product's arithmetic, and `bytes` the buffers it touches."""

    name: str
    source: str
    operations: int
    bytes: int
    seconds: float | None = None

    def __repr__(self) -> str:
        time = "" if self.seconds is None else f", {self.seconds * 1e6:.1f} us"
        return f"Launch({self.name}{time})"


@dataclass(frozen=True)
class CallPlan:
    """`peak_bytes` is all the device memory of a step: state, arguments, results and scratch.

    If the function's Python runs at every call, `obstacle` names the line that causes it, and why.
    """

    peak_bytes: int
    launches: tuple[Launch, ...]
    obstacle: str | None = None

    @property
    def skips_python(self) -> bool:
        return self.obstacle is None


def plan_of(jobs: Sequence[Job], obstacle: str | None, *, timed: bool) -> CallPlan:
    launches = []
    for job in jobs:
        seconds = job.program.profile(job.inputs, job.numbers) if timed else None
        for number, step in enumerate(job.program.executable.program.steps):
            kernel, time = step.kernel, (seconds and seconds[number]) or None
            touched = sum(each.nbytes for each in kernel.buffers)
            launches.append(Launch(kernel.name, step.source, kernel.operations, touched, time))
    peak = max((job.program.executable.program.peak_bytes for job in jobs), default=0)
    return CallPlan(peak, tuple(launches), obstacle)
