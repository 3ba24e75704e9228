"""Code generation for one kind of NVIDIA GPU. It needs NVRTC, but no GPU and no driver."""

import re
from collections.abc import Sequence
from typing import Any

from cuda.bindings import nvrtc as bindings

from tilegrad import _lang as tl
from tilegrad._backends import cache
from tilegrad._backends.cuda import halo, mma, ptx, scan, wgmma
from tilegrad._backends.cuda.printer import CudaPrinter
from tilegrad._backends.cuda.tiles import mma as mma_tiles
from tilegrad._backends.cuda.tiles import wgmma as wgmma_tiles
from tilegrad._backends.interface import DeviceError, Places, Target
from tilegrad._graph.precision import BFLOAT16, FLOAT16, TF32, Precision
from tilegrad._kernels.attention import simt as simt_tiles
from tilegrad._kernels.attention.tiles import TilePlan, TileProblem
from tilegrad._kernels.machine import Machine
from tilegrad._kernels.matmul import simt, small_groups
from tilegrad._kernels.matmul.epilogue import MatmulPlan
from tilegrad._kernels.matmul.problem import Product
from tilegrad._kernels.scan import stepwise
from tilegrad._kernels.scan.scanner import ScanPlan, ScanProblem

nvrtc: Any = bindings


class CudaTarget(Target):
    """`capability` is as in sm_80. A card uses only the instructions of an `older` one, if given.

    For a card that NVRTC does not know, kernels are compiled to PTX, which the driver finishes.
    """

    def __init__(
        self, capability: int, units: int, shared_bytes: int, *, older: int | None = None
    ) -> None:
        known = max(each for each in nvrtc_capabilities() if each <= capability)
        self.capability, self.emits_ptx = capability, known != capability
        self.architecture = f"compute_{known}" if self.emits_ptx else f"sm_{known}"
        if self.architecture == "sm_90":
            self.architecture = "sm_90a"
        self.generation = min(known, older or known)
        self.turing = self.generation < 80
        self.tensor_cores = (FLOAT16,) if self.turing else (BFLOAT16, FLOAT16, TF32)
        self.warpgroups = self.architecture == "sm_90a" and not older
        super().__init__(
            Machine(
                gpu=True,
                units=units,
                threads=256,
                most_threads=512,
                warp=32,
                most_registers=256,
                local_bytes=shared_bytes,
                most_arguments=512,
            )
        )

    @property
    def most_tile_sums(self) -> int:  # type: ignore[override]
        """`mma.sync` would rather form the scores again than give a warp only 16 rows."""
        return 256 if self.warpgroups else 128

    def plans(self, product: Product) -> Sequence[MatmulPlan]:
        if small_groups.suits(product):
            return small_groups.plans(product, self.machine)
        if not (instruction := self._mma(product.precision)):
            return simt.plans(product, self.machine)
        by_warpgroups = wgmma.plans(product, self.machine) if self.warpgroups else []
        by_warps = (
            x for loop in (mma, halo) for x in loop.plans(product, instruction, self.machine)
        )
        return [*by_warpgroups, *by_warps]

    def tile_plan(self, job: TileProblem) -> TilePlan | None:
        if not (instruction := self._mma(job.precision)):
            return simt_tiles.tile_plan(job, self.machine)
        if self.warpgroups and job.precision.is_mixed:
            return wgmma_tiles.tile_plan(job, self.machine)
        return mma_tiles.tile_plan(job, instruction, self.machine)

    def scan_plan(self, problem: ScanProblem) -> ScanPlan:
        """Teams suit few sequences. They use the tensor cores only for 16-bit floats."""
        instruction = self._mma(problem.precision) if problem.precision.is_mixed else None
        plan = scan.scan_plan(problem, instruction, self.machine)
        if not plan or (plan.tiles > 3 * plan.teams and stepwise.suits(problem, self.machine)):
            return super().scan_plan(problem)
        return plan

    def _mma(self, precision: Precision) -> ptx.Mma | None:
        usable = precision in self.tensor_cores
        return ptx.Mma(precision.operands, self.generation) if usable else None

    def reads_along_k(self, precision: Precision) -> bool:
        return self.warpgroups and precision is TF32

    def source(self, kernel: tl.Kernel, places: Places) -> str:
        return CudaPrinter(kernel, turing=self.turing).source()

    def binary(self, source: str) -> bytes:
        key = source, self.architecture, str(nvrtc_version())
        return cache.cached(lambda: self.compile(source)[0], *key)

    def compile(self, source: str) -> tuple[bytes, str]:
        """Machine code or PTX, and the report of spills, which NVRTC's own cache drops."""
        options = [f"--gpu-architecture={self.architecture}", "--fmad=false"]
        options += ["--ptxas-options=-v", "--no-cache"]
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
        try:
            (status,) = nvrtc.nvrtcCompileProgram(
                program, len(options), [*map(str.encode, options)]
            )
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            report = log.decode().strip("\0")
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                errors = "\n".join(re.findall(r".*(?:error|fatal).*", report)[:5]) or report
                raise DeviceError(f"NVRTC cannot compile for {self.architecture}:\n{errors}")
            if self.emits_ptx:
                binary = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
                nvrtc.nvrtcGetPTX(program, binary)
            else:
                binary = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
                nvrtc.nvrtcGetCUBIN(program, binary)
            return binary, report
        finally:
            nvrtc.nvrtcDestroyProgram(program)


def nvrtc_version() -> tuple[int, ...]:
    try:
        return tuple(nvrtc.nvrtcVersion()[1:])
    except (RuntimeError, OSError) as error:
        raise DeviceError('cuda needs NVRTC; run: pip install "nvidia-cuda-nvrtc==13.*"') from error


def nvrtc_capabilities() -> list[int]:
    """The cards that NVRTC has machine code for, such as 80 for sm_80."""
    return list(nvrtc.nvrtcGetSupportedArchs()[1])
