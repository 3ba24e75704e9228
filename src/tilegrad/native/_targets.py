"""The systems that a library can be exported for."""

from dataclasses import dataclass
from typing import NamedTuple

from tilegrad._backends import registry
from tilegrad._backends.cpu import jit
from tilegrad._backends.cpu.device import CpuTarget
from tilegrad._backends.interface import Target
from tilegrad._backends.opencl.target import OpenClTarget
from tilegrad._errors import InputError, listed
from tilegrad._kernels.machine import Machine

HOST = "host"


def _any_gpu(*, fast_local_memory: bool) -> Machine:
    """A small GPU that asks for little more than OpenCL 1.2 promises."""
    return Machine(
        gpu=True,
        fast_local_memory=fast_local_memory,
        has_fma=False,
        has_float64=False,
        in_order=True,
        saves_registers=True,
        units=8,
        multipliers=64,
        registers=64,
        balance=24,
        threads=64,
        local_bytes=16 << 10,
        most_arguments=1024 // 16,
        largest_allocation=256 << 20,
    )


class _System(NamedTuple):
    instructions: jit.InstructionSet
    cores: int
    gpu: Machine


# On Android, LLVM leaves the register x18 to the system. Mali has no local memory of its own.
_ANDROID = jit.InstructionSet("aarch64-unknown-linux-android24", "generic", "+neon", 4, 32)
_SYSTEMS = {
    "linux-x86_64": _System(jit.AVX2, 8, _any_gpu(fast_local_memory=True)),
    "linux-aarch64": _System(jit.NEON, 4, _any_gpu(fast_local_memory=False)),
    "android-aarch64": _System(_ANDROID, 8, _any_gpu(fast_local_memory=False)),
}

_X86_64_V3 = "avx", "avx2", "fma", "bmi2"
_CHECKED_FEATURES = (
    *("sse4.2", *_X86_64_V3),
    *("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vbmi", "avx512bf16"),
)


@dataclass(frozen=True)
class Platform:
    """`target` generates the kernels: OpenCL C or, with `instructions`, machine code."""

    name: str
    target: Target
    instructions: jit.InstructionSet | None = None

    @property
    def device(self) -> str:
        return "cpu" if self.instructions else "opencl"

    @property
    def x86_features(self) -> tuple[str, ...]:
        """What the processor must have, among the features that C compilers can ask about."""
        if self.instructions is None or not self.instructions.triple.startswith("x86"):
            return ()
        if self.instructions.processor == jit.AVX2.processor:
            return _X86_64_V3
        enabled = self.instructions.features.split(",")
        return tuple(name for name in _CHECKED_FEATURES if f"+{name}" in enabled)


def platform_for(target: str | None, device: str) -> Platform:
    if device not in ("cpu", "opencl"):
        raise InputError(f"a native library runs on 'cpu' or 'opencl', not on {device!r}")
    if target is None or target == HOST:
        return _host(device)
    if target not in _SYSTEMS:
        raise InputError(f"no target is called {target!r}; use one of {listed([HOST, *_SYSTEMS])}")
    system = _SYSTEMS[target]
    if device == "cpu":
        return Platform(target, CpuTarget(system.instructions, system.cores), system.instructions)
    return Platform(target, OpenClTarget(system.gpu))


def _host(device: str) -> Platform:
    """The platform whose kernels are those that Python runs on this machine."""
    triple = jit.host().triple
    if "linux" not in triple or not triple.startswith(("x86_64", "aarch64")):
        raise InputError(
            f"a native library cannot be built for this machine ({triple}); "
            f"give one of the targets {listed(_SYSTEMS)}"
        )
    return Platform(HOST, registry.device(device).target, jit.host() if device == "cpu" else None)
