"""Layers have PyTorch's state, initial values and results; Module's tree has its order."""

import copy
from collections import OrderedDict

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import (
    assert_matches,
    assert_same_gradients,
    compare_layer,
    eagerly,
    evaluate,
    normal,
    table,
    to_tilegrad,
    to_torch,
    torch,
    whole,
)
from tilegrad import nn

ARRAYS = {
    "images": normal(3, 4, 7, 5),
    "sequences": normal(3, 4, 9),
    "rows": normal(5, 4) * 4,
    "chances": np.abs(normal(5, 4)).clip(0.1, 0.9),
    "labels": whole(0, 4, 5),
}


@pytest.mark.oclgrind
@table("""
    nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2, bias=False)), rows
    nn.Conv2d(4, 6, (3, 2), 2, 1, groups=2), images
    nn.Conv2d(4, 2, (3, 2), padding='same', padding_mode='reflect', bias=False), images
    nn.Conv1d(4, 3, 3, padding=2, dilation=2, padding_mode='circular'), sequences
    nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2), images
    nn.ConvTranspose1d(4, 2, 3, 2, 1, 1), sequences
    nn.Sequential(nn.PReLU(4), nn.InstanceNorm2d(4, affine=True), nn.PReLU(init=0.5)), images
    nn.BatchNorm2d(4), images
    nn.BatchNorm1d(4, momentum=None, affine=False), sequences
    nn.BatchNorm1d(4, 0.1, track_running_stats=False), rows
    nn.Sequential(nn.LayerNorm([7, 5], bias=False), nn.GroupNorm(2, 4, 0.1)), images
    nn.Embedding(4, 3, padding_idx=1), labels
    nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(2, 1, 1, True, False, 3)), images
    nn.Sequential(nn.MaxPool1d(2, ceil_mode=True), nn.AvgPool1d(3, 1, 1)), sequences
    nn.Sequential(nn.AdaptiveAvgPool2d((4, 5)), nn.AdaptiveMaxPool2d((2, 1)), nn.Flatten()), images
    nn.Sequential(nn.AdaptiveMaxPool1d(3), nn.AdaptiveAvgPool1d(2)), sequences
    nn.Unflatten(1, (2, 2)), sequences
    nn.Sequential(nn.ZeroPad2d((1, 0, 0, 2)), nn.Upsample(scale_factor=2), nn.Identity(3)), images
    nn.Sequential(nn.LeakyReLU(0.3), nn.ELU(2.0), nn.GELU('tanh'), nn.SiLU(), nn.Softmax(0)), rows
    nn.Sequential(nn.Hardswish(), nn.Mish(), nn.ReLU6(), nn.Softplus(2), nn.LogSoftmax(1)), rows
    nn.Sequential(nn.ReLU(inplace=False), nn.Hardsigmoid(), nn.Sigmoid(), nn.Dropout(0)), rows
    nn.CrossEntropyLoss(T.arange(4.0), ignore_index=3, label_smoothing=0.1), rows, labels
    nn.NLLLoss(reduction='sum'), rows, labels
    nn.MSELoss(reduction='none'), rows, chances
    nn.HuberLoss('sum', 2.0), rows, chances
    nn.KLDivLoss(reduction='batchmean'), rows, chances
    nn.KLDivLoss(reduction='none', log_target=True), rows, chances
    nn.Sequential(nn.ReflectionPad2d((1, 0, 2, 1)), nn.PixelShuffle(2)), images
    nn.L1Loss(), rows, chances
    nn.SmoothL1Loss(beta=3), rows, chances
    nn.BCELoss(T.arange(4.0)), chances, chances
    nn.BCEWithLogitsLoss(pos_weight=T.arange(4.0)), rows, chances
""")
def test_a_layer_trains_twice_and_evaluates_like_pytorchs(expression, device):
    compare_layer(expression, ARRAYS, device)


