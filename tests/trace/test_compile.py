"""What a compiled step promises about shapes, state, aliasing, repeatability and safety."""

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad import nn, optim
from tilegrad._backends import registry
from tilegrad._runtime.context import Context
from tilegrad._trace.compiled import MOST_SIGNATURES

pytestmark = pytest.mark.filterwarnings("ignore:.*has no bfloat16")
both_ways = pytest.mark.parametrize("wrap", [tg.compile, lambda f: f], ids=["compiled", "eager"])


class Trainer:
    """A small classifier with all four kinds of state."""

    def __init__(self, device, wrap=tg.compile, *, dropout=0.0):
        tg.manual_seed(1)
        self.model = nn.Sequential(
            nn.Linear(4, 16, bias=False), nn.BatchNorm1d(16), nn.Dropout(dropout), nn.Linear(16, 3)
        ).to(device)
        self.optimizer = optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.device = device
        self.step = wrap(self.step)

    def step(self, x, labels):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.model(x), labels)
        loss.backward()
        self.optimizer.step()
        return loss

    def batch(self, size=6):
        x = np.random.default_rng(size).normal(size=(size, 4))
        return tg.tensor(x, device=self.device), tg.tensor(np.arange(size) % 3, device=self.device)

    def state(self):
        held = [x for each in self.optimizer.state_dict()["state"].values() for x in each.values()]
        return [each.tolist() for each in [*self.model.state_dict().values(), *held]]


# Shapes


def test_each_shape_gets_a_program_and_all_share_the_parameters(python_runs):
    compiled, eager = Trainer("cpu"), Trainer("cpu", lambda step: step)
    for size in 6, 6, 2, 6, 2:
        losses = [each.step(*each.batch(size)).item() for each in (compiled, eager)]
        assert losses[0] == pytest.approx(losses[1], rel=5 * 50 * 2**-24)
    assert [len(x) for x, _ in python_runs] == [6, 2]


def test_programs_share_one_scratch_arena():
    trainer = Trainer("cpu")
    scratch = Context.of(registry.device("cpu")).scratch()
    first = trainer.step(*trainer.batch()).item()
    trainer.step(*trainer.batch(4096))
    arenas = dict(scratch.arenas)
    assert np.isfinite(trainer.step(*trainer.batch()).item())
    assert scratch.arenas == arenas
    assert trainer.step._scratch is scratch
    other = Trainer("cpu")
    assert other.step(*other.batch()).item() == first


def test_the_known_signatures_are_bounded_and_the_least_recently_used_goes(python_runs):
    measure = tg.compile(len, fullgraph=True)
    for size in range(1, MOST_SIGNATURES + 2):
        assert (measure(np.zeros(0)), measure(np.zeros(size))) == (0, size)
    python_runs.clear()
    for size in 0, MOST_SIGNATURES + 1, 1:
        measure(np.zeros(size))
    assert [len(x) for (x,) in python_runs] == [1]


def test_arguments_and_results_may_be_nested_and_arrays_go_to_the_device(device):
    weight = nn.Parameter(tg.tensor([1.0, 2.0], device=device))

    @tg.compile
    def nested(pair, *, named):
        return {"sum": pair[0] + pair[1] * weight, "rest": [named["x"], pair[0], 3, None]}

    strided = np.arange(4.0)[::-2]
    result = nested((tg.ones(2), strided), named={"x": np.array([5, 6])})
    assert result["sum"].tolist() == [4, 3]
    assert (str(result["sum"].device), result["sum"].dtype) == (device, tg.float32)
    assert [result["rest"][0].tolist(), result["rest"][1].tolist()] == [[5, 6], [1, 1]]
    assert result["rest"][2:] == [3, None]


# State


@both_ways
def test_cells_take_updates_in_place(wrap, device):
    weight, count = nn.Parameter(tg.ones(2, device=device)), tg.zeros((), device=device)

    @wrap
    def step(weight):
        weight.grad = None
        (weight * weight).sum().backward()
        with tg.no_grad():
            weight -= 0.25 * weight.grad
        count.copy_(count + 1)

    step(weight)
    step(weight)
    assert (weight.tolist(), weight.grad.tolist(), count.item()) == ([0.25] * 2, [1, 1], 2)
    nn.init.constant_(weight, 8)
    step(weight)
    assert weight.tolist() == [4, 4]


