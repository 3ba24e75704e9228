"""Runs the self-test cases on a device, and compares them with the float64 reference."""

import contextlib
import math
import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

import numpy as np

from tilegrad._backends.interface import Device, Target
from tilegrad._diagnostics.choices import choosing, compiled_together, main_loop, products_of
from tilegrad._diagnostics.self_test import Case, RandomInputs, frozen_graph
from tilegrad._graph import reference
from tilegrad._graph.dtypes import Array
from tilegrad._kernels.matmul.epilogue import MatmulPlan
from tilegrad._kernels.matmul.problem import Product
from tilegrad._runtime.executable import Executable

_PACKAGES = "tilegrad", "numpy", "llvmlite", "pyopencl", "cuda-bindings"


@dataclass(frozen=True)
class CaseResult:
    """The result of one case. If `error` is None, `problem` says why."""

    family: str
    passed: bool
    error: float | None
    tolerance: float
    problem: str | None = None


def environment(device: Device) -> dict[str, Any]:
    """What a bug report must say about the software and the hardware."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "versions": versions,
        "system": platform.platform(),
        "device": device.name,
        "description": device.description,
        "driver": device.driver(),
        "machine": asdict(device.target.machine),
        "tuned_products": len(device.target.tuned),
    }


def _plan(case: Case, product: Product, target: Target) -> MatmulPlan:
    """The plan that a case tests: the largest tile on its main loop, or the fastest split sum."""
    offered = target.plans(product)
    plans = [plan for plan in offered if main_loop(plan) == case.loop] or offered
    if not case.split:
        return min(plans, key=lambda plan: plan.splits)
    return min((plan for plan in plans if plan.splits > 1), key=lambda plan: plan.cycles())


def _error(got: Array, expected: Array) -> float:
    scale = np.abs(expected).max() or 1
    return float(np.abs(got.astype(np.float64) - expected).max() / scale)


class _CaseRun:
    """A case's program, generated but not yet compiled."""

    def __init__(self, case: Case, device: Device, seed: int) -> None:
        self.case, self.target = case, device.target
        self.graph = RandomInputs(device, case.precision, seed)
        self.outputs = case.build(self.graph)
        frozen, self.inputs = frozen_graph(self.outputs)
        products = products_of(frozen, self.target) if case.loop else []
        self.labels = {each.key: _plan(case, each, self.target).label for each in products}
        with choosing(self.target, self.labels):
            self.executable = Executable(frozen, device)

    def result(self) -> CaseResult:
        with choosing(self.target, self.labels):
            results = [each.download() for each in self.executable.run_once(self.inputs)]
        expected = [self.graph.reference_of.get(each, each) for each in self.outputs]
        errors = map(_error, results, reference.evaluate(expected, self.graph.given))
        error, case = float(np.max(list(errors))), self.case
        if not math.isfinite(error):
            return CaseResult(case.name, False, None, case.tolerance, "a result is not finite")
        return CaseResult(case.name, error <= case.tolerance, error, case.tolerance)


def _attempt(case: Case, action: Callable[..., Any], *arguments: object) -> Any:
    """The action's result or, if it raises, a failed `CaseResult` that names the exception."""
    try:
        return action(*arguments)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        return CaseResult(case.name, False, None, case.tolerance, problem)


def check(device: Device, cases: Sequence[Case]) -> Iterator[CaseResult]:
    """Yield each case's result. Seeds differ, so no case passes on another's leftover memory."""
    runs = [_attempt(each, _CaseRun, each, device, seed) for seed, each in enumerate(cases)]
    programs = [run.executable.program for run in runs if isinstance(run, _CaseRun)]
    with compiled_together(device, [step for each in programs for step in each.steps]):
        for run in runs:
            yield run if isinstance(run, CaseResult) else _attempt(run.case, run.result)
