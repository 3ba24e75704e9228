"""Weights and activations are rounded to learned steps, and gradients pass straight through."""

import torch
import torch.nn.functional as F
from torch import nn, optim


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, size, levels):
        ctx.save_for_backward(x, size)
        ctx.levels = levels
        return (x / size).round().clamp(-levels, levels) * size

    @staticmethod
    def backward(ctx, gradient):
        x, size = ctx.saved_tensors
        steps = x / size
        outside = steps.abs() > ctx.levels
        of_x = gradient.clone()
        of_x[outside] = 0
        slope = torch.where(outside, steps.sign() * ctx.levels, steps.round() - steps)
        return of_x if ctx.needs_input_grad[0] else None, (gradient * slope).sum(), None


class QuantisedLinear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.log_sizes = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        coarse, fine = self.log_sizes.exp() / 4
        return F.linear(
            Quantise.apply(x, coarse, 3), Quantise.apply(self.weight, fine, 1), self.bias
        )


def train(prepare, draw, wrap):
    model = prepare(nn.Sequential(QuantisedLinear(6, 8), nn.ReLU(), QuantisedLinear(8, 3)))
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)

    @wrap
    def step(x, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return [*(step(draw(5, 6), draw(5, 3).argmax(1)) for _ in range(6)), *model.parameters()]