@both_ways
def test_cells_can_be_swapped_and_transposed(wrap, device):
    start = np.arange(40.0 * 40).reshape(40, 40)
    a, b, c = (nn.Parameter(tg.tensor(start * n, device=device), False) for n in (1, 2, 3))

    @wrap
    def shuffle():
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        c.copy_(c.transpose(0, 1))
        return old

    for expected in (
        (start, 2 * start, start, 3 * start.T),
        (2 * start, start, 2 * start, 3 * start),
    ):
        np.testing.assert_array_equal([x.numpy() for x in (shuffle(), a, b, c)], expected)


def test_gradients_accumulate_over_calls(device):
    weight = nn.Parameter(tg.zeros(2, device=device))
    optimizer = optim.SGD([weight], lr=1)
    accumulate = tg.compile(lambda x: (weight * x).sum().backward())
    update = tg.compile(lambda: (optimizer.step(), optimizer.zero_grad()))
    for rounds in 1, 2, 3:
        for scale in 1, 2, 4:
            accumulate(np.array([1.0, 2.0]) * scale)
        assert weight.grad.tolist() == [7, 14]
        update()
        assert weight.grad is None
        update()
        assert weight.tolist() == [-7 * rounds, -14 * rounds]


def test_gradients_can_be_clipped_inside_a_step(device):
    a, b = (nn.Parameter(tg.zeros(n, device=device)) for n in (1, 4))
    optimizer = optim.SGD([a, b], lr=1)

    @tg.compile
    def step(scale):
        optimizer.zero_grad()
        ((3 * a.sum() + 2 * b.sum()) * scale).backward()
        norm = nn.utils.clip_grad_norm_([a, b], 1.0)
        optimizer.step()
        return norm

    assert [step(np.array(x)).item() for x in (1.0, 0.1)] == pytest.approx([5, 0.5])
    assert [a.item(), *b.tolist()] == pytest.approx([-0.9] + [-0.6] * 4)


@pytest.mark.parametrize("writer", ["eager", "load", "compiled", "other shape"])
@pytest.mark.oclgrind
def test_a_bfloat16_step_sees_weights_that_changed_elsewhere(writer, device):
    layer = nn.Linear(16, 16, bias=False).to(device)
    optimizer = optim.SGD(layer.parameters(), lr=1)
    nn.init.zeros_(layer.weight)

    @tg.compile(precision="bfloat16")
    def step(x):
        optimizer.zero_grad()
        total = layer(x).float().sum()
        total.backward()
        optimizer.step()
        return total

    lower = {
        "eager": lambda: nn.init.constant_(layer.weight, layer.weight[0, 0].item() - 2),
        "load": lambda: layer.load_state_dict({"weight": layer.weight.numpy() - 2}),
        "compiled": tg.compile(tg.no_grad()(lambda: layer.weight.copy_(layer.weight - 2).sum())),
        "other shape": lambda: step(np.ones((2, 16))),
    }[writer]
    seen = []
    for _ in range(3):
        seen += [step(np.ones((1, 16))).item() / -256 for _ in range(2)]
        lower()
    assert seen == [0, 1, 4, 5, 8, 9]


# Aliasing


@both_ways
def test_an_argument_is_changed_in_place(wrap):
    @wrap
    def change(x):
        y = x
        y -= 1
        return x, y, F.relu(x, inplace=True)

    x = tg.tensor([-1.0, 3.0])
    for left in 2, 1, 0:
        assert all(each is x for each in change(x))
        assert x.tolist() == [0, left]


@both_ways
def test_a_write_to_a_view_reaches_its_base(wrap):
    weight = nn.Parameter(tg.ones(2, 2), requires_grad=False)
    double = wrap(lambda: weight[0].mul_(2))
    first, _, _ = double(), double(), double()
    assert (weight.tolist(), first.tolist()) == ([[8, 8], [1, 1]], [8, 8])


@pytest.mark.oclgrind
def test_gradients_and_outputs_survive_later_calls(device):
    trainer = Trainer(device)
    for _ in range(2):
        loss = trainer.step(*trainer.batch())
    kept = [loss, trainer.model[0].weight.grad, trainer.model[3].weight.grad[0]]
    before, state = [each.tolist() for each in kept], trainer.state()
    for _ in range(2):
        trainer.step(*trainer.batch())
    assert [each.tolist() for each in kept] == before
    assert all(old != new for old, new in zip(state, trainer.state(), strict=True))


