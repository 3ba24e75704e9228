"""A penalty on an expression's gradients has PyTorch's gradients, on every device."""

import pytest

import tilegrad as tg
from tests import beside_pytorch as beside
from tests.beside_pytorch import eagerly, normal, table, torch, whole

ARRAYS = {
    "x": normal(2, 4, 6, 5),
    "w": normal(4, 2, 3, 3) / 3,
    "b": normal(4),
    "c": normal(4, seed=1),
    "q": normal(2, 2, 5, 8),
    "k": normal(2, 2, 5, 8, seed=1),
    "v": normal(2, 2, 5, 8, seed=2),
    "m": normal(5, 5),
    "a": normal(5, 4),
    "labels": whole(0, 4, 5),
}


def penalise(library, expression, tensors, make):
    """The outputs are made non-linear, so that the gradients that enter have gradients too."""
    outputs = [x for x in beside.evaluate(expression, library, **tensors) if x.requires_grad]
    loss = sum((x.sin() * make(normal(*x.shape, seed=50))).sum() for x in outputs)
    leaves = [x for x in tensors.values() if x.requires_grad]
    gradients = library.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    beside.backward_from(gradients, make)
    return [x.detach() for x in gradients]


def compare_twice(expression, arrays, device, wrap=tg.compile):
    expression = f"[{expression}]"
    used = [name for name in compile(expression, "", "eval").co_names if name in arrays]
    theirs = {name: beside.to_torch(arrays[name]) for name in used}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = penalise(torch, expression, theirs, torch.tensor)
    ours = {name: beside.to_tilegrad(arrays[name], device) for name in used}
    run = wrap(lambda: penalise(tg, expression, ours, lambda x: tg.tensor(x, device=device)))
    for number, pair in enumerate(zip(run(), expected, strict=True)):
        beside.assert_matches(*pair, f"first derivative {number}")
    beside.assert_same_gradients(ours, theirs)


@pytest.mark.slow
@pytest.mark.spread(5)
@pytest.mark.exhaustive_on("opencl")
@table("""
    F.conv2d(x, w, b, stride=2, padding=1, groups=2)
    F.conv_transpose2d(x, w, stride=2), F.conv1d(x[0].transpose(0, 1)[:, :2], w[..., 0])
    F.batch_norm(x, None, None, b, c, training=True)
    F.group_norm(x, 2, b, c), F.layer_norm(a, (4,), b, c), F.rms_norm(a, (4,), b)
    F.max_pool2d(F.leaky_relu(x, 0.2), 3, 2, 1), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 4)
    F.scaled_dot_product_attention(q, k, v, is_causal=True)
    F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], m, enable_gqa=True)
    F.cross_entropy(a, labels), a.softmax(0), F.embedding(labels, a), F.linear(a, a, m[0])
    F.gelu(a), F.silu(a), F.softplus(a), F.elu(a), F.interpolate(x, scale_factor=2, mode='bilinear')
    a.norm(dim=1), a.var(0), a.logsumexp(1), a.prod(1), a.max(1).values, a.cumsum(0)
""")
def test_a_gradient_penalty(expression, device):
    compare_twice(expression, ARRAYS, device)


@pytest.mark.slow_on("opencl")
def test_a_gradient_penalty_in_a_plain_loop(device):
    compare_twice("F.linear(a, a).softmax(1)", ARRAYS, device, eagerly)


def recurrent(kind):
    layer = kind(3, 2)
    return lambda x: layer(x)[0].sum()


def ctc(x):
    return tg.nn.functional.ctc_loss(x.log_softmax(2), tg.tensor([[1, 2]]), [4], [2])


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: recurrent(tg.nn.GRU), "GRUCell"),
        (lambda: recurrent(tg.nn.LSTM), "LSTMCell"),
        (lambda: tg.compile(recurrent(tg.nn.RNN)), "RNNCell"),
        (lambda: ctc, "create_graph"),
    ],
)
def test_a_missing_second_derivative_is_refused_at_once_and_harms_nothing(make, advice):
    loss_of, x = make(), tg.tensor(normal(4, 1, 3), requires_grad=True)
    (expected,) = tg.autograd.grad(loss_of(x), x)
    for _ in range(2):
        loss, pending = loss_of(x), tg.ones(2) + 1
        with pytest.raises(NotImplementedError, match=advice):
            tg.autograd.grad(loss, x, create_graph=True)
        with pytest.raises(NotImplementedError, match=advice):
            loss.backward(create_graph=True)
        x.grad = None
        loss.backward()
        assert pending.tolist() == [2, 2]
        assert tg.allclose(x.grad, expected, atol=1e-6)


def test_the_layers_after_a_recurrent_one_have_second_derivatives():
    states, _ = tg.nn.GRU(3, 2)(tg.tensor(normal(4, 1, 3)))
    (slope,) = tg.autograd.grad(states.pow(3).sum(), states, create_graph=True)
    (curvature,) = tg.autograd.grad(slope.sum(), states)
    assert tg.allclose(curvature, 6 * states, atol=1e-6)


def test_a_cell_in_a_loop_has_a_second_derivative():
    cell, x, state = tg.nn.GRUCell(3, 2), tg.tensor(normal(2, 1, 3), requires_grad=True), None
    for step in x:
        state = cell(step, state)
    (slope,) = tg.autograd.grad(state.sum(), x, create_graph=True)
    slope.square().sum().backward()
    assert cell.weight_hh.grad.abs().sum().item() > 0