@table("""
    nn.Linear(50, 4000).weight, nn.Linear(3, 40000).bias, nn.Embedding(400, 100, 0).weight
    nn.Conv2d(8, 1000, 3, groups=2).weight, nn.ConvTranspose2d(400, 20, 3).weight
    nn.Conv1d(2, 40000, 3).bias, *nn.BatchNorm2d(3).state_dict().values(), nn.LayerNorm(3).weight
    nn.init.uniform_(w(), -3, 1), nn.init.normal_(w(), 2, 3)
    nn.init.trunc_normal_(w(), 1, 2, -1, 2)
    nn.init.xavier_uniform_(w(), nn.init.calculate_gain('tanh')), nn.init.xavier_normal_(w())
    nn.init.kaiming_uniform_(w(), 0.5), nn.init.kaiming_normal_(w(), 0, 'fan_out', 'relu')
    nn.init.orthogonal_(w(), 2), nn.init.constant_(w(), 3), nn.init.ones_(w()), nn.init.zeros_(w())
    w().uniform_(2, 5), w().normal_(1, 2), T.rand(40000), T.randn_like(w()), T.rand_like(w())
    T.randint(1000, (40000,)), T.randint(-2**30, 2**31, size=(40000,)), T.randperm(100)
""")
def test_random_values_have_pytorchs_distribution(expression):
    def draw(library):
        library.manual_seed(0)
        tensors = evaluate(f"[{expression}]", library, w=lambda: library.empty(200, 50, 4))
        return [np.quantile(each.detach().numpy(), np.linspace(0.05, 0.95, 7)) for each in tensors]

    for ours, theirs in zip(draw(tg), draw(torch), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.025 * np.ptp(theirs))


def tree(library):
    layers = library.nn
    root, shared = layers.Module(), layers.Linear(2, 2)
    root.first = shared
    root.register_buffer("kept", library.ones(2))
    root.register_buffer("scratch", library.ones(1), persistent=False)
    root.gain = layers.Parameter(library.ones(1))
    root.named = layers.Sequential(OrderedDict(norm=layers.BatchNorm1d(2), again=shared))
    root.listed = layers.ModuleList([layers.Linear(1, 1), layers.ReLU()])
    root.listed.insert(0, layers.Linear(2, 1, bias=False))
    root.listed += [layers.LayerNorm(2)]
    del root.listed[2]
    root.keyed = layers.ModuleDict({"a": layers.Linear(1, 2), "b": layers.Tanh()})
    root.keyed["a"].bias = root.first.bias
    root.gone = layers.Linear(1, 1)
    del root.gone
    return root


@table("""
    list(root.state_dict()), list(root.named[1:].state_dict(prefix='p.'))
    names(root.named_parameters()), names(root.named_parameters('p', recurse=False))
    names(root.named_parameters(remove_duplicate=False)), names(root.named_buffers())
    names(root.named_modules()), names(root.named_children()), len(list(root.modules()))
    len(root.listed), len(root.listed[1:]), list(root.keyed), 'a' in root.keyed
    [each.training for each in root.eval().named.train().modules()], root.listed[-1].training
    [each.requires_grad for each in root.requires_grad_(False).parameters()]
    tuple(root.load_state_dict({'gain': T.ones(1), 'odd': 1}, strict=False))[1]
""")
def test_the_tree_is_walked_in_pytorchs_order(expression):
    def names(pairs):
        return [name for name, _ in pairs]

    ours, theirs = (
        evaluate(expression, each, root=tree(each), names=names) for each in (tg, torch)
    )
    assert ours == theirs


def test_apply_visits_children_first():
    visited = []
    model = nn.Sequential(nn.Sequential(nn.ReLU()), nn.Tanh())
    assert model.apply(lambda module: visited.append(type(module).__name__)) is model
    assert visited == ["ReLU", "Sequential", "Tanh", "Sequential"]


def test_repr_shows_the_tree_and_the_settings():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 3, bias=False)), nn.ReLU(inplace=True))
    assert repr(model) == (
        "Sequential(\n  (0): Sequential(\n    (0): Linear(in_features=2, out_features=3, "
        "bias=False)\n  )\n  (1): ReLU(inplace=True)\n)"
    )