def test_an_array_may_change_as_soon_as_the_call_returns(device):
    one, array = tg.ones((), device=device), np.zeros(4, np.float32)
    add, results = tg.compile(lambda x: x + one), []
    for value in range(40):
        array[:] = value
        results.append(add(array))
    assert [each.tolist() for each in results] == [[value + 1] * 4 for value in range(40)]


# Repeatability


@pytest.mark.exhaustive_on("opencl")
def test_the_same_seed_gives_the_same_bits(device):
    def train():
        trainer = Trainer(device, dropout=0.5)
        for _ in range(3):
            trainer.step(*trainer.batch(3000))
        return trainer.state()

    assert train() == train()


def test_masks_are_fresh_at_each_call_and_the_same_everywhere(device):
    def masks(place, wrap):
        ones = tg.ones(2, 3, 8, 8, device=place)
        draw = wrap(lambda: (F.dropout(ones), F.dropout(ones)))
        tg.manual_seed(7)
        return [each.numpy().tobytes() for _ in range(2) for each in draw()]

    drawn = masks(device, tg.compile)
    assert len(set(drawn)) == 4
    assert drawn == masks("cpu", lambda draw: draw)


# Safety


@pytest.mark.parametrize("label", [3, -1, 2**32 + 1])
@pytest.mark.slow_on("opencl")
def test_a_bad_label_stops_updates_and_raises_at_the_next_read(label, device):
    trainer, control = Trainer(device), Trainer(device)
    x, good = trainer.batch()
    for each in trainer, control:
        each.step(x, good)
    trainer.step(x, tg.tensor([0, 1, label, 0, 1, 2], device=device))
    loss = trainer.step(x, good)
    with pytest.raises(IndexError, match="No state has been updated"):
        loss.item()
    assert trainer.state() == control.state()
    assert trainer.step(x, good).item() == control.step(x, good).item()


@both_ways
@pytest.mark.slow_on("opencl")
def test_a_bad_token_raises_at_synchronize(wrap, device):
    table = nn.Embedding(5, 4).to(device)
    optimizer, before = optim.SGD(table.parameters(), lr=1), table.weight.tolist()

    @wrap
    def step(tokens):
        table(tokens).sum().backward()
        optimizer.step()

    with pytest.raises(IndexError):
        step(tg.tensor([1, 10**9], device=device))
        tg.synchronize(device)
    assert table.weight.tolist() == before


# Plans and profiles


@pytest.mark.slow_on("opencl")
def test_plan_and_profile_describe_a_step_without_taking_it(device):
    trainer, control = Trainer(device, dropout=0.5), Trainer(device, dropout=0.5)
    before, batch = trainer.state(), trainer.batch()
    plan, profile = trainer.step.plan(*batch), trainer.step.profile(*batch)
    assert trainer.state() == before
    assert all(each.grad is None for each in trainer.model.parameters())
    assert plan.peak_bytes >= 3 * 4 * sum(each.numel() for each in trainer.model.parameters())
    assert all(each.name and each.source and each.seconds is None for each in plan.launches)
    assert [each.source for each in profile.launches] == [each.source for each in plan.launches]
    assert all(each.seconds is not None for each in profile.launches)
    loss = trainer.step(*batch).item()
    Trainer(device)  # Winds the random numbers back to where they were.
    assert loss == control.step(*batch).item()


def test_scratch_is_reused_as_values_die():
    weight, x = tg.ones(64, 64), np.ones((1024, 64), np.float32)

    @tg.compile
    def chain(x, depth):
        for _ in range(depth):
            x = (x @ weight).relu()
        return x

    shallow, deep = chain.plan(x, 4), chain.plan(x, 16)
    assert deep.peak_bytes == shallow.peak_bytes < 5 * x.nbytes


def test_updates_take_a_kernel_each_and_a_gpu_bundles_them(device):
    parameters = [nn.Parameter(tg.ones(4, size, device=device)) for size in (1, 3, 8, 50, 64)]
    for parameter in parameters:
        parameter.grad = parameter.detach()
    step = tg.compile(optim.SGD(parameters, momentum=0.9, weight_decay=0.1).step)
    gpu = registry.device(device).target.machine.gpu
    assert len(step.plan().launches) <= (2 if gpu else len(parameters))
