"""After a write through `.data` or NumPy, a backward pass gives PyTorch's gradients, or raises."""

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import torch

M, V, IMAGE, FILTERS = (3, 3), (3,), (2, 3, 4, 4), (3, 3, 2, 2)
FOLLOWED = {
    "mul": ("a * b", M, V),
    "div": ("a / b", M, M),
    "views": ("a.t()[1:] * b[None]", M, V),
    "matmul": ("a @ b", M, M),
    "matrix_and_vector": ("a @ b", M, V),
    "linear": ("F.linear(a, b)", M, M),
    "reciprocal": ("2 / a + b", M, M),
    "conv": ("F.conv2d(a, b)", IMAGE, FILTERS),
    "conv_transpose": ("F.conv_transpose2d(a, b)", IMAGE, FILTERS),
    "power": ("a ** 3 + b.log()", M, M),
    "gelu": ("F.gelu(a) + b.sin()", M, M),
    "tanh": ("a.tanh() * b.exp()", M, M),
    "sigmoid": ("(a + b).sigmoid()", M, M),
    "softmax": ("(a - b).softmax(1)", M, M),
    "lookup": ("F.embedding(lib.tensor([0, 2]), a) + b", M, V),
    "aliases": ("a * b.detach() + b", M, M),
}
REFUSED_FOR_THE_INPUT = {
    "linear_of_sequences": ("F.linear(a, b)", (2, 2, 3), M),
    "layer_norm": ("F.layer_norm(a, [3], b)", M, V),
    "batch_norm": ("F.batch_norm(a, None, None, b, training=True)", IMAGE, V),
}
WRITES = {
    "in_place": "x.data.mul_(-2)",
    "to_a_part": "x.data[0] = 0.25",
    "numpy": "x.detach().numpy()[0] = 0.25",
    "rebinding": "x.data = x.data * -2",
}


def gradients(library, case, target, write, *, reads=False):
    formula, *shapes = case
    random = np.random.default_rng(0)

    def drawn(shape):
        return library.tensor(random.uniform(0.5, 2, tuple(shape)).astype(np.float32))

    a, b = (drawn(shape).requires_grad_() for shape in shapes)
    names = {"lib": library, "F": library.nn.functional, "a": a, "b": b}
    y = names["y"] = eval(formula, names)
    loss = (y * drawn(y.shape)).sum()
    if reads:
        loss.item()
    exec(write, {"x": names[target]})
    loss.backward()
    return a.grad.numpy(), b.grad.numpy()


def assert_alike(*arguments, **options):
    pairs = zip(*(gradients(x, *arguments, **options) for x in (tg, torch)), strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", FOLLOWED)
def test_operands_and_results_are_read_as_pytorch_reads_them(name):
    for target in "aby":
        for write in WRITES["in_place"], WRITES["rebinding"], WRITES["numpy"]:
            assert_alike(FOLLOWED[name], target, write)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("name", "target"), [("views", "a"), ("mul", "b"), ("sigmoid", "y")])
def test_a_forward_pass_that_has_run_sees_the_write_too(name, target, write):
    assert_alike(FOLLOWED[name], target, WRITES[write], reads=True)


@pytest.mark.parametrize("write", ["in_place", "numpy"])
@pytest.mark.parametrize("name", REFUSED_FOR_THE_INPUT)
def test_what_cannot_be_followed_is_refused(name, write):
    assert_alike(REFUSED_FOR_THE_INPUT[name], "b", WRITES[write])
    with pytest.raises(RuntimeError, match=r"was changed through \.data or NumPy"):
        gradients(tg, REFUSED_FOR_THE_INPUT[name], "a", WRITES[write])


def test_a_tensors_own_write_to_shared_memory_leaves_the_gradient_as_it_was():
    for write in tg.Tensor.zero_, tg.Tensor.neg_:
        array, weight = np.full(2, 3, np.float32), tg.ones(2, requires_grad=True)
        loss = (weight * (x := tg.from_numpy(array))).sum()
        write(x)
        loss.backward()
        assert (weight.grad.tolist(), array[0] == 3) == ([3, 3], False)


@pytest.mark.parametrize("formula", ["amax(1)", "prod(1)", "norm()", "logsumexp(1)", "std()"])
def test_a_result_that_only_pytorch_reads_is_refused(formula):
    with pytest.raises(RuntimeError, match=r"was changed through \.data"):
        gradients(tg, (f"(a + b).{formula}", M, M), "y", WRITES["in_place"])


def test_data_of_another_shape_is_refused():
    with pytest.raises(RuntimeError, match="another shape"):
        gradients(tg, FOLLOWED["mul"], "b", "x.data = x.data[:1]")


@pytest.mark.parametrize("name", ["elu", "selu", "celu"])
def test_the_result_of_an_elu_in_place_is_refused(name):
    x = tg.tensor([-1.0, 2.0], requires_grad=True)
    loss = getattr(tg.nn.functional, name)(y := x * 2, inplace=True).sum()
    y.data.neg_()
    with pytest.raises(RuntimeError, match=r"was changed through \.data"):
        loss.backward()
