"""What is recorded runs as few programs, which are found again, and holds no memory for long."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.backends.test_process import run
from tests.beside_pytorch import eagerly
from tilegrad import nn, optim
from tilegrad._runtime import cuts, tape
from tilegrad._runtime.programs import TapeProgram
from tilegrad._tensor.autograd import whole

both_ways = pytest.mark.parametrize("wrap", [eagerly, tg.compile], ids=["plain", "compiled"])
X, LABELS = np.linspace(-1, 1, 96, dtype=np.float32).reshape(4, 2, 4, 3), np.arange(4) % 3


def trainer(device="cpu", dropout=0.0):
    tg.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(dropout), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(8, 3)).to(device)
    optimizer = optim.AdamW(model.parameters())

    def step(x, labels, between=id):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        between(loss)
        loss.backward()
        optimizer.step()
        return loss

    return model, step, (tg.tensor(X, device=device), tg.tensor(LABELS, device=device))


@pytest.fixture
def runs(monkeypatch):
    """The programs that are run."""
    ran, real = [], TapeProgram.run
    monkeypatch.setattr(
        TapeProgram, "run", lambda self, *args: ran.append(self) or real(self, *args)
    )
    return ran


@pytest.mark.slow_on("opencl")
def test_a_plain_step_is_one_program_and_that_of_the_compiled_step(device, compilations, runs):
    _, step, batch = trainer(device)
    losses = [step(*batch).item() for _ in range(3)]
    assert (len(compilations), len(runs)) == (1, 3)
    _, step, batch = trainer(device)
    compiled = tg.compile(lambda x, labels, step=step: step(x, labels, len_of_shape))
    assert [compiled(*batch).item() for _ in range(3)] == losses
    assert len(compilations) == 1


def len_of_shape(x):
    return len(x.shape)


def test_a_loop_that_reads_its_loss_first_runs_each_forward_pass_once(monkeypatch):
    again, real = [], whole.subgraph_pass
    monkeypatch.setattr(whole, "subgraph_pass", lambda *x: again.append(1) or real(*x))

    def trained(between):
        model, step, batch = trainer(dropout=0.5)
        losses = [step(*batch, between) for _ in range(4)]
        return [*losses, *(x.grad for x in model[1:].parameters()), *model.buffers(), tg.rand(2)]

    for ours, theirs in zip(trained(tg.Tensor.item), trained(id), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-2, atol=1e-3)
    assert len(again) <= 1


def test_a_read_before_backward_changes_no_gradient_mask_or_statistic():
    def trained(between):
        model, step, batch = trainer(dropout=0.5)
        step(*batch, between), step(*batch, between)
        return [*(x.grad for x in model[1:].parameters()), *model.buffers(), tg.rand(2)]

    for ours, expected in zip(trained(float), trained(id), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-3, atol=1e-3)


def test_a_gradient_is_that_of_the_values_that_the_forward_pass_saw():
    weight = nn.Parameter(tg.tensor([3.0]))
    for read in id, float:
        weight.grad, loss = None, (weight * weight).sum()
        read(loss)
        before = weight.item()
        weight.detach().add_(1).item()
        loss.backward()
        assert weight.grad.item() == 2 * before


CHANGING = {
    "numbers": (
        lambda x, n: (x * (n / 7) + n).clamp(max=n + 0.5),
        lambda x, n: (x * (n / 7) + n).clip(max=n + 0.5),
    ),
    "integers": (lambda x, n: x.long() + n < 2 * n, lambda x, n: x.astype(int) + n < 2 * n),
    "offsets": (
        lambda x, n: x[1:, n : n + 6 : 2] + x[0, n],
        lambda x, n: x[1:, n : n + 6 : 2] + x[0, n],
    ),
}


@both_ways
@pytest.mark.parametrize(("function", "reference"), CHANGING.values(), ids=CHANGING)
def test_a_thousand_numbers_take_a_few_programs(function, reference, wrap, compilations):
    array = np.arange(3030, dtype=np.float32).reshape(3, 1010) % 11
    x, function = tg.tensor(array), wrap(function)
    for n in range(1000):
        np.testing.assert_allclose(function(x, n), reference(array, n), rtol=1e-6)
    assert len(compilations) <= 3


@pytest.mark.slow_on("opencl")
def test_writes_and_gradients_follow_changing_offsets(device, compilations):
    weight, total = nn.Parameter(tg.ones(2, 9, device=device)), tg.zeros(2, 9, device=device)
    expected = np.zeros((2, 9))
    for n in range(6):
        part = weight[:, n : n + 4 : 3] * n
        part.sum().backward()
        total[:, n : n + 4 : 3] += part.detach()
        expected[:, n : n + 4 : 3] += n
        assert total.tolist() == weight.grad.tolist() == expected.tolist()
    assert len(compilations) <= 3


def test_a_thousand_dropout_rates_take_two_programs(compilations):
    x = tg.ones(4000)
    for p in np.linspace(0.01, 0.9, 1000):
        kept = F.dropout(x, p).numpy()
        assert kept.max() == pytest.approx(1 / (1 - p)) and abs((kept == 0).mean() - p) < 0.05
    assert len(compilations) == 2


def test_a_number_keeps_its_digits_beside_bfloat16_once_it_is_an_input(compilations):
    x = tg.linspace(1, 2, 50).bfloat16()
    first = (x * 1.003).tolist()
    assert (x * 1.7).tolist() != first
    assert (x * 1.003).tolist() == first != x.tolist()


def test_a_loop_that_reads_nothing_is_cut_into_pieces_that_share_programs(compilations):
    total, x = tg.zeros(2), tg.ones(2)
    for _ in range(3000):
        total += x * 2
    assert total.tolist() == [6000] * 2
    model, score = nn.Linear(2, 2), 0
    with tg.no_grad():
        for _ in range(100):
            score = score + model(x).sum()
    assert score.item() == pytest.approx(100 * model(x).sum().item(), abs=1e-3)
    assert len(compilations) <= 8
    assert max(len(program.steps) for program in compilations) <= tape.MOST_REPEATS


def test_only_what_is_still_referred_to_is_computed(compilations):
    x = tg.ones(64, 64)
    (x @ x).exp()
    assert (x + 1)[0, 0].item() == 2
    assert [len(program.steps) for program in compilations] == [1]


def test_a_batch_is_let_go_of_after_its_backward_pass():
    model, step, (_, labels) = trainer()
    x = tg.tensor(X)
    memory = weakref.ref(x._cell.storage)
    loss = step(x, labels, float)
    kept = model(x).detach()
    kept.tolist()
    del x
    assert memory() is None and loss.requires_grad
    weights = weakref.ref(model[0].weight._cell.storage)
    del model, step
    gc.collect()
    assert weights() is None


def test_an_error_of_shape_leaves_what_was_recorded_before():
    x = tg.ones(2) * 3
    with pytest.raises(ValueError, match="broadcast"):
        x + tg.ones(3)
    assert x.tolist() == [3, 3]


def test_a_thread_reads_what_another_recorded(device):
    x = tg.ones(2, device=device)
    doubled = x * 2
    with ThreadPoolExecutor(1) as other:
        tripled = other.submit(lambda: doubled + x).result()
        x.add_(1).tolist()
        assert (tripled.tolist(), other.submit(x.tolist).result()) == ([3, 3], [2, 2])


def test_a_bad_index_stops_and_raises_only_in_its_own_thread(device):
    x, count = tg.ones(2, device=device), tg.zeros((), device=device)
    with ThreadPoolExecutor(1) as other:
        bad = other.submit(lambda: x[tg.tensor([2], device=device)]).result()
        tg.manual_seed(0)  # Runs what every thread has recorded.
        assert count.add_(x.sum()).item() == 2
        with pytest.raises(IndexError, match="out of range"):
            other.submit(bad.tolist).result()


def test_threads_train_side_by_side():
    def trained(model, results):
        optimizer, x = optim.SGD(model.parameters(), 0.1), tg.ones(3, 2)
        for _ in range(50):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        results.append(model.weight.tolist())

    start, results = nn.Linear(2, 2), []
    threads = [
        threading.Thread(target=trained, args=(copy.deepcopy(start), results)) for _ in range(3)
    ]
    [each.start() for each in threads], [each.join() for each in threads]
    trained(start, results)
    assert results == [results[0]] * 4


def test_autocast_gives_products_in_bfloat16_and_leaves_the_rest():
    model, x = nn.Linear(8, 2), tg.linspace(-1, 1, 8)
    with tg.autocast("cpu", tg.bfloat16):
        y = model(x)
        with tg.autocast("cpu", enabled=False):
            exact = model(x)
        total = y.sum()
    total.backward()
    assert [each.dtype for each in (y, exact, total)] == [tg.bfloat16, tg.float32, tg.float32]
    assert model.weight.grad.tolist() == [x.bfloat16().tolist()] * 2
    np.testing.assert_allclose(y.float().detach(), exact.detach(), atol=0.02)
    assert tg.autocast("cpu", tg.float16)(model)(x).dtype == tg.float16


@pytest.mark.slow_on("opencl")
def test_layers_take_float64_in_the_type_of_their_weights(device):
    x = tg.from_numpy(X.astype(np.float64)).to(device)
    for layer in nn.Linear(3, 2), nn.Conv2d(2, 1, 1), nn.BatchNorm2d(2), nn.LayerNorm(3):
        y = layer.to(device)(x)
        assert y.dtype == tg.float32 and y.tolist() == layer(x.float()).tolist()


@pytest.mark.slow
def test_one_switch_runs_each_operation_by_itself():
    script = """
