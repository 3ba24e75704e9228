"""Runs each family of kernels on a device, beside the float64 reference."""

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
from tilegrad._diagnostics.self_test import Family, Inputs, frozen_graph
from tilegrad._graph import reference
from tilegrad._graph.dtypes import Array
from tilegrad._kernels.matmul.epilogue import MatmulPlan
from tilegrad._kernels.matmul.problem import Product
from tilegrad._runtime.executable import Executable

_PACKAGES = "tilegrad", "numpy", "llvmlite", "pyopencl", "cuda-bindings"


@dataclass(frozen=True)
class Verdict:
    """If there is no `error` to give, `problem` says why."""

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


def _plan(family: Family, product: Product, target: Target) -> MatmulPlan:
    """Plans are listed with the largest tiles first, and those ask the most of a driver."""
    offered = target.plans(product)
    plans = [plan for plan in offered if main_loop(plan) == family.loop] or offered
    if not family.split:
        return min(plans, key=lambda plan: plan.splits)
    return min((plan for plan in plans if plan.splits > 1), key=lambda plan: plan.cycles())


def _error(got: Array, expected: Array) -> float:
    scale = np.abs(expected).max() or 1
    return float(np.abs(got.astype(np.float64) - expected).max() / scale)


class _Run:
    """A family's program, generated but not yet compiled."""

    def __init__(self, family: Family, device: Device, seed: int) -> None:
        self.family, self.target = family, device.target
        self.graph = Inputs(device, family.precision, seed)
        self.outputs = family.build(self.graph)
        frozen, self.inputs = frozen_graph(self.outputs)
        products = products_of(frozen, self.target) if family.loop else []
        self.labels = {each.key: _plan(family, each, self.target).label for each in products}
        with choosing(self.target, self.labels):
            self.executable = Executable(frozen, device)

    def verdict(self) -> Verdict:
        with choosing(self.target, self.labels):
            results = [each.download() for each in self.executable.run_once(self.inputs)]
        meant = [self.graph.meant.get(each, each) for each in self.outputs]
        errors = map(_error, results, reference.evaluate(meant, self.graph.given))
        error, family = float(np.max(list(errors))), self.family
        if not math.isfinite(error):
            return Verdict(family.name, False, None, family.tolerance, "a result is not finite")
        return Verdict(family.name, error <= family.tolerance, error, family.tolerance)


def _attempt(family: Family, action: Callable[..., Any], *arguments: object) -> Any:
    """The action's result. Any exception is a finding, and becomes the family's verdict."""
    try:
        return action(*arguments)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        return Verdict(family.name, False, None, family.tolerance, problem)


def check(device: Device, families: Sequence[Family]) -> Iterator[Verdict]:
    """Each family draws its own numbers, so none can pass on what another has left in memory."""
    runs = [_attempt(each, _Run, each, device, seed) for seed, each in enumerate(families)]
    steps = [step for run in runs if isinstance(run, _Run) for step in run.executable.program.steps]
    with compiled_together(device, steps):
        for run in runs:
            yield run if isinstance(run, Verdict) else _attempt(run.family, run.verdict)
