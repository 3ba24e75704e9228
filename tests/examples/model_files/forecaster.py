"""A convolutional LSTM that forecasts counts, with a dynamic filter for each pixel."""

import torch
import torch.nn.functional as F
from torch import nn


class ConvLSTMCell(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.hidden = hidden
        self.gates = nn.Conv2d(inputs + hidden, 4 * hidden, 3, padding="same")

    def forward(self, x, state):
        h, c = state
        i, f, o, g = torch.split(self.gates(torch.cat([x, h], dim=1)), self.hidden, dim=1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_module("cell", ConvLSTMCell(1, 3))
        self.filters = nn.Sequential(nn.Conv2d(3, 9, 1), nn.Softmax2d())
        self.unfold = nn.Unfold(3, padding=1)

    def forward(self, frames):
        b, _, _, h, w = frames.shape
        weight = self.get_parameter("cell.gates.weight")
        state = weight.new_zeros(b, 3, h, w), weight.new_zeros(b, 3, h, w)
        for frame in frames.unbind(1):
            state = self.cell(frame, state)
        around = self.unfold(frames[:, -1]).view(b, 9, h, w)
        return (around * self.filters(state[0])).sum(1)


def batch(normal, whole):
    return normal(2, 3, 1, 5, 6), whole(0, 5, 2, 5, 6)


def loss(model, frames, counts):
    decay = nn.utils.parameters_to_vector(model.parameters()).square().sum()
    return F.poisson_nll_loss(model(frames), counts.float(), full=True) + 1e-3 * decay
