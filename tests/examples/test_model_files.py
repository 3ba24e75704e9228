"""Model files in PyTorch's usual style train as they do there, with only their imports changed.

Each has a `Model`, makes a `batch` of arrays, and computes its `loss`.
"""

import functools
import re
from pathlib import Path

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import assert_matches, eagerly, normal, torch, whole

FOLDER = Path(__file__).with_name("model_files")
STEPS = 3


def imported(name, library):
    path = FOLDER / f"{name}.py"
    source, names = path.read_text(), {"__name__": name}
    if library is tg:
        source = re.sub(r"(?m)^import torch$", "import tilegrad as torch", source)
        source = re.sub(r"(?m)^(import|from) torch\b", r"\1 tilegrad", source)
    exec(compile(source, path, "exec"), names)
    assert names["torch"] is library
    return names


def trained(file, model, device, wrap):
    """The losses of a few steps, and then one in eval mode."""
    library = file["torch"]
    optimizer = library.optim.SGD(model.to(device).parameters(), lr=0.05, momentum=0.9)

    @wrap
    def step(*batch):
        optimizer.zero_grad()
        loss = file["loss"](model, *batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def batch(seed):
        arrays = file["batch"](*(functools.partial(draw, seed=seed) for draw in (normal, whole)))
        return [library.tensor(array, device=device) for array in arrays]

    losses = [step(*batch(seed)).item() for seed in range(STEPS)]
    with library.no_grad():
        return [*losses, file["loss"](model.eval(), *batch(STEPS)).item()]


def case(path):
    marks = [] if path.stem in ("unet3d", "seq2seq") else [pytest.mark.exhaustive]
    return pytest.param(path.stem, marks=marks)


@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("wrap", [eagerly, pytest.param(tg.compile, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", [case(path) for path in sorted(FOLDER.glob("*.py"))])
def test_a_model_follows_pytorch(name, wrap, device):
    torch.manual_seed(0)
    their_file, our_file = imported(name, torch), imported(name, tg)
    theirs, ours = their_file["Model"](), our_file["Model"]()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})
    expected = trained(their_file, theirs, "cpu", eagerly)
    np.testing.assert_allclose(trained(our_file, ours, device, wrap), expected, rtol=2e-5)
    for key, value in theirs.state_dict().items():
        assert_matches(ours.state_dict()[key], value, key)
