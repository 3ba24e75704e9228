"""A 3-D U-Net that segments volumes, with a Dice loss."""

import torch
import torch.nn.functional as F
from torch import nn


class DoubleConv(nn.Sequential):
    def __init__(self, in_channels, out_channels):
        super().__init__(
            nn.Conv3d(in_channels, out_channels, 3, padding=1, bias=False),
            nn.BatchNorm3d(out_channels),
            nn.ReLU(inplace=True),
            nn.Conv3d(out_channels, out_channels, 3, padding=1, bias=False),
            nn.InstanceNorm3d(out_channels, affine=True),
            nn.LeakyReLU(inplace=True),
        )


class Up(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.up = nn.ConvTranspose3d(in_channels, out_channels, kernel_size=2, stride=2)
        self.conv = DoubleConv(2 * out_channels, out_channels)

    def forward(self, x, skip):
        x = self.up(x)
        dz, dy, dx = (skip.size(i) - x.size(i) for i in range(2, 5))
        x = F.pad(x, [dx // 2, dx - dx // 2, dy // 2, dy - dy // 2, dz // 2, dz - dz // 2])
        return self.conv(torch.cat([skip, x], dim=1))


class Model(nn.Module):
    def __init__(self, classes=3, width=4):
        super().__init__()
        self.first = DoubleConv(1, width)
        self.down = nn.Sequential(nn.MaxPool3d(2), DoubleConv(width, 2 * width))
        self.up = Up(2 * width, width)
        self.head = nn.Conv3d(width, classes, 1)
        self.coarse_head = nn.Conv3d(2 * width, classes, 1)
        for m in self.modules():
            if isinstance(m, (nn.Conv3d, nn.ConvTranspose3d)):
                nn.init.kaiming_normal_(m.weight, nonlinearity="relu")

    def forward(self, x):
        skip = self.first(x)
        bottom = self.down(skip)
        coarse = F.interpolate(self.coarse_head(bottom), x.shape[2:], mode="trilinear")
        return self.head(self.up(bottom, skip)) + coarse


def batch(normal, whole):
    return normal(2, 1, 6, 9, 8), whole(0, 3, 2, 6, 9, 8)


def loss(model, volumes, labels):
    scores = model(volumes)
    chances, wanted = scores.softmax(1), F.one_hot(labels, 3).permute(0, 4, 1, 2, 3).float()
    dims = (0, 2, 3, 4)
    dice = (2 * (chances * wanted).sum(dims) + 1) / (chances.sum(dims) + wanted.sum(dims) + 1)
    return F.cross_entropy(scores, labels) + 1 - dice.mean()
