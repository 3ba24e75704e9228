"""`tilegrad check` and `tilegrad tune`. Wherever a choice hangs on times, the times are made up."""

import json

import numpy as np
import pytest

from tests.cli.test_commands import tilegrad  # noqa: F401
from tests.engine import harness
from tests.engine.table import CASES
from tilegrad._backends import registry, tunings
from tilegrad._backends.cpu.matmul import CpuPlan
from tilegrad._compiler.frozen import freeze
from tilegrad._diagnostics import autotune, self_test, tune
from tilegrad._kernels.matmul.epilogue import FusedEpilogue

TUNE = "tune", "mlp", "--device", "cpu", "--batch-size", "8"


@pytest.fixture
def run(request):
    return request.getfixturevalue("tilegrad")


@pytest.fixture
def cpu(tmp_path, monkeypatch):
    """The CPU, whose stored plans are the test's own."""
    device, path = registry.device("cpu"), tunings.path
    monkeypatch.setattr(tunings, "path", lambda each: tmp_path / "tuned" / path(each).name)
    monkeypatch.setattr(device.target, "tuned", {})
    monkeypatch.setattr(autotune, "SECONDS", 0)
    monkeypatch.setattr(tune, "ROUND_SECONDS", 0)
    return device


def reopened():
    return registry._open("cpu", 0)


def last_is_fastest(monkeypatch, gain, step_seconds):
    def times(self, replays):
        return dict.fromkeys(replays, 1.0) | dict.fromkeys(list(replays)[-1:], 1 - gain)

    monkeypatch.setattr(autotune.Autotuner, "_times", times)
    monkeypatch.setattr(tune, "_compare", lambda steps: step_seconds[: len(steps)])


def favourite(product):
    return min(registry.device("cpu").target.plans(product), key=lambda plan: plan.cycles()).label


def spoil(monkeypatch, wanted):
    """The CPU plans that are `wanted` add one to every sum."""
    kernels = CpuPlan.kernels

    def spoilt(plan, epilogue):
        if wanted(plan, epilogue.product):
            evaluate = epilogue.evaluate
            epilogue.evaluate = lambda site, value, *guard: evaluate(site, value + 1, *guard)
        return kernels(plan, epilogue)

    monkeypatch.setattr(CpuPlan, "kernels", spoilt)


# check


@pytest.mark.exhaustive_on("opencl")
def test_every_family_passes(run, device):
    report = run("check", "--device", device, "--json").json
    assert report["passed"]
    assert report["device"] == device
    assert report["versions"]["numpy"] == np.__version__
    assert len(report["families"]) >= 12
    assert all(each["error"] <= each["tolerance"] for each in report["families"])


def test_wrong_results_and_exceptions_are_reported_and_the_rest_go_on(run, monkeypatch):
    def broken(graph):
        raise RuntimeError("the driver is unwell")

    monkeypatch.setattr(self_test, "_gather", broken)
    spoil(monkeypatch, lambda plan, product: product.name.startswith("matmul") and plan.splits > 1)
    outcome = run("check", "--device", "cpu")
    failed = [line for line in outcome.out.splitlines() if "FAILED" in line]
    assert outcome.status == 1
    assert [line[:10] for line in failed] == ["gather    ", "split sums", "split sums"]
    assert failed[0].endswith("RuntimeError: the driver is unwell")
    assert outcome.out.count(" ok\n") >= 9
    assert registry.device("cpu").driver() in outcome.out


def test_mistakes_get_one_message(run, cpu):
    assert run("check", "--device", "tpu").refuses("tpu", "opencl")
    assert run("tune", "alexnet").refuses("alexnet", "resnet9")
    assert run(*TUNE, "--precision", "half").refuses("half", "bfloat16")
    assert run(*TUNE, "--data", "nowhere").refuses("nowhere")


# tune


@pytest.mark.slow
def test_tuning_times_several_plans_and_the_whole_step(run, cpu):
    found = run(*TUNE, "--data", "data", "--json").json
    assert min(found["before"], found["after"]) > 0
    assert max(len(each["seconds"]) for each in found["products"]) == autotune.CANDIDATES
    assert all(each["chosen"] in each["seconds"] for each in found["products"])
    assert not any(each["wrong"] for each in found["products"])
    assert len(tunings.load(cpu)) == found["stored"]


