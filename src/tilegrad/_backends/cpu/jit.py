"""From LLVM IR to a function's address."""

import functools
import itertools
import os
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from tilegrad._backends import cache

LIBRARIES_PER_LINKER = 64
"""A linker keeps about 9 KB for each library that it ever held, so they take turns."""

_libraries = itertools.count()


@dataclass(frozen=True)
class InstructionSet:
    """What LLVM generates code for, and the float32 vector registers that come with it."""

    triple: str
    processor: str
    features: str
    lanes: int
    registers: int
    pair_speedup: float = 0
    converts_float16: bool = True


AVX512 = InstructionSet("x86_64-unknown-linux-gnu", "x86-64-v4", "", 16, 32)
ZEN4 = InstructionSet("x86_64-unknown-linux-gnu", "znver4", "", 16, 32, pair_speedup=2)
AVX2 = InstructionSet("x86_64-unknown-linux-gnu", "x86-64-v3", "", 8, 16)
NEON = InstructionSet("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32)


@functools.cache
def host() -> InstructionSet:
    """This processor. TILEGRAD_CPU=avx2 holds one that has AVX-512 to AVX2."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if "windows" in triple:  # LLVM's loader for COFF aborts with "Relocation overflow".
        triple += "-elf"
    if not triple.startswith("x86"):
        return InstructionSet(triple, llvm.get_host_cpu_name(), features.flatten(), 4, 32)
    if os.environ.get("TILEGRAD_CPU") == "avx2" and features.get("avx2"):
        return InstructionSet(triple, AVX2.processor, "", 8, 16)
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    registers = 32 if lanes == 16 else 16
    name, speedup = llvm.get_host_cpu_name(), 0
    if features.get("avx512bf16"):  # Intel's cores take as long over it as over two multiply-adds.
        speedup = 2 if name.startswith("znver") else 1
    f16c = bool(features.get("f16c"))
    return InstructionSet(triple, name, features.flatten(), lanes, registers, speedup, f16c)


@functools.cache
def code_generator(instructions: InstructionSet) -> Any:
    """On Windows, code reaches its constants by whole addresses; see `_linker`."""
    reloc, model = ("static", "large") if "windows" in instructions.triple else ("pic", "small")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(instructions.triple).create_target_machine(
        instructions.processor, instructions.features, opt=2, reloc=reloc, codemodel=model
    )


@functools.cache
def _passes() -> Any:
    """Made once, since llvmlite never frees them."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_aggressive_dce_pass()
    return passes


def prepared(source: str, instructions: InstructionSet) -> Any:
    """The module with its variables in registers. The kernels need no other optimisation."""
    generator = code_generator(instructions)
    if not instructions.converts_float16 and " half" in source:
        source += Path(__file__).with_name("float16.ll").read_text()
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = instructions.triple, str(generator.target_data)
    builder = llvm.create_pass_builder(generator, llvm.create_pipeline_tuning_options())
    _passes().run(module, builder)
    return module


def key(source: str, instructions: InstructionSet) -> tuple[str, ...]:
    return source, repr(instructions), str(llvm.llvm_version_info)


def object_code(source: str, instructions: InstructionSet) -> bytes:
    def make() -> bytes:
        return bytes(code_generator(instructions).emit_object(prepared(source, instructions)))

    return cache.cached(make, *key(source, instructions))


@functools.lru_cache(maxsize=1)
def _linker(turn: int) -> Any:
    """JITLink, which llvmlite lacks on Windows, keeps a kernel's code and constants together.

    The older linker maps them one by one, and aborts the process if they land over 2 GB apart, as
    they can around the ranges that a GPU's driver reserves.
    """
    code_generator(host())
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")


class Library:
    """Maps each of `symbols` to its address. Dropping it frees the code."""

    def __init__(self, source: str, *symbols: str) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(object_code(source, host()))
        builder.add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        number = next(_libraries)
        linker = _linker(number // LIBRARIES_PER_LINKER)
        self._code = builder.link(linker, f"library{number}")
        # The linker must outlive the code, and a garbage cycle is freed in no fixed order.
        weakref.finalize(self, lambda code, _: code.close(), self._code, linker).atexit = False

    def __getitem__(self, symbol: str) -> int:
        return int(self._code[symbol])
