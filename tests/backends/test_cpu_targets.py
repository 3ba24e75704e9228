"""Code for each instruction set is generated anywhere, and each set of tiles runs on the host."""

import re
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.engine import harness, table
from tests.engine.table import CASES
from tilegrad import _lang as tl
from tilegrad import nn, optim
from tilegrad._backends import registry
from tilegrad._backends.cpu import jit, pool, registers, small_groups
from tilegrad._backends.cpu.device import CpuDevice, CpuTarget
from tilegrad._graph import ops
from tilegrad._graph.node import detach
from tilegrad._graph.precision import BFLOAT16

SETS = {"avx512": jit.AVX512, "avx2": jit.AVX2, "neon": jit.NEON}
MULTIPLY_ADD = {
    "avx512": r"vfmadd\w+ps\s.*%zmm",
    "avx2": r"vfmadd\w+ps\s.*%ymm",
    "neon": r"fmla\s+v\d+\.4s",
}
ELF_MACHINE = {"avx512": 62, "avx2": 62, "neon": 183}


def training_plan():
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.GELU(), nn.Dropout(), nn.Flatten(), nn.Linear(1024, 10)),
    )
    optimizer = optim.AdamW(model.parameters())

    @tg.compile
    def step(images, labels):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    images, labels = np.zeros((8, 3, 12, 12), np.float32), np.zeros(8, np.int64)
    return lambda: step.plan(images, labels)


@pytest.mark.parametrize("name", SETS)
def test_a_training_step_compiles_to_vector_instructions(name, monkeypatch):
    instructions, plan = SETS[name], training_plan()
    monkeypatch.setattr(registry.device("cpu"), "target", CpuTarget(instructions, cores=4))
    launches = plan().launches
    for source in [pool.runtime_source(instructions), *(each.source for each in launches)]:
        code = jit.object_code(source, instructions)
        assert (code[:4], code[18]) == (b"\x7fELF", ELF_MACHINE[name])
        assert any(each.is_text() for each in llvm.ObjectFileRef.from_data(code).sections())
    products = [each for each in launches if each.operations]
    assert len(products) == 8
    for launch in products:
        assembly = jit.code_generator(instructions).emit_assembly(
            jit.prepared(launch.source, instructions)
        )
        assert len(re.findall(MULTIPLY_ADD[name], assembly)) >= 8, launch.name
        assert name == "avx512" or "%zmm" not in assembly


def test_windows_gets_elf_whose_constants_may_lie_anywhere(monkeypatch):
    """LLVM's loader there aborts on COFF, and on a 32-bit offset that does not reach."""
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "x86_64-pc-windows-msvc")
    windows = replace(jit.AVX2, triple=jit.host.__wrapped__().triple)
    monkeypatch.setattr(registry.device("cpu"), "target", CpuTarget(windows, cores=2))
    (launch,) = tg.compile(tg.exp).plan(np.zeros(64, np.float32)).launches
    for source in pool.runtime_source(windows), launch.source:
        assert jit.object_code(source, windows)[:4] == b"\x7fELF"
    assembly = jit.code_generator(windows).emit_assembly(jit.prepared(launch.source, windows))
    assert "movabsq" in assembly and "%rip" not in assembly
    assert "%rcx" in assembly  # Where Windows passes the first argument.


@pytest.mark.parametrize("name", ["avx512", "avx2"])
def test_a_main_loop_keeps_its_sums_in_registers(name, monkeypatch):
    monkeypatch.setattr(registry.device("cpu"), "target", CpuTarget(SETS[name], cores=2))
    operands = np.zeros((2, 1020, 1024), np.float32)
    source = tg.compile(lambda a, b: a @ b.T).plan(*operands).launches[-1].source
    assembly = jit.code_generator(SETS[name]).emit_assembly(jit.prepared(source, SETS[name]))
    block = max(assembly.split("\n.LBB"), key=lambda each: each.count("vfmadd"))
    loop = block[: block.rindex("vfmadd")]
    assert loop.count("vfmadd") >= 45 and not re.findall(r"mm.*%rsp|%rsp.*mm", loop)


