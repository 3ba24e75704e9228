"""The memory plan: what it takes, what a limit makes of it, and what is refused."""

import gc
import json
import re
import weakref
from unittest import mock

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.engine.harness import dirty_memory
from tilegrad import nn, optim
from tilegrad._backends import registry
from tilegrad._cli import main
from tilegrad._compiler.schedule import memory, memory_limit

RANDOM = np.random.default_rng(0)
BATCH = RANDOM.standard_normal((16, 8, 16, 16), np.float32), RANDOM.integers(0, 8, 16)


class Block(nn.Sequential):
    def __init__(self):
        layers = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()
        super().__init__(*layers, nn.Dropout(0.1))

    def forward(self, x):
        return x + super().forward(x)


def trainer(device, limit=None, *, depth=8, frozen=0):
    tg.manual_seed(0)
    blocks = [Block() for _ in range(depth)]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(device)
    model[:frozen].requires_grad_(False)
    optimizer = optim.SGD([x for x in model.parameters() if x.requires_grad], 0.1, momentum=0.9)

    @tg.compile(memory_limit=limit, winograd=False)
    def step(images, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    return model, step


def least_limit(device):
    with pytest.raises(MemoryError, match="raise the limit to") as refusal:
        trainer(device, 1)[1](*BATCH)
    return int(re.search(r"limit to (\d+)", str(refusal.value))[1])


@pytest.mark.exhaustive_on("opencl")
def test_a_limit_changes_no_bit_and_the_least_one_named_will_do(device):
    def trained(limit):
        model, step = trainer(device, limit)
        with dirty_memory(registry.device(device)):
            losses = [step(*BATCH).item() for _ in range(3)]
        state = {name: x.numpy().tobytes() for name, x in model.state_dict().items()}
        return step.plan(*BATCH), (losses, state)

    usual, expected = trained(None)
    least = least_limit(device)
    assert least < 0.55 * usual.peak_bytes
    for limit in int(0.75 * usual.peak_bytes), least:
        gc.collect()
        plan, found = trained(limit)
        assert plan.peak_bytes <= limit and len(plan.launches) > len(usual.launches)
        assert found == expected


def test_a_limit_that_is_met_anyway_changes_nothing():
    usual = trainer("cpu", depth=2)[1].plan(*BATCH)
    assert trainer("cpu", usual.peak_bytes, depth=2)[1].plan(*BATCH) == usual


def test_a_refusal_comes_before_anything_but_the_batch_is_allocated():
    (model, step), device = trainer("cpu", 200_000, depth=2), registry.device("cpu")
    before = np.array(model[0][0].weight)
    with mock.patch.object(device, "allocate", wraps=device.allocate) as allocate:
        with pytest.raises(tg.DeviceError, match="memory limit is 200,000 bytes"):
            step(*BATCH)
    assert max((call.args[0] for call in allocate.call_args_list), default=0) <= BATCH[0].nbytes
    np.testing.assert_array_equal(model[0][0].weight.numpy(), before)


def test_the_devices_own_memory_is_a_limit_too(monkeypatch):
    usual, least = trainer("cpu")[1].plan(*BATCH).peak_bytes, least_limit("cpu")
    monkeypatch.setattr(registry.device("cpu"), "capacity", usual - 1)
    assert trainer("cpu")[1].plan(*BATCH).peak_bytes < usual
    monkeypatch.setattr(registry.device("cpu"), "capacity", least // 2)
    with pytest.raises(MemoryError, match=r"cpu has .* use a batch of about") as refusal:
        trainer("cpu")[1](*BATCH)
    batch = int(str(refusal.value).split()[-1])
    assert trainer("cpu")[1].plan(*(x[:batch] for x in BATCH)).peak_bytes <= least // 2


def test_the_plan_is_what_is_allocated_and_little_more_than_is_live(compilations):
    gc.collect()
    device, held, live = registry.device("cpu"), weakref.WeakSet(), []

    def allocate(nbytes, allocate=device.allocate):
        held.add(allocation := allocate(nbytes))
        return allocation

    def plan_memory(blocks, *args, **kwargs):
        plan = memory.plan_memory(blocks, *args, **kwargs)
        live.append((memory.most_live(blocks), sum(plan.arenas)))
        return plan

    with (
        mock.patch.object(device, "allocate", allocate),
        mock.patch.object(memory_limit, "plan_memory", plan_memory),
    ):
        _, step = trainer("cpu")
        batch = [tg.tensor(x) for x in BATCH]
        _ = step(*batch)
    held |= set(step._scratch.arenas.values())
    allocated = sum(each.nbytes for each in held)
    assert step.plan(*batch).peak_bytes == pytest.approx(allocated, rel=0.05)
    assert max(live)[1] <= 1.15 * max(live)[0]


def test_frozen_layers_keep_no_activations():
    def peak(depth):
        return trainer("cpu", depth=depth, frozen=depth - 1)[1].plan(*BATCH).peak_bytes

    assert peak(12) - peak(4) < BATCH[0].nbytes


@pytest.mark.parametrize("limit", [0, -1, "1GB", float("nan")])
def test_a_limit_is_a_positive_number(limit):
    with pytest.raises(ValueError, match="positive number of bytes"):
        tg.compile(memory_limit=limit)


@pytest.mark.slow
def test_the_command_keeps_to_a_limit_or_names_the_least(tmp_path, capsys):
    pixels = RANDOM.integers(0, 256, (2000, 8, 8), np.uint8)
    np.savez(data := tmp_path / "pictures.npz", x=pixels, y=np.arange(2000) % 2)

    def train(*options):
        fixed = "--data", data, "--device", "cpu", "--epochs", 1, "--batch-size", 200, "--json"
        with pytest.raises(SystemExit) as end:
            main([str(x) for x in ("train", "lenet", *fixed, "--out", tmp_path / "run", *options)])
        return end.value.code, *capsys.readouterr()

    assert "like 512MiB" in train("--memory-limit", "a lot")[2]
    status, _, message = train("--memory-limit", "1.5 MiB")
    assert status == 2 and "limit is 1.5 MiB" in message
    least = int(re.search(r"limit to (\d+)", message)[1])
    limited, free = train("--memory-limit", least), train("--overwrite")
    assert limited[0] == 0, limited
    assert json.loads(limited[1])["loss"] == json.loads(free[1])["loss"]
