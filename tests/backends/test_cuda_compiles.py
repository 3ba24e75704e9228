"""CUDA kernels compile without a GPU, and the matrix kernels keep their sums in registers."""

import functools
import itertools
import re
import warnings
from dataclasses import replace

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.engine.test_plans import tile_of
from tilegrad import optim
from tilegrad._backends import registry
from tilegrad._compiler.program import compile_graph, fuse
from tilegrad._diagnostics import self_test
from tilegrad._diagnostics.choices import choosing, main_loop
from tilegrad._graph import ops
from tilegrad._graph.precision import PRECISIONS
from tilegrad._kernels.matmul import simt
from tilegrad._trace.compiled import Compiled, settings_for

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
from tilegrad._backends.cuda import mma, ptx, wgmma
from tilegrad._backends.cuda.target import CudaTarget

CARDS = {
    "T4": (75, 40, 65536),
    "A100": (80, 108, 166912),
    "RTX3090": (86, 82, 101376),
    "H100": (90, 132, 232448),
}
PASSES = ops.Conv, ops.ConvInputGrad, ops.ConvWeightGrad
INSTRUCTIONS = {"simt": "fma", "mma": "mma.sync", "wgmma": "wgmma.mma_async"}


def faults(kernel, target):
    """What is wrong with the kernel, by its size and by the assembler's report."""
    binary, report = target.compile(target.source(kernel, {}))
    assert binary.startswith(b"\x7fELF")
    spilled = re.search(r"(\d+) bytes spill stores", report)[1]
    found = {
        f"spills {spilled} bytes": kernel.operations and int(spilled),
        "has its wgmma serialized": "serialized" in report,
        f"needs {kernel.local_bytes} local bytes": kernel.local_bytes > target.machine.local_bytes,
    }
    return [f"{kernel.name} {fault}" for fault, present in found.items() if present]


@functools.cache
def training_step(precision):
    """resnet18's: batch norm, shortcuts with a batch norm of their own, and momentum."""
    model = tg.models.build("resnet18", (3, 224, 224), 10)
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)

    def step(images, labels):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    settings = replace(settings_for(winograd=False), precision=PRECISIONS[precision])
    batch = np.zeros((32, 3, 224, 224), np.float32), np.zeros(32, np.int64)
    with warnings.catch_warnings(action="ignore"):
        return Compiled(step, settings)._jobs(*batch)[0].program.executable.graph


@functools.cache
def heaviest(card, precision, kind):
    """The wide stride-1 pass with the most work in its epilogue, and what lowers it."""
    groups, lowering, _ = fuse(training_step(precision), CudaTarget(*CARDS[card]))
    wide = [
        group
        for group in groups
        if group.has_epilogue and isinstance(group.head.op, kind)
        if group.head.op.window.stride == (1, 1) and group.head.shape[1] == 256
    ]
    group = max(wide, key=lambda group: (len(group.reductions), len(group.reads)))
    assert len(group.reductions) >= (kind is not ops.ConvWeightGrad)
    return group, lowering


def matrix_kernel(card, loop, tile, kind, precision="bfloat16"):
    """With `tile` None, the cost model's. Only a weight gradient's sum is split."""
    group, lowering = heaviest(card, "float32" if loop == "simt" else precision, kind)
    (product,), target = lowering.products(group), lowering.target
    plans = [
        plan
        for plan in target.plans(product)
        if main_loop(plan) == loop and tile in (None, tile_of(plan))
        if (plan.splits > 1) == (kind is ops.ConvWeightGrad)
    ]
    with choosing(target, {product.key: min(plans, key=lambda plan: plan.cycles()).label}):
        kernel = lowering.kernels(group)[0]
    assert kernel.operations == product.operations
    assert INSTRUCTIONS[loop] in target.source(kernel, {})
    return kernel, target


@pytest.mark.parametrize(("card", "loop"), [("T4", "simt"), ("A100", "mma"), ("H100", "wgmma")])
def test_the_heaviest_epilogue_compiles_cleanly_on_the_usual_tile(card, loop):
    assert faults(*matrix_kernel(card, loop, None, ops.ConvInputGrad)) == []


@pytest.mark.slow
@pytest.mark.spread(2)
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    ("card", "precision"), [("T4", "float16"), ("RTX3090", "tf32"), ("H100", "tf32")]
)
def test_the_other_precisions_compile_cleanly(card, precision, kind):
    loop = "wgmma" if card == "H100" and kind is not ops.ConvWeightGrad else "mma"
    assert faults(*matrix_kernel(card, loop, None, kind, precision)) == []


def _cases():
    """The cards that have room for a tile take turns at its three passes."""
    for loop, tiles in ("simt", simt.TILES), ("mma", mma.TILES), ("wgmma", wgmma.TILES):
        for number, tile in enumerate(tiles):
            cards = {"simt": list(CARDS), "mma": ["A100", "RTX3090", "H100"], "wgmma": ["H100"]}
            roomy = [
                card
                for card in cards[loop]
                if loop != "mma"
                or tile in mma.tiles(ptx.Mma(tg.bfloat16, 80), CudaTarget(*CARDS[card]).machine)
            ]
            turns = itertools.islice(itertools.cycle(roomy), number, None)
            shape = "x".join(map(str, tile if loop == "wgmma" else vars(tile).values()))
            for kind, card in zip(PASSES, turns, strict=False):
                name = f"{card}-{loop}-{shape}-{kind.__name__}"
                yield pytest.param(card, loop, tile, kind, id=name)


@pytest.mark.slow
@pytest.mark.spread(7)
@pytest.mark.parametrize(("card", "loop", "tile", "kind"), list(_cases()))
def test_every_tile_compiles_cleanly(card, loop, tile, kind):
    assert faults(*matrix_kernel(card, loop, tile, kind)) == []


@pytest.mark.slow
@pytest.mark.spread(3)
@pytest.mark.parametrize("card", CARDS)
def test_every_other_family_compiles(card, monkeypatch):
    device, target = registry.device("cpu"), CudaTarget(*CARDS[card])
    monkeypatch.setattr(device, "target", target)
    others = [each for each in self_test.cases(device) if each.split or not each.loop]
    kernels = []
    for family in {each.build: each for each in others}.values():
        frozen, _ = self_test.frozen_graph(
            family.build(self_test.RandomInputs(device, family.precision, 0))
        )
        kernels += [step.kernel for step in compile_graph(frozen, target).steps]
    assert len(kernels) > len(others)
    assert [fault for kernel in kernels for fault in faults(kernel, target)] == []


@pytest.mark.slow
def test_a_spill_is_noticed():
    kernel, target = matrix_kernel("A100", "simt", simt.TILES[0], ops.Conv)
    kernel.residents = 8
    assert re.fullmatch(r"conv\w+ spills \d+ bytes", *faults(kernel, target))
