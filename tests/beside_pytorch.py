"""Runs one Python expression on tilegrad and on PyTorch in float64, and compares all it gives.

An expression's free names are `T` (the library), `F`, `nn`, and the entries of a dict of arrays.
"""

import numpy as np
import pytest

import tilegrad as tg

torch = pytest.importorskip("torch")

TOLERANCE = 2e-5
"""About 170 float32 roundings, of the largest value in a tensor."""


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def whole(low, high, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape)


def evaluate(expression, library, **values):
    names = {"T": library, "nn": library.nn, "F": library.nn.functional, "np": np}
    return eval(expression, {**names, "inf": np.inf, **values})


def to_torch(array):
    floats = array.dtype == np.float32
    return torch.tensor(array, dtype=torch.float64 if floats else None, requires_grad=floats)


def to_tilegrad(array, device):
    return tg.tensor(array, device=device, requires_grad=array.dtype == np.float32)


def assert_matches(actual, expected, what):
    expected = expected.detach()
    kind = str(expected.dtype).replace("torch", "tilegrad").replace("float64", "float32")
    assert (actual.shape, str(actual.dtype)) == (tuple(expected.shape), kind), what
    if expected.is_floating_point():
        expected = expected.double().numpy()
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0.1)
        actual = actual.numpy().astype(np.float64)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE * scale, err_msg=what)
    else:
        np.testing.assert_array_equal(actual.numpy(), expected.numpy(), err_msg=what)


def backward_from(outputs, make):
    """Send a random gradient into every output that takes one."""
    terms = [
        (output * make(normal(*output.shape, seed=100 + number))).sum()
        for number, output in enumerate(outputs)
        if output.requires_grad
    ]
    if terms:
        sum(terms).backward()


def assert_same_gradients(ours, theirs):
    for name, expected in theirs.items():
        assert (ours[name].grad is None) == (expected.grad is None), f"gradient of {name}"
        if expected.grad is not None:
            assert_matches(ours[name].grad, expected.grad, f"gradient of {name}")


def compare(expression, arrays, device, wrap=tg.compile, **functions):
    expression = f"[{expression}]"
    used = {
        name: arrays[name] for name in compile(expression, "", "eval").co_names if name in arrays
    }
    theirs = {name: to_torch(array) for name, array in used.items()}
    expected = evaluate(expression, torch, **theirs, **functions)
    backward_from(expected, torch.tensor)

    def run(tensors):
        outputs = evaluate(expression, tg, **tensors, **functions)
        backward_from(outputs, lambda array: tg.tensor(array, device=device))
        return outputs

    ours = {name: to_tilegrad(array, device) for name, array in used.items()}
    for number, pair in enumerate(zip(wrap(run)(ours), expected, strict=True)):
        assert_matches(*pair, f"output {number}")
    assert_same_gradients(ours, theirs)


def compare_layer(expression, arrays, device):
    """`expression` is a layer and its inputs. With buffers, it trains twice and then evaluates."""
    theirs, *their_inputs = evaluate(
        expression, torch, **{n: to_torch(a) for n, a in arrays.items()}
    )
    tensors = {name: to_tilegrad(array, device) for name, array in arrays.items()}
    ours, *our_inputs = evaluate(expression, tg, **tensors)
    with torch.no_grad():
        for number, parameter in enumerate(theirs.parameters()):
            parameter.copy_(torch.tensor(normal(*parameter.shape, seed=number)))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.to(device).load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    theirs.double()

    @tg.compile
    def step():
        ours.zero_grad()
        for each in our_inputs:
            each.grad = None
        output = ours(*our_inputs)
        backward_from([output], lambda array: tg.tensor(array, device=device))
        return output

    for training in (True, True, False) if list(theirs.buffers()) else (True,):
        ours.train(training)
        theirs.train(training).zero_grad()
        for each in their_inputs:
            each.grad = None
        expected = theirs(*their_inputs)
        backward_from([expected], torch.tensor)
        assert_matches(step(), expected, "output")
        assert_same_gradients(dict(ours.named_parameters()), dict(theirs.named_parameters()))
        assert_same_gradients(dict(enumerate(our_inputs)), dict(enumerate(their_inputs)))
    for name, expected in theirs.state_dict().items():
        assert_matches(ours.state_dict()[name], expected, name)


def eagerly(function):
    return function


def table(text):
    """A test's cases, one expression to a line. `# since 2.13` skips older PyTorches, which err."""
    cases = []
    for line in filter(None, map(str.strip, text.splitlines())):
        expression, _, version = line.partition("  # since ")
        is_wrong = bool(version) and torch.__version__ < version
        marks = pytest.mark.skipif(is_wrong, reason=f"needs PyTorch {version}")
        cases.append(pytest.param(expression, marks=marks))
    return pytest.mark.parametrize("expression", cases)
