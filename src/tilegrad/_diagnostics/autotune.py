"""Times and checks the most promising plans for one product.

A candidate runs as it would in the step: with the epilogue that is fused to it, and with whatever
launches add up its split pieces and its column totals.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilegrad import _lang as tl
from tilegrad._backends.interface import Allocation, Device, Place, Replay, Step, TooLarge
from tilegrad._compiler.passes.fusion import FusionGroup
from tilegrad._compiler.passes.lowering import Lowering
from tilegrad._diagnostics import samples
from tilegrad._diagnostics.choices import choosing, main_loop
from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array
from tilegrad._kernels.matmul.epilogue import MatmulPlan
from tilegrad._kernels.matmul.problem import Product

CANDIDATES = 8
MOST_SLOWDOWN = 3
"""A plan is not tried if the cost model thinks it so many times slower than its favourite."""
CLEAR_GAIN, LEAST_GAIN_SECONDS = 0.04, 5e-7
"""A plan replaces the default only if it saves both this share of the time and this much."""
SECONDS, ROUNDS = 0.25, range(3, 26)
"""Timing a product stops after `SECONDS`, with a number of rounds in `ROUNDS` or one above."""
CYCLES_A_SECOND = 2e9


def shortlist(plans: Sequence[MatmulPlan], count: int = CANDIDATES) -> list[MatmulPlan]:
    """Up to `count` plans to time, cheapest first. Plans like one already chosen are penalised."""
    waiting = sorted(((plan.cycles(), plan) for plan in plans), key=lambda pair: pair[0])
    waiting = [pair for pair in waiting if pair[0] <= MOST_SLOWDOWN * waiting[0][0]]
    chosen: list[MatmulPlan] = []
    uses: Counter[object] = Counter()

    def tile(plan: MatmulPlan) -> tuple[str, str]:
        return main_loop(plan), plan.label.partition(" in ")[0]

    def split_class(plan: MatmulPlan) -> tuple[object, int]:
        """Split counts within a factor of two behave alike."""
        return tile(plan), (plan.splits - 1).bit_length()

    def penalised(number: int) -> float:
        cycles, plan = waiting[number]
        return cycles * (1 + 0.25 * uses[tile(plan)] + 0.5 * uses[split_class(plan)])

    while waiting and len(chosen) < count:
        _, plan = waiting.pop(min(range(len(waiting)), key=penalised))
        chosen.append(plan)
        uses.update([tile(plan), split_class(plan)])
    return chosen


@dataclass(frozen=True)
class ProductTuning:
    """One product's result. `default` is the cost model's plan. `seconds` omits wrong plans."""

    product: str
    default: str
    chosen: str
    seconds: dict[str, float]
    wrong: list[str]


class Autotuner:
    """Times one product's candidate plans, which all run on the same buffers."""

    def __init__(
        self, product: Product, group: FusionGroup, lowering: Lowering, device: Device
    ) -> None:
        assert group.head is not None
        self.product, self.device = product, device
        self.result = lowering.stored(group.head)
        self.totals = [lowering.stored(node).buffer for node in group.reductions]
        nodes = [*group.reads, *group.members, *(write.target for write in group.writes)]
        views = [lowering.views[node] for node in nodes if node in lowering.views]
        views += [lowering.views[write.error_flag] for write in group.writes if write.error_flag]
        self.shared = list(dict.fromkeys(view.buffer for view in views))
        self.sizes = {slot: buffer.nbytes for slot, buffer in enumerate(self.shared)}
        self.candidates: dict[str, list[Step]] = {}
        for plan in shortlist(device.target.plans(product)):
            with choosing(device.target, {product.key: plan.label}):
                self.candidates[plan.label] = self._steps(lowering.kernels(group))

    def _steps(self, kernels: Sequence[tl.Kernel]) -> list[Step]:
        buffers = dict.fromkeys([*self.shared, *(each for k in kernels for each in k.buffers)])
        places = {buffer: Place(slot) for slot, buffer in enumerate(buffers)}
        for slot, buffer in enumerate(buffers):
            self.sizes[slot] = max(self.sizes.get(slot, 0), buffer.nbytes)
        source = self.device.target.source
        return [
            Step(kernel, source(kernel, places), places, (number - 1,) if number else ())
            for number, kernel in enumerate(kernels)
        ]

    def run(self) -> ProductTuning:
        memory = [self.device.allocate(size) for size in self.sizes.values()]
        replays = {}
        for label, steps in self.candidates.items():
            try:
                replays[label] = replay = self.device.record(steps)
            except TooLarge:
                continue
            for slot, allocation in enumerate(memory):
                replay.bind(slot, allocation.memory)
        right = self._correct(replays, dict(zip(self.shared, memory, strict=False)))
        seconds = self._times({label: replays[label] for label in right})
        default = next(iter(self.candidates))
        chosen = min(seconds, key=seconds.__getitem__, default=default)
        default_seconds = seconds.get(default)
        if default_seconds and default_seconds - seconds[chosen] < max(
            CLEAR_GAIN * default_seconds, LEAST_GAIN_SECONDS
        ):
            chosen = default
        wrong = [label for label in replays if label not in right]
        return ProductTuning(self.product.name, default, chosen, seconds, wrong)

    def _correct(
        self, replays: dict[str, Replay], memory: dict[tl.Buffer, Allocation]
    ) -> list[str]:
        """The plans that match the reference where it is sampled, and each other elsewhere."""
        device, operands = self.device, (self.product.a.buffer, self.product.b.buffer)
        watched = [self.result.buffer, *self.totals]
        contents = {each: samples.fill_values(each, operand=each in operands) for each in memory}
        offsets, expected = samples.sample(self.product, self.result)
        right: list[str] = []
        first: list[Array] = []
        for number, (label, replay) in enumerate(replays.items()):
            for buffer in watched if number else memory:
                device.upload(memory[buffer].memory, contents[buffer].view(np.uint8))
            replay.run()
            found = [np.empty(each.size, dtypes.to_numpy(each.dtype)) for each in watched]
            for buffer, array in zip(watched, found, strict=True):
                device.download(memory[buffer].memory, array.view(np.uint8))
            exact = np.array_equal(found[0][offsets].astype(np.float64), expected)
            if exact and (not first or _agree(found, first)):
                first = first or found
                right.append(label)
        return right

    def _times(self, replays: dict[str, Replay]) -> dict[str, float]:
        """Each plan's median seconds. Plans take turns, so that clock changes affect all alike."""
        machine, began = self.device.target.machine, time.perf_counter()
        launching = machine.launch_cycles / CYCLES_A_SECOND if machine.in_order else 0
        times: dict[str, list[float]] = {label: [] for label in replays}
        for number in range(ROUNDS.stop):
            if number in ROUNDS and time.perf_counter() - began > SECONDS:
                break
            for label, replay in replays.items():
                times[label].append(sum(each + launching for each in replay.profile()))
        return {label: float(np.median(each)) for label, each in times.items()}


def _agree(found: Sequence[Array], first: Sequence[Array]) -> bool:
    """Whether two plans give the same product, and the same column totals but for rounding."""
    same_bits = np.array_equal(found[0].view(np.uint8), first[0].view(np.uint8))
    if not same_bits and not np.array_equal(found[0], first[0]):
        return False
    totals = [[each.astype(np.float64) for each in arrays[1:]] for arrays in (found, first)]
    return all(
        np.allclose(a, b, rtol=0, atol=1e-3 * np.abs(b).max()) for a, b in zip(*totals, strict=True)
    )
