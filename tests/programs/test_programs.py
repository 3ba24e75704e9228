"""Small programs with state and aliasing give PyTorch's results, with or without tg.compile.

A program starts at a line `## name`, and leaves its result in `r`. It may use `torch`, `nn`, `F`,
`np` and `compiled`, which is `tg.compile` on tilegrad and does nothing on PyTorch. `batch(n)` and
`linear()` give an input and a layer that are the same on both.
"""

import copy
import importlib
import math
import random
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import torch

SLOW = "long_loop", "compiled_causal_convolution"
QUICK = "third_derivatives", "hooks_that_read_values", "a_function_is_differentiated_twice"

PRELUDE = """
def batch(n):
    return torch.arange(8.0).view(4, 2).add(n).sin()

def linear():
    layer = nn.Linear(2, 2)
    weight, bias = torch.tensor([[0.5, -0.3], [0.2, 0.8]]), torch.tensor([0.1, -0.2])
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer
"""


def programs():
    for path in sorted(Path(__file__).parent.glob("*.txt")):
        for block in path.read_text().split("## ")[1:]:
            name, source = block.split("\n", 1)
            is_slow = name in SLOW or (
                path.stem in ("training", "autograd", "habits") and name not in QUICK
            )
            yield pytest.param(source, id=name, marks=[pytest.mark.slow] if is_slow else [])


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else value


def same(ours, theirs):
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(same, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-4, abs_tol=1e-5)
    return ours == theirs


def result(library, source):
    module = sys.modules["program"] = types.ModuleType("program")
    names = vars(module)
    names.update(torch=library, nn=library.nn, F=library.nn.functional)
    names.update(np=np, copy=copy, math=math, random=random, time=time)
    importlib.import_module(f"{library.__name__}.utils.checkpoint")
    names["compiled"] = tg.compile if library is tg else lambda function, **_: function
    try:
        exec(compile(PRELUDE, "prelude.py", "exec"), names)
        exec(compile(source, "program.py", "exec"), names)
    finally:
        del sys.modules["program"]
    return plain(names["r"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("source", list(programs()))
def test_a_program_gives_pytorchs_result(source):
    ours, theirs = result(tg, source), result(torch, source)
    assert same(ours, theirs), f"{ours}, and PyTorch {theirs}"