@pytest.fixture(scope="module", params=[("avx512", 1), ("avx2", 64), ("neon", 6)], ids=str)
def other_cpu(request):
    """The host, with the tiles of an instruction set and work cut up for a number of cores."""
    name, cores = request.param
    device = CpuDevice()
    device.target = CpuTarget(SETS[name], cores)
    return device


@pytest.mark.parametrize("name", ["conv_odd_stem_bfloat16", "conv_stem_bfloat16"])
def test_stems_restated_for_tensor_cores_are_the_same_convolutions(name, monkeypatch):
    monkeypatch.setattr(registry.device("cpu").target, "tensor_cores", (BFLOAT16,))
    harness.check(CASES[name].graph(), "cpu")


QUICK = {"matmul_odd", "matmul_deep", "conv_stride_float32", "reduce_rows", "block"}


@pytest.mark.spread(4)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CASES]
)
def test_every_set_of_tiles_matches_the_reference(name, other_cpu):
    harness.check(CASES[name].graph(), other_cpu)


SMALL_GROUPS = {
    "two_bands": ((3, 17 * 16, 7, 11), (17 * 16, 1, 3, 3), {"padding": 1}),
    "odd_channels": ((2, 37, 6, 19), (37, 1, 5, 2), {"padding": (2, 1), "stride": (1, 2)}),
    "fours": ((3, 24, 9, 13), (24, 4, 3, 3), {"padding": 1}),
    "two_to_three": ((2, 12, 8, 21), (18, 2, 2, 3), {"padding": 1, "dilation": 2}),
}


@pytest.mark.parametrize("name", SMALL_GROUPS)
def test_small_groups_are_right_whatever_the_cost_model_likes(name, other_cpu, monkeypatch):
    def build(g):
        y = table.conv(*SMALL_GROUPS[name], table.F32, g)
        return [y, *map(detach, ops.moments(y, (0, 2, 3)))]

    def choose(product):
        (plan,) = small_groups.plans(product, other_cpu.target.machine)
        chosen.append(plan)
        return plan

    chosen = []
    monkeypatch.setattr(other_cpu.target, "plan_product", choose)
    harness.check(harness.Graph(build, whole=True), other_cpu)
    assert {plan.product.transposed for plan in chosen} == {False, True}


def _dot_pairs_by_hand(a, b, total):
    for shift in 0, 16:
        halves = [each.bits_as(tl.Type.U32) << shift & 0xFFFF0000 for each in (a, b)]
        total = tl.fma(*(each.bits_as(tl.Type.F32) for each in halves), total)
    return total


@pytest.mark.parametrize(
    "name", ["conv_128_stride_bfloat16", "block_64_bfloat16", "matmul_linear_bfloat16"]
)
def test_products_in_pairs_match_the_reference(name, monkeypatch):
    """A host without the dot product does the same sums with two multiply-adds."""
    if not jit.host().pair_speedup:
        monkeypatch.setattr(registers, "dot_pairs", _dot_pairs_by_hand)
    device = CpuDevice()
    device.target = CpuTarget(jit.ZEN4, 2)
    every_plan, labels = device.target.plans, []

    def plans_in_pairs(product):
        plans = [plan for plan in every_plan(product) if "pairs" in plan.label]
        labels.extend(plan.label for plan in plans)
        return plans or every_plan(product)

    monkeypatch.setattr(device.target, "plans", plans_in_pairs)
    harness.check(CASES[name].graph(), device)
    assert labels


def test_bfloat16_uses_the_dot_product_where_it_is_faster(monkeypatch):
    monkeypatch.setattr(registry.device("cpu"), "target", CpuTarget(jit.ZEN4, cores=2))
    square = np.zeros((256, 256), np.float32)
    plan = tg.compile(tg.matmul, precision="bfloat16").plan(square, square)
    (source,) = (each.source for each in plan.launches if each.operations)
    assert "vdpbf16ps" in jit.code_generator(jit.ZEN4).emit_assembly(jit.prepared(source, jit.ZEN4))
