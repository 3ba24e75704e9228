"""A PyTorch script, with only its imports changed, leaves the same state."""

import functools
from pathlib import Path

import numpy as np
import pytest

import tilegrad as tg

SCRIPT = Path(__file__).with_name("pytorch_script.py")
IMPORTS = {
    "import torch\n": "import tilegrad as torch\n",
    "import torch.nn.functional": "import tilegrad.nn.functional",
    "from torch import": "from tilegrad import",
}
# Twelve steps, each through some ten sums of up to 168 terms, as a share of a tensor's largest.
TOLERANCE = 12 * 10 * 168**0.5 * 2**-24


def train(imports, device, wrap):
    source, names = SCRIPT.read_text(), {"__name__": SCRIPT.stem}
    for old, new in imports.items():
        source = source.replace(old, new)
    exec(compile(source, SCRIPT, "exec"), names)
    assert (names["torch"] is tg) == bool(imports)
    return names["train"](device, wrap)


def eager(step):
    return step


@functools.cache
def with_pytorch():
    pytest.importorskip("torch")
    return train({}, "cpu", eager)


@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize("wrap", [tg.compile, eager])
def test_the_script_leaves_pytorchs_state(wrap, device):
    expected, history = with_pytorch(), train(IMPORTS, device, wrap)
    for stage, theirs in expected.items():
        assert history[stage].keys() == theirs.keys(), stage
        for name, value in theirs.items():
            np.testing.assert_allclose(
                history[stage][name],
                value,
                rtol=0,
                atol=TOLERANCE * np.abs(value).max(),
                err_msg=f"{stage}: {name}",
                strict=True,
            )
