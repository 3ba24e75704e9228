"""What changes in place and what does not, gradient modes, and the way to and from the host."""

import subprocess
import sys

import numpy as np
import pytest

import tilegrad as tg
from tilegrad import nn

both_modes = pytest.mark.parametrize("wrap", [lambda f: f, tg.compile], ids=["eager", "compiled"])


@both_modes
@pytest.mark.slow_on("opencl")
def test_descent_can_be_written_by_hand(wrap, device):
    w = tg.ones(2, device=device, requires_grad=True)
    p = nn.Parameter(tg.ones(2, device=device))

    @wrap
    def step():
        nonlocal w
        (w * w + p * p).sum().backward()
        with tg.no_grad():
            w -= 0.25 * w.grad
        p.data -= 0.25 * p.grad
        w.grad.zero_()
        p.grad = None

    for _ in range(3):
        step()
    assert w.tolist() == p.tolist() == [0.125, 0.125]
    assert w.is_leaf and w.requires_grad


@both_modes
def test_a_plain_tensor_accumulates_in_place(wrap, device):
    total = tg.zeros(2, device=device)

    @wrap
    def add(x):
        total.add_(tg.zeros(2, device=device).add_(x))
        total[0] = 0

    for _ in range(3):
        add(tg.ones(2, device=device))
    assert total.tolist() == [0, 3]


def test_a_variable_made_in_a_compiled_function_needs_only_one_run(python_runs):
    @tg.compile
    def slope(x):
        x = x.clone().requires_grad_()
        (x * x).sum().backward()
        return x.grad

    assert [slope(tg.tensor([x])).item() for x in (1.0, 2.0, 3.0)] == [2, 4, 6]
    assert len(python_runs) == 1


def test_augmented_assignment_changes_the_tensor_itself():
    value = alias = tg.ones(1)
    value += 1
    state = same = nn.Parameter(tg.ones(1), requires_grad=False)
    state *= 3
    assert (value.item(), alias.item(), same.item()) == (2, 2, 3)
    assert state is same


def test_an_element_takes_augmented_assignment():
    x = tg.zeros(3)
    x[1] += 2
    x[x > 1] *= 4
    assert x.tolist() == [0, 8, 0]


def test_a_view_of_a_temporary_can_be_written_to():
    x = tg.ones(2, requires_grad=True)
    fresh = x.clone().detach().view(1, 2).mul_(3)
    assert (fresh.tolist(), x.tolist()) == ([[3, 3]], [1, 1])


def test_a_clone_keeps_its_value_while_data_follows_the_parameter():
    parameter = nn.Parameter(tg.ones(1))
    clone, data = parameter.data.clone(), parameter.data
    parameter.data.fill_(5)
    assert (clone.item(), data.item(), parameter.item()) == (1, 5, 5)
    assert type(parameter + 1) is type(data) is tg.Tensor


def test_no_grad_is_a_context_and_a_decorator():
    x = tg.ones(1, requires_grad=True)

    def tracks():
        return (x * 2).requires_grad

    @tg.no_grad()
    def generate():
        yield tracks()

    with tg.no_grad():
        assert not tracks()
        assert tg.enable_grad()(tracks)()
    assert not tg.no_grad(tracks)()
    assert [(inside, tracks()) for inside in generate()] == [(False, True)]
    with pytest.raises(ZeroDivisionError), tg.no_grad():
        _ = 1 / 0
    assert tracks()


def test_a_gradient_returns_from_another_device(device):
    x = tg.tensor([1.0, 2.0], requires_grad=True)
    there = x.to(device)
    (there * there).cpu().sum().backward()
    assert (there.device, x.grad.device, x.grad.tolist()) == (device, "cpu", [2, 4])


def test_arrays_and_cpu_scalars_join_a_tensor_on_any_device(device):
    x = tg.ones(2, device=device)
    y = np.array([1.0, 2.0]) * (tg.tensor(3.0) + x)
    assert (y.device, y.tolist(), y[tg.tensor([1])].tolist()) == (device, [4, 8], [8])


def test_host_data_is_copied_both_ways(device):
    array = np.arange(6.0).reshape(2, 3)[:, ::-1]
    x = tg.tensor(array, device=device)
    array[:] = -1
    np.array(x)[:] = -1
    assert (x.dtype, x.tolist()) == (tg.float64, [[2, 1, 0], [5, 4, 3]])


def test_a_list_of_tensors_makes_a_tensor():
    rows = tg.tensor([[1, 2], [3, 4]])
    assert tg.tensor(list(rows)).tolist() == [[1, 2], [3, 4]]
    assert tg.tensor([rows.sum(), tg.tensor(0.5)]).tolist() == [10, 0.5]


def test_a_tensor_describes_itself():
    x = tg.zeros(2, 3)
    assert (x.size(), x.size(-1), x.dim(), x.numel(), len(x)) == ((2, 3), 3, 2, 6, 2)
    half = tg.tensor(0.5, dtype=tg.bfloat16)
    assert (float(half), f"{half:.2f}", bool(half), "ab"[tg.tensor(1)]) == (0.5, "0.50", True, "b")
    assert repr(half) == "tensor(0.5, dtype=tilegrad.bfloat16)"
    assert repr(tg.ones(2, requires_grad=True)) == "tensor([1., 1.], requires_grad=True)"


def test_whole_tensors_can_be_compared():
    x = tg.tensor([1, np.inf])
    assert tg.equal(x, x.clone()) and not tg.equal(x, x[None])
    assert tg.allclose(x, x + 1e-6) and not tg.allclose(tg.ones(2), x)


def test_devices_lists_every_device_that_opens(device):
    tg.synchronize(device)
    assert tg.devices()[0] == "cpu"
    assert device in tg.devices()


def test_every_exported_name_exists():
    for module in tg, nn, nn.functional, nn.init, nn.utils:
        assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_importing_loads_nothing_heavy():
    script = "import sys, tilegrad; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    heavy = {"llvmlite", "pyopencl", "cuda", "safetensors", "ml_dtypes", "PIL", "rich", "typer"}
    assert not heavy & set(loaded.stdout.split())