import sys, tilegrad as tg
from tilegrad._runtime import programs
w = tg.ones(2, requires_grad=True)
tg.compile(lambda: (w * 3).exp().sum().backward())()
print(round(w.grad[0].item()), len(programs._programs), file=sys.stderr)
"""
    gradient, count = map(int, run(script, TILEGRAD_EAGER="1").split())
    assert gradient == 60 and count >= 6


@both_ways
@pytest.mark.parametrize("source", ["labels", "scores"])
def test_a_loss_of_changing_size_does_not_compile_the_network_again(wrap, source, compilations):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    optimizer, x = optim.SGD(model.parameters(), 0), tg.randn(20, 4)

    @wrap
    def step(mask):
        scores = model(x)
        optimizer.zero_grad()
        scores[mask if source == "labels" else mask & scores[:, 0].isfinite()].sum().backward()
        optimizer.step()

    for count in range(1, 21):
        step(tg.tensor(np.arange(20) < count))
        assert model[3].bias.grad.tolist() == [count] * 4
    products = [any(step.kernel.operations for step in each.steps) for each in compilations]
    assert sum(products) <= cuts.VARIANTS + 2


@pytest.mark.slow
@pytest.mark.parametrize("is_tracked", [False, True])
def test_operations_in_ever_new_orders_stop_compiling(is_tracked, compilations):
    names = np.random.default_rng(0).choice(["sin", "cos", "tanh"], (200, 14))
    x = tg.tensor([0.5], requires_grad=is_tracked)
    for order in names:
        y, x.grad, value, slope = x, None, 0.5, 1.0
        for name in order:
            y = getattr(y, name)()
            slopes = {"sin": np.cos(value), "cos": -np.sin(value), "tanh": np.cosh(value) ** -2}
            value, slope = getattr(np, name)(value), slope * slopes[name]
        if is_tracked:
            y.backward()
            assert x.grad.item() == pytest.approx(slope, rel=1e-3)
        assert y.item() == pytest.approx(value, rel=1e-4)
    assert len(compilations) < 70
