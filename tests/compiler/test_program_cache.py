"""Whole programs in the disk cache: when one is used again, and when it must not be."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import tilegrad as tg
from tests.backends.test_process import entries, run
from tests.conftest import forget_programs
from tilegrad import nn
from tilegrad._backends import cache, registry
from tilegrad._compiler import program_cache

TRAINING = """
import hashlib, os, sys
import tilegrad as tg
from tilegrad import nn
from tilegrad._compiler import program_cache

if "WARM" in os.environ:
    compile_small = program_cache.compile_graph

    def compile_graph(request, target):
        assert len(request.nodes) < program_cache.FEWEST_NODES
        return compile_small(request, target)

    program_cache.compile_graph = compile_graph

tg.manual_seed(0)
model = nn.ModuleList([nn.Conv2d(64, 64, 3, padding=1), nn.GRU(64, 8)]).to(sys.argv[1])
optimizer = tg.optim.SGD(model.parameters(), lr=0.1)

@tg.compile(precision="bfloat16")
def step(x):
    optimizer.zero_grad()
    model[1](model[0](x).flatten(2).permute(2, 0, 1))[0].mean().backward()
    optimizer.step()

step(tg.randn(4, 64, 4, 4, device=sys.argv[1]))
weights = b"".join(each.detach().cpu().numpy().tobytes() for each in model.parameters())
print(hashlib.sha256(weights).hexdigest(), file=sys.stderr)
"""
X = np.linspace(-2, 2, 6, dtype=np.float32).reshape(3, 1, 2)


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Every program is saved, in an empty cache. The mock counts those that were generated."""
    monkeypatch.setenv("TILEGRAD_CACHE", str(tmp_path))
    monkeypatch.setattr(program_cache, "cached", cache.cached)
    monkeypatch.setattr(program_cache, "FEWEST_NODES", 0)
    monkeypatch.setattr(
        program_cache, "compile_graph", made := mock.Mock(wraps=program_cache.compile_graph)
    )
    return made


@pytest.mark.slow
@pytest.mark.exhaustive_on("opencl")
def test_a_later_process_generates_nothing_and_gets_the_same_bits(tmp_path, device):
    cold = run(TRAINING, device, TILEGRAD_CACHE=str(tmp_path), PYTHONHASHSEED="1")
    filled = entries(tmp_path)
    assert run(TRAINING, device, TILEGRAD_CACHE=str(tmp_path), PYTHONHASHSEED="2", WARM="") == cold
    assert entries(tmp_path) == filled


@pytest.mark.parametrize("change", ["code", "machine", "tuned", "constant", "limit"])
def test_a_program_is_generated_again_if_anything_behind_it_changes(compiles, monkeypatch, change):
    def generated(factor=0.0, **options):
        compiles.reset_mock()
        forget_programs()
        result = tg.compile(lambda x: x * factor, **options)(X).numpy()
        assert result.tobytes() == (X * factor).tobytes()
        return compiles.called

    assert generated()
    assert not generated()
    target = registry.device("cpu").target
    if change == "code":
        monkeypatch.setattr(program_cache, "_CODE", "of another version")
    elif change == "machine":
        monkeypatch.setattr(target, "machine", replace(target.machine, units=999))
    elif change == "tuned":
        monkeypatch.setattr(target, "tuned", {"a product": "a plan"})
    options = {"constant": {"factor": -0.0}, "limit": {"memory_limit": 2**20}}
    assert generated(**options.get(change, {}))


def test_recurrent_cells_of_one_shape_do_not_share_a_program(compiles):
    for name, function in ("tanh", np.tanh), ("relu", lambda x: x.clip(0)):
        layer = nn.RNN(2, 2, nonlinearity=name, bias=False)
        layer.load_state_dict({"weight_ih_l0": np.eye(2), "weight_hh_l0": np.zeros((2, 2))})
        np.testing.assert_allclose(tg.compile(layer)(X)[0].numpy(), function(X), atol=1e-6)


def test_an_edit_to_any_source_file_changes_the_key(tmp_path):
    (tmp_path / "inner").mkdir()
    (source := tmp_path / "inner" / "kernel.py").write_text("TILE = 4")
    before = program_cache._digest(tmp_path)
    source.write_text("TILE = 8")
    assert program_cache._digest(tmp_path) != before
