"""Every tile of every GPU main loop, and not just those that the cost model likes."""

import functools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import tilegrad as tg
from tests.engine import harness, table
from tests.engine.table import BF16, CASES, F32
from tilegrad import nn
from tilegrad._backends import registry
from tilegrad._backends.interface import DeviceError, TooLarge
from tilegrad._compiler.rules import convolution
from tilegrad._diagnostics.choices import main_loop
from tilegrad._graph import ops
from tilegrad._graph.node import detach
from tilegrad._graph.precision import TF32
from tilegrad._kernels.matmul import direct, simt


@pytest.fixture
def opencl(monkeypatch):
    """The OpenCL device. What a test does to its machine is undone."""
    try:
        device = registry.device("opencl")
    except DeviceError as error:
        pytest.skip(str(error))
    monkeypatch.setattr(device.target, "machine", replace(device.target.machine, registers=256))
    return device


def tile_of(plan):
    return (plan.a.extent, plan.b.extent) if main_loop(plan) == "wgmma" else plan.tile


def check_on(device, graph, suits, *, split):
    """Every product runs on a plan that `suits`, in the fewest pieces or in about three."""

    def choose(product):
        plans = filter(suits, device.target.plans(product))
        chosen = min(plans, key=lambda plan: abs(plan.splits - (3 if split(product) else 1)))
        assert (chosen.splits > 1) == split(product)
        return chosen

    with mock.patch.object(device.target, "plan_product", side_effect=choose) as planned:
        harness.check(graph, device)
    assert planned.called


def with_moments(images, filters, precision, g):
    y = table.conv(images, filters, {"padding": 1}, precision, g)
    return [y, *map(detach, ops.moments(y, (0, 2, 3)))]


def forward_and_weight_gradient():
    """Whole with column totals, and split with A transposed. Each has more than one of any tile."""
    graph = harness.Graph(
        functools.partial(with_moments, (3, 15, 15, 13), (132, 15, 3, 3), F32), whole=True
    )
    graph.outputs = [each for each in graph.outputs if each.shape != (3, 15, 15, 13)]
    return graph


def _named(tiles, quick):
    names = ("x".join(map(str, vars(tile).values())) for tile in tiles)
    return [
        pytest.param(tile, id=name, marks=[pytest.mark.slow] * (name != quick))
        for tile, name in zip(tiles, names, strict=True)
    ]


@pytest.mark.spread(8)
@pytest.mark.parametrize("tile", _named(simt.TILES, quick="32x32x64x4x4x4"))
def test_every_tile_is_right_on_opencl(tile, opencl):
    machine = opencl.target.machine
    if tile.threads > machine.threads or tile.local_bytes > machine.local_bytes:
        pytest.skip("the device has no room for this tile")
    opencl.target.machine = replace(machine, fast_local_memory=True)
    graph = forward_and_weight_gradient()
    check_on(opencl, graph, lambda plan: plan.tile == tile, split=lambda each: each.transposed)


@pytest.mark.spread(4)
@pytest.mark.parametrize("patch", _named(direct.PATCHES, quick="32x32x4"))
def test_every_patch_without_local_memory_is_right(patch, opencl):
    opencl.target.machine = replace(opencl.target.machine, fast_local_memory=False)
    graph = forward_and_weight_gradient()
    check_on(opencl, graph, lambda plan: plan.tile == patch, split=lambda each: each.transposed)


@pytest.mark.slow
@pytest.mark.spread(3)
@pytest.mark.parametrize("name", ["matmul_odd", "conv_stride_float32", "conv_groups_float32"])
def test_other_operands_are_right_without_local_memory(name, opencl):
    opencl.target.machine = replace(opencl.target.machine, fast_local_memory=False)
    harness.check(CASES[name].graph(), opencl)


@pytest.mark.gpu
@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("loop", "channels"), [("simt", 128), ("mma", 128), ("wgmma", 128), ("wgmma", 104)]
)
def test_every_tile_is_right_on_cuda(loop, channels, split):
    try:
        device = registry.device("cuda")
    except DeviceError as error:
        pytest.skip(str(error))
    build = functools.partial(
        with_moments,
        (3, channels, 15, 13),
        (channels + 192, channels, 3, 3),
        F32 if loop == "simt" else BF16,
    )
    graph, offered = harness.Graph(build, whole=True), []
    plan_product = device.target.plan_product

    def note(product):
        plans = device.target.plans(product)
        offered.append({tile_of(plan) for plan in plans if main_loop(plan) == loop})
        return plan_product(product)

    with mock.patch.object(device.target, "plan_product", note):
        harness.run(graph, device)
    if not any(offered):
        pytest.skip(f"the card has no {loop} kernels")
    common, wrong = set.intersection(*offered), {}
    if loop == "wgmma":  # It also has bands that are fitted to each product's columns.
        from tilegrad._backends.cuda.wgmma import TILES

        assert common >= set(TILES)
        common = set(TILES)
    else:
        assert offered == [common] * 3
    for tile in sorted(common, key=str):
        try:
            check_on(device, graph, lambda plan, t=tile: tile_of(plan) == t, split=lambda _: split)
        except AssertionError as error:
            wrong[tile] = str(error)
    assert wrong == {}


ROWS_OF_TAPS = {
    "padded": ((5, 64, 23, 21), (64, 64, 3, 3), {"padding": 1}),
    "unpadded": ((3, 128, 9, 40), (104, 128, 2, 4), {}),
    "strided_rows": ((7, 96, 17, 19), (72, 96, 3, 3), {"padding": (1, 3), "stride": (2, 1)}),
    "dilated": ((3, 72, 1, 700), (136, 72, 1, 3), {"dilation": (1, 5), "padding": (0, 5)}),
    "five_taps": ((4, 64, 12, 12), (40, 64, 5, 5), {"padding": 2}),
}


