"""An encoder and decoder that share pooling's indices, with a pyramid head and a focal loss."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.loss import _Loss


class Focal(_Loss):
    def __init__(self, gamma=2):
        super().__init__()
        self.gamma = gamma

    def forward(self, scores, labels):
        losses = F.cross_entropy(scores, labels, ignore_index=3, reduction="none")
        losses = (1 - torch.exp(-losses)) ** self.gamma * losses
        return losses.mean() if self.reduction == "mean" else losses.sum()


def block(inputs, outputs, dilation=1):
    conv = nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), act=nn.CELU()))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.middle = block(3, 4), block(4, 4, 2)
        self.pool, self.unpool = nn.MaxPool2d(2, 2, return_indices=True), nn.MaxUnpool2d(2, 2)
        self.stages = nn.ModuleList(
            [nn.Sequential(nn.AdaptiveAvgPool2d(n), nn.Conv2d(4, 2, 1)) for n in (1, 3)]
        )
        self.head = nn.Sequential(nn.Dropout2d(0.0), nn.Conv2d(8, 3, 1))

    def forward(self, x):
        x = self.encode(x)
        pooled, indices = self.pool(x)
        x = self.unpool(self.middle(pooled), indices, output_size=x.size())
        priors = [
            F.interpolate(stage(x), size=x.shape[-2:], mode="bilinear", align_corners=True)
            for stage in self.stages
        ]
        return {"out": self.head(torch.cat([x, *priors], 1))}


def batch(normal, whole):
    return normal(2, 3, 9, 10), whole(0, 4, 2, 9, 10)


def loss(model, images, labels):
    return Focal()(model(images)["out"], labels)
