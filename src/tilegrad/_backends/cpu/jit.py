"""From LLVM IR to a function's address."""

import functools
import itertools
import os
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from tilegrad._backends import cache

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


AVX512 = InstructionSet("x86_64-unknown-linux-gnu", "x86-64-v4", "", 16, 32)
ZEN4 = InstructionSet("x86_64-unknown-linux-gnu", "znver4", "", 16, 32, pair_speedup=2)
AVX2 = InstructionSet("x86_64-unknown-linux-gnu", "x86-64-v3", "", 8, 16)
NEON = InstructionSet("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32)


@functools.cache
def host() -> InstructionSet:
    """This processor. TILEGRAD_CPU=avx2 holds one that has AVX-512 to AVX2."""
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if not triple.startswith("x86"):
        return InstructionSet(triple, llvm.get_host_cpu_name(), features.flatten(), 4, 32)
    if os.environ.get("TILEGRAD_CPU") == "avx2" and features.get("avx2"):
        return InstructionSet(triple, AVX2.processor, "", 8, 16)
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    registers = 32 if lanes == 16 else 16
    name, speedup = llvm.get_host_cpu_name(), 0
    if features.get("avx512bf16"):  # Intel's cores take as long over it as over two multiply-adds.
        speedup = 2 if name.startswith("znver") else 1
    return InstructionSet(triple, name, features.flatten(), lanes, registers, speedup)


@functools.cache
def code_generator(instructions: InstructionSet) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(instructions.triple).create_target_machine(
        instructions.processor, instructions.features, opt=2, reloc="pic", codemodel="small"
    )


def prepared(source: str, instructions: InstructionSet) -> Any:
    """The module with its variables in registers. The kernels need no other optimisation."""
    generator = code_generator(instructions)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = instructions.triple, str(generator.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_sccp_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, llvm.create_pass_builder(generator, llvm.create_pipeline_tuning_options()))
    return module


def object_code(source: str, instructions: InstructionSet) -> bytes:
    def make() -> bytes:
        return bytes(code_generator(instructions).emit_object(prepared(source, instructions)))

    return cache.cached(make, source, repr(instructions), str(llvm.llvm_version_info))


@functools.cache
def _linker() -> Any:
    code_generator(host())
    return llvm.create_lljit_compiler()


def load(source: str, *symbols: str) -> Any:
    """A library that maps each of `symbols` to its address. Dropping it frees the code."""
    builder = llvm.JITLibraryBuilder().add_object_img(object_code(source, host()))
    builder.add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    return builder.link(_linker(), f"library{next(_libraries)}")
