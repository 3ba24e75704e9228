"""Chooses the plans of a training step by timing them, and stores those that win."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilegrad._backends import tunings
from tilegrad._backends.interface import Device
from tilegrad._compiler.frozen import FrozenGraph
from tilegrad._compiler.program import fuse
from tilegrad._diagnostics.autotune import Autotuner, ProductTuning
from tilegrad._diagnostics.choices import choosing, compiled_together
from tilegrad._training.placement import Placement, explaining_failures
from tilegrad._training.planning.synthetic_step import SyntheticStep

ROUNDS, ROUND_SECONDS = 5, 0.1


@dataclass(frozen=True)
class StepTuning:
    """A step's seconds with the cost model's plans and with the winners.

    The winners are `stored` only if the whole step is faster with them, or if it must avoid a plan
    that is wrong.
    """

    before: float
    after: float
    stored: int
    products: list[ProductTuning]


def autotuners(
    graph: FrozenGraph, device: Device, report: Callable[[str], None]
) -> dict[str, Autotuner]:
    """An autotuner for each product's key. A repeated product gets its heaviest epilogue."""
    groups, lowering, _ = fuse(graph, device.target)
    uses = {
        product.key: (product, group)
        for group in sorted(groups, key=lambda group: len(group.reads) + len(group.members))
        for product in lowering.products(group)
        if product.k and not product.winograd  # That has one plan, whose sums are not exact.
    }
    found: dict[str, Autotuner] = {}
    for key, (product, group) in sorted(uses.items(), key=lambda use: groups.index(use[1][1])):
        report(f"Generating kernels for product {len(found) + 1} of {len(uses)}")
        found[key] = Autotuner(product, group, lowering, device)
    return found


class _TimedStep:
    """A model's training step on noise, under one choice of plans."""

    def __init__(
        self, synthetic: SyntheticStep, placement: Placement, labels: dict[str, str]
    ) -> None:
        self.step, self.arguments = synthetic.step(placement)
        self.size, self.device, self.labels = synthetic.size, placement.device, labels

    def graph(self) -> FrozenGraph:
        with choosing(self.device.target, self.labels), explaining_failures(self.size):
            return self.step._jobs(*self.arguments)[-1].program.executable.graph

    def seconds(self, repeats: int) -> float:
        with choosing(self.device.target, self.labels):
            self.step(*self.arguments)
            self.device.synchronize()
            began = time.perf_counter()
            for _ in range(repeats):
                self.step(*self.arguments)
            self.device.synchronize()
        return (time.perf_counter() - began) / repeats


def _compare(steps: list[_TimedStep]) -> list[float]:
    repeats = 1 + int(ROUND_SECONDS / max(step.seconds(1) for step in steps))
    rounds = [[step.seconds(repeats) for step in steps] for _ in range(ROUNDS)]
    return [float(each) for each in np.median(rounds, axis=0)]


def tune(
    synthetic: SyntheticStep, placement: Placement, report: Callable[[str], None]
) -> StepTuning:
    """Time the plans of a step on noise, and store the winners beside other products' plans."""
    device, untuned = placement.device, _TimedStep(synthetic, placement, {})
    tuners = autotuners(untuned.graph(), device, report)
    steps = [x for each in tuners.values() for steps in each.candidates.values() for x in steps]
    report(f"Compiling {len({each.source for each in steps})} kernels")
    outcomes: dict[str, ProductTuning] = {}
    with compiled_together(device, steps):
        for key, tuner in tuners.items():
            report(f"Timing product {len(outcomes) + 1} of {len(tuners)}")
            outcomes[key] = tuner.run()
        winners = {key: x.chosen for key, x in outcomes.items() if x.chosen != x.default}
        report("Timing the whole step")
        seconds = _compare(
            [untuned, _TimedStep(synthetic, placement, winners)] if winners else [untuned]
        )

    if seconds[-1] >= seconds[0]:
        winners = {
            key: x for key, x in winners.items() if outcomes[key].default in outcomes[key].wrong
        }
    others = {key: label for key, label in tunings.load(device).items() if key not in outcomes}
    device.target.tuned = others | winners
    tunings.save(device, device.target.tuned)
    return StepTuning(seconds[0], seconds[-1], len(winners), list(outcomes.values()))
