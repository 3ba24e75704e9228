"""Rodinia's backprop benchmark: a 65536-16-1 sigmoid network learns one pattern by the delta rule.

The original starts from positive weights, which saturate every hidden unit. These are centred.
"""

import sys

import tilegrad as tg
from tilegrad import nn, optim

INPUTS, HIDDEN, RATE, MOMENTUM, TARGET = 65536, 16, 0.3, 0.3, 0.1


def network(device):
    layers = nn.Linear(INPUTS, HIDDEN), nn.Sigmoid(), nn.Linear(HIDDEN, 1), nn.Sigmoid()
    return nn.Sequential(*layers).to(device)


def train(model, pattern, steps):
    """Half the squared error before each step."""
    optimizer = optim.SGD(model.parameters(), lr=RATE, momentum=MOMENTUM)

    @tg.compile
    def step(pattern):
        optimizer.zero_grad()
        error = (model(pattern) - TARGET).square().sum() / 2
        error.backward()
        optimizer.step()
        return error

    return [step(pattern).item() for _ in range(steps)]


if __name__ == "__main__":
    tg.manual_seed(0)
    model = network(sys.argv[1] if len(sys.argv) > 1 else "auto")
    for number, error in enumerate(train(model, tg.rand(1, INPUTS), 10), 1):
        print(f"step {number}: error {error:.6f}")
