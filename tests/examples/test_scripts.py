"""Scripts in PyTorch's style follow PyTorch for several steps, with only their imports changed.

Each has `train(prepare, draw, wrap)`. `prepare` gives a model its weights and its device, `draw`
makes random tensors that are the same on both libraries, and `wrap` may compile.
"""

import functools
import re
from pathlib import Path

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import eagerly, torch

SCRIPTS = {path.stem: path for path in sorted(Path(__file__).with_name("scripts").glob("*.py"))}


def train(name, library, device, wrap):
    random, names = np.random.default_rng(0), {"__name__": name}
    source = SCRIPTS[name].read_text()
    if library is tg:
        source = re.sub(r"^import torch$", "import tilegrad as torch", source, flags=re.MULTILINE)
        source = re.sub(r"^(import|from) torch\b", r"\1 tilegrad", source, flags=re.MULTILINE)
    exec(compile(source, SCRIPTS[name], "exec"), names)
    assert names["torch"] is library

    def draw(*shape):
        return library.tensor(random.standard_normal(shape, np.float32), device=device)

    def prepare(model):
        for each in model.to(device).parameters():
            each.data.copy_(draw(*each.shape) / 2)
        return model

    return [x.detach().cpu().numpy() for x in names["train"](prepare, draw, wrap)]


@functools.cache
def with_pytorch(name):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return train(name, torch, "cpu", eagerly)


@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize("wrap", [tg.compile, pytest.param(eagerly, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_follows_pytorch(name, wrap, device):
    pairs = zip(train(name, tg, device, wrap), with_pytorch(name), strict=True)
    for number, (ours, theirs) in enumerate(pairs):
        limit = 1e-4 * max(np.abs(theirs).max(), 0.1)
        np.testing.assert_allclose(
            ours, theirs, rtol=0, atol=limit, err_msg=f"{number}", strict=True
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wgan_gp", "quantiser"])
def test_penalties_and_functions_let_the_python_be_skipped(name):
    train(name, tg, "cpu", functools.partial(tg.compile, fullgraph=True))
