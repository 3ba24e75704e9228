"""The learning rate that a cfg's [net] section sets for each update."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from tilegrad.darknet._cfg import Section

Schedule = Callable[[float], float]
"""From the number of an update, which counts from 1, to a multiple of `learning_rate`."""

_POLICIES = ("constant", "step", "steps", "exp", "poly", "sigmoid", "random", "sgdr")


def _restarts(net: Section) -> Schedule:
    """Half cosines, each `sgdr_mult` times as long as the one before."""
    first = net.integer("sgdr_cycle", net.integer("max_batches", 0, least=0) or 1)
    growth = net.integer("sgdr_mult", 2)
    floor = net.number("learning_rate_min", 1e-5) / (net.number("learning_rate", 0.001) or 1)

    def factor(t: float) -> float:
        length = first
        if growth == 1:
            t -= length * (math.ceil(t / length) - 1)
        while t > length:
            t, length = t - length, length * growth
        return floor + (1 - floor) * (1 + math.cos(math.pi * t / length)) / 2

    return factor


def _policy(net: Section, power: float) -> Schedule:
    match net.choice("policy", "constant", _POLICIES):
        case "step":
            step, scale = net.integer("step", 1), net.number("scale", 1, most=1)
            return lambda t: math.pow(scale, t // step)
        case "steps":
            net.require("steps", "scales")
            steps, scales = net.integers("steps"), net.numbers("scales")
            if len(scales) < len(steps) or min(scales) < 0:
                raise net.error(f"must hold a factor for each of the {len(steps)} steps", "scales")
            starts = list(itertools.accumulate(steps, max))  # Each waits for those before it.
            return lambda t: math.prod(x for at, x in zip(starts, scales, strict=False) if t >= at)
        case "exp":
            base = net.number("gamma", 1, most=1)
            return lambda t: math.pow(base, t)
        case "poly":
            net.require("max_batches")
            last = net.integer("max_batches", 1)
            return lambda t: math.pow(max(0, 1 - t / last), power)
        case "sigmoid":
            middle, gamma = net.integer("step", 1), net.number("gamma", 1)
            return lambda t: (1 - math.tanh(gamma * (t - middle) / 2)) / 2
        case "random":
            return lambda t: math.pow(np.random.default_rng(round(t)).random(), power)
        case "sgdr":
            return _restarts(net)
    return lambda _: 1


def schedule(net: Section) -> Schedule:
    """The burn-in, and then the policy, whose count of updates includes the burn-in's."""
    burn_in, power = net.integer("burn_in", 0, least=0), net.number("power", 4)
    policy = _policy(net, power)
    return lambda t: math.pow(t / burn_in, power) if t < burn_in else policy(t)
