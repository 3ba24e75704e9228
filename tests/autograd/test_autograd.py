"""What tests/programs/autograd.txt cannot show: devices, memory, skipped Python, and errors."""

import gc
import weakref

import numpy as np
import pytest

import tilegrad as tg
from tilegrad import autograd, nn
from tilegrad._runtime.programs import TapeProgram
from tilegrad.utils.checkpoint import checkpoint


def function(backward):
    members = {"forward": staticmethod(lambda ctx, x, k: x * k), "backward": staticmethod(backward)}
    return type("Scale", (autograd.Function,), members).apply


@pytest.mark.slow_on("opencl")
def test_hooks_functions_and_second_derivatives_cross_devices(device):
    x, seen = tg.tensor([1.0, 2.0], requires_grad=True), []
    there = (x * 2).to(device)
    there.register_hook(lambda g: seen.append(g.tolist()))
    y = function(lambda ctx, g: (g * 3, None))(there * there, 1).cpu().sum()
    of_x, of_there = autograd.grad(y, [x, there], create_graph=True)
    assert (of_x.tolist(), of_there.tolist(), seen) == ([24, 48], [12, 24], [[12, 24]])
    of_x.sum().backward()
    assert x.grad.tolist() == [24, 24]


def test_a_step_with_hooks_and_a_function_is_replayed():
    weight, reverse = nn.Parameter(tg.ones(2)), function(lambda ctx, g: (-g, None))
    weight.register_hook(lambda g: g * 2)

    @tg.compile(fullgraph=True)
    def step(x):
        h = weight * x
        h.register_hook(lambda g: g + 1)
        reverse(h, 5).sum().mul(3).backward()

    for number in range(1, 5):
        weight.grad = None
        step(tg.full((2,), float(number)))
        assert weight.grad.tolist() == [-4 * number] * 2


@pytest.mark.slow
def test_checkpoints_lower_the_peak_of_memory(monkeypatch):
    peaks, run = [], TapeProgram.run
    note = lambda self, *x: peaks.append(self.executable.program.peak_bytes) or run(self, *x)  # noqa: E731
    monkeypatch.setattr(TapeProgram, "run", note)
    block, x = nn.Sequential(*[nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)] * 2), tg.randn(512, 8)

    def trained(call):
        peaks.clear()
        block.zero_grad()
        h = x
        for _ in range(6):
            h = h + call(block, h, use_reentrant=False)
        h.square().mean().backward()
        return block[0].weight.grad.numpy().copy(), max(peaks)

    (plain, much), (checkpointed, little) = trained(lambda f, x, **_: f(x)), trained(checkpoint)
    np.testing.assert_allclose(checkpointed, plain, rtol=1e-4, atol=1e-5)
    assert little < much / 2


@pytest.mark.parametrize("goes_back", [False, True])
def test_a_function_that_saves_its_result_needs_no_garbage_collection(goes_back):
    class Exp(autograd.Function):
        @staticmethod
        def forward(ctx, x):
            contexts.append(weakref.ref(ctx))
            ctx.save_for_backward(y := x.exp())
            return y

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    contexts = []
    gc.disable()
    try:
        y = Exp.apply(tg.ones((), requires_grad=True))
        y.item()
        y = y.backward() if goes_back else None
        assert contexts[0]() is None
    finally:
        gc.enable()


MISTAKES = {
    "Scale.backward returned 1 gradients for 2": lambda x: function(lambda ctx, g: g)(x, 2),
    "argument 1 of Scale is no tensor": lambda x: function(lambda ctx, g: (g, g))(x, 2),
    r"shape \[1\] for argument 0": lambda x: function(lambda ctx, g: (g[:1], None))(x, 2),
    "tensors or None, not int": lambda x: function(lambda ctx, g: (1, None))(x, 2),
    r"returned one of \[1\]": lambda x: (x.register_hook(lambda g: g[:1]), x)[1],
    "needs a tensor that requires grad": lambda x: x.detach().register_hook(print),
    "needs a leaf": lambda x: (x * 2).register_post_accumulate_grad_hook(print),
    "input 1 does not require grad": lambda x: autograd.grad(x.sum(), [x, x.detach()]),
    "1 outputs, and 2 gradients": lambda x: autograd.grad(x, x, [x, x]),
    "use register_full_backward_hook": lambda x: nn.ReLU().register_backward_hook(print),
    "give use_reentrant=False": lambda x: checkpoint(tg.sum, x, dim=0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        MISTAKES[message](tg.ones(2, requires_grad=True)).sum().backward()
