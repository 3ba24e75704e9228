"""A video classifier with factored and depthwise convolutions, and a non-local block."""

import torch
import torch.nn as nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.utils import _triple


class Factored(nn.Module):
    def __init__(self, inputs, outputs, kernel_size, stride=1):
        super().__init__()
        (t, h, w), stride = _triple(kernel_size), _triple(stride)
        self.space = nn.Conv3d(inputs, 6, (1, h, w), (1, *stride[1:]), (0, h // 2, w // 2))
        self.norm = nn.GroupNorm(2, 6)
        self.time = nn.Conv3d(6, outputs, (t, 1, 1), (stride[0], 1, 1), (t // 2, 0, 0), bias=False)

    def forward(self, x):
        return self.time(self.norm(self.space(x)).relu_())


class NonLocal(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.theta, self.phi, self.g = (nn.Conv3d(channels, channels, 1) for _ in range(3))
        self.pool = nn.MaxPool3d((1, 2, 2))

    def forward(self, x):
        theta = self.theta(x).flatten(2)
        phi, g = (f(self.pool(x)).flatten(2) for f in (self.phi, self.g))
        weights = torch.einsum("nct,ncp->ntp", theta, phi).softmax(dim=2)
        return x + torch.einsum("ntp,ncp->nct", weights, g).view_as(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            Factored(3, 8, 3, 2),
            nn.BatchNorm3d(8),
            nn.SiLU(),
            nn.Conv3d(8, 8, 3, padding=1, groups=8),
            NonLocal(8),
            nn.Dropout3d(0.0),
            nn.AdaptiveAvgPool3d((None, 1, 1)),
        )
        self.fc = nn.Linear(8, 5)
        for m in self.modules():
            if isinstance(m, _BatchNorm):
                m.weight.data.fill_(1)
                m.bias.data.zero_()

    def forward(self, clips):
        x = self.features(clips.permute(0, 2, 1, 3, 4))
        return self.fc(x.squeeze(-1).squeeze(-1).mean(-1))


def batch(normal, whole):
    return normal(2, 5, 3, 8, 8), whole(0, 5, 2)


def loss(model, clips, labels):
    return nn.CrossEntropyLoss(label_smoothing=0.1)(model(clips), labels)
