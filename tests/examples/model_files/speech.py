"""A convolutional speech encoder with gates and a recurrent layer, trained by CTC."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, letters=5):
        super().__init__()
        self.front = nn.Sequential(
            nn.ConstantPad1d((2, 0), 0.0),
            nn.utils.weight_norm(nn.Conv1d(4, 12, 3, stride=2)),
            nn.GLU(dim=1),
            nn.InstanceNorm1d(6),
            nn.Hardtanh(0, 20, inplace=True),
            nn.Dropout1d(0.0),
        )
        self.rnn = nn.GRU(6, 6)
        self.fc = nn.Linear(6, letters)

    def forward(self, x, lengths):
        x = self.front(x).permute(2, 0, 1)
        lengths = torch.div(lengths + 1, 2, rounding_mode="floor")
        x = nn.utils.rnn.pack_padded_sequence(x, lengths.tolist(), enforce_sorted=False)
        x, lengths = nn.utils.rnn.pad_packed_sequence(self.rnn(x)[0])
        return self.fc(x).log_softmax(-1), lengths


def batch(normal, whole):
    return normal(3, 4, 14), whole(11, 15, 3), whole(1, 5, 3, 3), whole(1, 4, 3)


def loss(model, sounds, lengths, texts, text_lengths):
    logs, lengths = model(sounds, lengths)
    return nn.CTCLoss(zero_infinity=True)(logs, texts, lengths, text_lengths)
