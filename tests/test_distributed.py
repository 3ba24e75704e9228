"""Several ranks on this machine, under the mpiexec of the mpich wheel."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tilegrad import distributed
from tilegrad._backends.interface import DeviceError
from tilegrad._runtime.distributed.ranks import world

pytest.importorskip("mpi4py")
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"


def launch(ranks, *arguments):
    """The time limit tells a hang from an error."""
    start = [MPIEXEC, "-iface", "lo", "-n", ranks] if ranks > 1 else []
    command = [str(each) for each in (*start, sys.executable, *arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, input="")


def succeed(ranks, *arguments):
    done = launch(ranks, *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize("mode", ["compiled", pytest.param("eager", marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_two_ranks_with_uneven_shares_follow_one(device, mode, tmp_path):
    for ranks in 1, 2:
        succeed(ranks, Path(__file__).parent / "ranks" / "hand_written.py", device, mode, tmp_path)
    alone, first, second = (
        json.loads((tmp_path / f"{name}.json").read_text())
        for name in ("0-of-1", "0-of-2", "1-of-2")
    )
    assert (first["weights"], first["losses"]) == (second["weights"], second["losses"])
    np.testing.assert_allclose(first["losses"], alone["losses"], rtol=1e-5)
    np.testing.assert_allclose(first["weights"], alone["weights"], atol=1e-5)
    if mode == "compiled":
        names = first["launches"]
        last_product = max(n for n, name in enumerate(names) if "conv_weight_grad" in name)
        assert names[:last_product].count("all_reduce_start_16384") == 2
        assert not any(name.startswith("all_reduce_wait") for name in names[:last_product])


@pytest.fixture
def pictures(tmp_path):
    random = np.random.default_rng(0)
    parts = {"train": 35, "test": 8}  # Batches of 11 leave two samples, too few to share.
    arrays = {f"x_{x}": random.integers(0, 256, (n, 8, 8), np.uint8) for x, n in parts.items()}
    arrays |= {f"y_{x}": np.arange(n) % 3 for x, n in parts.items()}
    np.savez(tmp_path / "pictures.npz", **arrays)
    return tmp_path / "pictures.npz"


CFG = """[net]
batch=10
subdivisions=2
width=8
height=8
channels=1
max_batches=8
learning_rate=0.1
[connected]
output=3
activation=linear
[softmax]
"""


@pytest.mark.slow
@pytest.mark.parametrize(("model", "ranks"), [("mlp", 2), ("net.cfg", 3)])
def test_the_command_shares_each_batch_and_speaks_once(model, ranks, pictures, tmp_path):
    (tmp_path / "net.cfg").write_text(CFG)
    given = [tmp_path / model] if "." in model else [model, "--batch-size", 11, "--epochs", 2]

    def train(ranks):
        out = tmp_path / f"run-{ranks}"
        options = "--data", pictures, "--device", "cpu", "--out", out, "--json"
        done = succeed(ranks, "-m", "tilegrad", "train", *given, *options)
        assert done.stderr.count("Compiled in") == 1
        with (out / "metrics.csv").open() as file:
            rows = list(csv.DictReader(file))
        scores = [
            float(x) for row in rows for key, x in row.items() if "loss" in key or "acc" in key
        ]
        return [json.loads(done.stdout)["loss"], *scores]

    np.testing.assert_allclose(train(ranks), train(1), rtol=1e-3)


def test_a_mistake_is_reported_once(tmp_path):
    options = "--data", tmp_path / "absent", "--device", "cpu", "--out", tmp_path / "run"
    done = launch(2, "-m", "tilegrad", "train", *options)
    assert (done.returncode, done.stderr.count("Error"), done.stdout) == (2, 1, "")


ENDINGS = {
    "exception": "raise ValueError('lost')",
    "exit": "sys.exit(0)",
    "killed": "os.kill(os.getpid(), 9)",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_rank_that_dies_ends_the_job_with_an_error(ending):
    script = f"""
import os, sys
from tilegrad import distributed
distributed.barrier()
if distributed.get_rank() == 1:
    {ENDINGS[ending]}
distributed.barrier()
print("carried on")
"""
    done = launch(2, "-c", script)
    assert done.returncode != 0 and "carried on" not in done.stdout
    assert ending == "killed" or "rank 1 has stopped" in done.stderr


PMIX = {"PMIX_RANK": "0", "PMIX_NAMESPACE": "job"}


@pytest.mark.parametrize(
    ("environment", "several"),
    [
        ({"PMI_SIZE": "2"}, True),
        ({"OMPI_COMM_WORLD_SIZE": "2"} | PMIX, True),
        ({"SLURM_STEP_NUM_TASKS": "2"} | PMIX, True),
        (PMIX | {"PMIX_RANK": "1"}, True),
        ({"PMIX_RANK": "0"}, False),
        ({"PMIX_RANK": "3"}, False),
        (PMIX, False),
        ({"SLURM_STEP_NUM_TASKS": "1"} | PMIX, False),
        ({"OMPI_COMM_WORLD_SIZE": "1"} | PMIX, False),
        ({"SLURM_STEP_NUM_TASKS": "2"}, False),
    ],
    ids=str,
)
def test_only_several_ranks_need_mpi4py(environment, several, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setattr(os, "environ", environment)
    if several:
        with pytest.raises(DeviceError, match="pip install mpi4py"):
            world.__wrapped__()
    else:
        assert world.__wrapped__() is None


def test_without_mpiexec_there_is_one_rank():
    assert (distributed.get_rank(), distributed.get_world_size()) == (0, 1)
    assert distributed.get_device("cpu") == "cpu"