@pytest.mark.parametrize("precision", [BF16, TF32], ids=str)
@pytest.mark.parametrize("name", ROWS_OF_TAPS)
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_taps_that_share_a_box_are_exact(name, precision, device):
    target, chosen = registry.device(device).target, []
    if not target.warpgroups:
        pytest.skip("the card has no wgmma kernels")

    def build(g):
        y = table.conv(*ROWS_OF_TAPS[name], precision, g)
        return [y, *map(detach, ops.moments(y, (0, 2, 3)))]

    def choose(product):
        plans = target.plans(product)
        plans = [plan for plan in plans if getattr(plan, "tap_row", None)] or plans
        chosen.append(plans[(len(name) + len(chosen)) % len(plans)])
        return chosen[-1]

    with mock.patch.object(target, "plan_product", choose):
        harness.check(harness.Graph(build, whole=True), device)
    assert any(getattr(plan, "tap_row", None) for plan in chosen)


BANDS = {
    "dense": functools.partial(table.matmul, (1000, 328), (328, 280), "b"),
    "windows": functools.partial(with_moments, (5, 136, 14, 14), (280, 136, 3, 3)),
}


@pytest.mark.parametrize("precision", [BF16, TF32], ids=str)
@pytest.mark.parametrize("name", BANDS)
@pytest.mark.parametrize("width", [80, 96, 144])
@pytest.mark.parametrize("units", [8, 132], ids=["several tiles", "one tile"])
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_bands_of_any_width_are_exact(name, precision, width, units, device, monkeypatch):
    target, chosen = registry.device(device).target, []
    if not target.warpgroups:
        pytest.skip("the card has no wgmma kernels")
    monkeypatch.setattr(target, "machine", replace(target.machine, units=units))

    def suits(plan):
        return main_loop(plan) == "wgmma" and plan.b.extent == width

    def choose(product):
        plans = target.plans(product)
        chosen.append(next(filter(suits, plans), plans[0]))
        return chosen[-1]

    with mock.patch.object(target, "plan_product", choose):
        harness.check(harness.Graph(functools.partial(BANDS[name], precision), whole=True), device)
    assert any(map(suits, chosen)) or (precision, width, units) == (TF32, 144, 8)  # Too large.


def test_kernels_that_the_driver_turns_down_are_made_again_for_smaller_groups(opencl, monkeypatch):
    sizes, machine = [], opencl.target.machine

    def check_fit(built, kernel):
        sizes.append(kernel.threads)
        if kernel.threads > 16:
            raise TooLarge(kernel.threads)

    monkeypatch.setattr(opencl, "check_fit", check_fit)
    graph = CASES["reduce_rows"].graph()
    graph.outputs = graph.outputs[:2]
    harness.check(graph, opencl)
    assert sizes[0] > 16 >= sizes[-1]
    assert opencl.target.machine is machine


def test_a_driver_that_turns_down_one_thread_is_an_error(opencl, monkeypatch):
    opencl.target.machine = replace(opencl.target.machine, threads=2)
    monkeypatch.setattr(opencl, "check_fit", mock.Mock(side_effect=TooLarge(1)))
    with pytest.raises(DeviceError, match="groups of 1 threads"):
        harness.run(harness.Graph(lambda g: g.fixed([1.0, 2.0]) * 2), opencl)


@pytest.mark.slow
def test_a_stem_by_blocks_of_pixels_is_right_on_a_gpu_kernel(opencl, monkeypatch):
    monkeypatch.setattr(opencl.target, "tensor_cores", (BF16,))
    restated = mock.Mock(wraps=convolution.space_to_depth)
    monkeypatch.setattr(convolution, "space_to_depth", restated)
    graph = CASES["conv_odd_stem_bfloat16"].graph()
    graph.outputs = [each for each in graph.outputs if each.shape != (2, 2, 14, 17)]
    harness.check(graph, opencl)
    assert restated.call_count == 2


def test_compiling_without_winograd_keeps_convolution_direct(monkeypatch):
    """Direct sums of small integers are exact, and Winograd's are not."""
    monkeypatch.setattr(convolution, "choose_tile", lambda node, op, _: 4 * (op.window.taps == 9))
    random, layer = np.random.default_rng(0), nn.Conv2d(8, 8, 3, bias=False)
    layer.load_state_dict({"weight": random.integers(-2, 3, (8, 8, 3, 3)).astype(np.float32)})
    x = random.integers(-2, 3, (2, 8, 9, 7)).astype(np.float32)
    with tg.no_grad():
        fast, direct = (tg.compile(layer, winograd=each)(x).numpy() for each in (True, False))
    assert np.array_equal(direct, fast.round())
    assert not np.array_equal(direct, fast)


@pytest.mark.parametrize("taps", [3, 4, 5])
@pytest.mark.parametrize("as_image", [False, True], ids=["sequence", "image of one row"])
def test_later_steps_change_no_earlier_output_of_a_causal_convolution(taps, as_image, monkeypatch):
    target = registry.device("cpu").target  # Where memory is free, the largest tile would be best.
    monkeypatch.setattr(target, "machine", replace(target.machine, balance=0))
    layer = nn.Conv2d(256, 256, (1, taps)) if as_image else nn.Conv1d(256, 256, taps)
    causal = tg.compile(lambda x: layer(nn.functional.pad(x, (taps - 1, 0))))
    x = tg.randn(8, 256, *[1] * as_image, 256)
    with tg.no_grad():
        assert any("winograd" in each.name for each in causal.plan(x).launches)
        expected = causal(x)
        for length in 101, 100, 99, 98:
            x[..., length:] = -1e9
            assert tg.equal(causal(x)[..., :length], expected[..., :length])