@pytest.mark.slow
def test_winners_are_stored_beside_others_and_used_from_then_on(run, cpu, monkeypatch):
    tunings.save(cpu, {"another product": "its plan"})
    last_is_fastest(monkeypatch, 0.5, [0.002, 0.001])
    outcome = run(*TUNE)
    assert "2.000 ms before, 1.000 ms after" in outcome.out
    stored = reopened().target.tuned
    assert stored.pop("another product") == "its plan"
    assert f"Plans for {len(stored)} of" in outcome.out

    used, kernels = {}, CpuPlan.kernels

    def noting(plan, epilogue):
        used[epilogue.product.key] = plan.label
        return kernels(plan, epilogue)

    monkeypatch.setattr(CpuPlan, "kernels", noting)
    assert run("summary", *TUNE[1:]).status == 0
    assert stored
    assert stored.items() <= used.items()


@pytest.mark.parametrize(("gain", "step_seconds"), [(0.01, [2, 1]), (0.5, [1, 2])])
def test_nothing_is_kept_for_a_small_gain_or_a_slower_step(
    gain, step_seconds, run, cpu, monkeypatch
):
    last_is_fastest(monkeypatch, gain, step_seconds)
    assert run(*TUNE, "--json").json["stored"] == 0
    assert tunings.load(cpu) == {}


@pytest.mark.slow
def test_a_wrong_plan_is_reported_and_never_chosen(run, cpu, monkeypatch):
    last_is_fastest(monkeypatch, 0.5, [2, 1])
    spoil(monkeypatch, lambda plan, product: plan.label != favourite(product))
    outcome = run(*TUNE, "--json")
    assert "gives wrong results" in outcome.err
    assert all(list(each["seconds"]) == [each["default"]] for each in outcome.json["products"])
    assert tunings.load(cpu) == {}


def autotuners_of(name, device):
    outputs = harness._on_device(CASES[name].graph(), device)
    frozen, _ = freeze(outputs, [], lambda data: data.order)
    return list(tune.autotuners(frozen, device, lambda _: None).values())


@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize(
    "name", ["matmul_batched", "conv_dilation_float32", "conv_groups_bfloat16"]
)
def test_the_sampled_reference_agrees_with_right_kernels(name, device, monkeypatch):
    """Through groups, padding, dilation, phases and transposed operands."""
    monkeypatch.setattr(autotune, "SECONDS", 0)
    monkeypatch.setattr(autotune.shortlist, "__defaults__", (1,))
    outcomes = [each.run() for each in autotuners_of(name, registry.device(device))]
    assert len(outcomes) >= 3
    assert all(list(each.seconds) == [each.default] and not each.wrong for each in outcomes)


def test_wrong_column_totals_are_noticed(cpu, monkeypatch):
    kernels, save = CpuPlan.kernels, FusedEpilogue.save

    def spoilt(plan, epilogue):
        if plan.label != favourite(epilogue.product):
            epilogue.save = lambda *at: save(epilogue, *at[:3], [each * 2 for each in at[3]])
        return kernels(plan, epilogue)

    monkeypatch.setattr(CpuPlan, "kernels", spoilt)
    outcome = autotuners_of("block", cpu)[0].run()
    assert outcome.default in outcome.seconds
    assert outcome.wrong


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff{", b"[]", b'{"format": 1, "plans": {"a": 1}}', b'{"format": 1, "plans": []}'],
)
def test_a_damaged_file_warns_and_is_ignored(content, cpu):
    tunings.save(cpu, {"a": "b"})
    tunings.path(cpu).write_bytes(content)
    with pytest.warns(UserWarning, match="damaged.*tilegrad tune"):
        assert reopened().target.tuned == {}


def test_plans_belong_to_one_model_of_device_and_one_driver(cpu, monkeypatch):
    tunings.save(cpu, {"a": "b"})
    assert cpu.description in json.loads(tunings.path(cpu).read_text())["device"]
    for name, other in ("description", "another model"), ("driver", lambda: "a newer one"):
        with monkeypatch.context() as changed:
            changed.setattr(cpu, name, other)
            assert tunings.load(cpu) == {}
    assert tunings.load(cpu) == {"a": "b"}