def test_a_deep_copy_is_independent_and_keeps_shared_weights_shared(device):
    original = tree(tg).to(device)
    twin = copy.deepcopy(original)
    nn.init.constant_(original.first.bias, 7)
    assert twin.first is twin.named.again
    assert twin.keyed["a"].bias is twin.first.bias
    assert isinstance(twin.gain, nn.Parameter)
    assert (twin.gain.requires_grad, twin.kept.device) == (True, device)
    assert 7 not in twin.first.bias.tolist()
    np.testing.assert_array_equal(twin.first.weight.numpy(), original.first.weight.numpy())


def test_a_state_dict_follows_the_model_and_a_copy_of_it_does_not(device):
    model = nn.BatchNorm1d(2, momentum=0.5).to(device)
    live, before = model.state_dict(), copy.deepcopy(model.state_dict())
    model(tg.tensor([[1.0, 2], [3, 6]], device=device))
    nn.init.zeros_(model.weight)
    assert (live["running_mean"].tolist(), live["weight"].tolist()) == ([1, 2], [0, 0])
    assert (before["running_mean"].tolist(), before["weight"].tolist()) == ([0, 0], [1, 1])
    model.load_state_dict(before)
    assert (model.num_batches_tracked.item(), model.weight.tolist()) == (0, [1, 1])


def test_moving_a_model_keeps_its_parameters_and_their_gradients(device):
    model = nn.Linear(2, 1)
    weight = model.weight
    model(tg.ones(2)).backward()
    assert model.to(device).weight is weight
    assert (weight.device, weight.grad.device, weight.grad.tolist()) == (device, device, [[1, 1]])


def test_a_seed_repeats_initial_weights():
    def weights(seed):
        tg.manual_seed(seed)
        return nn.Linear(3, 2).weight.tolist()

    assert weights(1) == weights(1) != weights(2)


class Differences(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", tg.zeros(1))
        self.register_buffer("calls", tg.tensor(0))

    def forward(self, x):
        earlier = self.last
        self.last = x
        self.calls += 1
        return x - earlier.to(x.device)


@pytest.mark.parametrize("wrap", [eagerly, tg.compile])
def test_a_buffer_can_be_assigned_in_forward(wrap, device):
    model = Differences().to(device)
    call = wrap(model)
    assert [call(tg.tensor([x], device=device)).item() for x in (1.0, 4.0, 9.0)] == [1, 3, 5]
    assert (model.calls.item(), model.last.item()) == (3, 9)


def test_a_compiled_model_notices_changes_to_its_tree():
    model, x = nn.Sequential(nn.LeakyReLU(0.5)), tg.tensor(-8.0)
    call = tg.compile(model)
    results = [call(x).item()]
    model[0].negative_slope = 0.25
    results.append(call(x).item())
    model.append(nn.LeakyReLU(0.5))
    results.append(call(x).item())
    del model[0]
    assert [*results, call(x).item()] == [-4, -2, -1, -4]


@pytest.mark.oclgrind
@pytest.mark.parametrize("wrap", [eagerly, tg.compile])
@table("""
    nn.utils.clip_grad_norm_(weights, 1)
    nn.utils.clip_grad_norm_(weights, 100, 1)
    nn.utils.clip_grad_norm_([*weights, weights[1]], 5)
    nn.utils.clip_grad_norm_(weights[0], 0.5, inf)
    nn.utils.clip_grad_value_(weights, 0.5) or weights[1].grad
""")
def test_gradients_are_clipped_as_in_pytorch(expression, wrap, device):
    arrays = normal(3, 5), normal(7), normal(2)
    ours, theirs = [to_tilegrad(x, device) for x in arrays], [to_torch(x) for x in arrays]

    def step(library, weights):
        (weights[0].square().sum() + weights[1].sin().sum()).backward()
        return evaluate(expression, library, weights=weights)

    assert_matches(wrap(step)(tg, ours), step(torch, theirs), "result")
    assert_same_gradients(dict(enumerate(ours)), dict(enumerate(theirs)))
