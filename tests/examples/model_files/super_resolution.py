"""Super-resolution as a residual over bicubic resizing, with a fixed blur in the loss."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import init
from torch.nn.common_types import _size_2_t
from torch.nn.modules.utils import _pair


class Blur(nn.Module):
    def __init__(self, channels, stride: _size_2_t = 1):
        super().__init__()
        line = torch.tensor([1.0, 2.0, 1.0])
        kernel = line[:, None] * line[None, :]
        self.kernel = nn.Buffer((kernel / kernel.sum())[None, None].repeat(channels, 1, 1, 1))
        self.pad, self.stride = nn.ReplicationPad2d(1), _pair(stride)

    def forward(self, x):
        return F.conv2d(self.pad(x), self.kernel, stride=self.stride, groups=x.shape[1])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        body = nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(8, 8, 3, 1, 1, groups=2), nn.PReLU(8))
        tail = nn.Sequential(nn.ChannelShuffle(2), nn.Conv2d(8, 32, 1), nn.PixelShuffle(4))
        self.layers, self.blur = body + tail, Blur(2)
        fan_in, _ = init._calculate_fan_in_and_fan_out(self.layers[1].weight)
        init.normal_(self.layers[1].weight, std=fan_in**-0.5)

    def forward(self, x):
        return self.layers(x) + F.interpolate(x, scale_factor=2, mode="bicubic")


def batch(normal, whole):
    return (normal(2, 2, 8, 12),)


def loss(model, sharp):
    restored = model(F.interpolate(sharp, scale_factor=0.5, mode="area"))
    variation = (restored[..., 1:] - restored[..., :-1]).abs().mean()
    return F.l1_loss(model.blur(restored), model.blur(sharp)) + 0.1 * variation
