"""A spatial transformer in front of a classifier, and a flow that warps its input."""

import torch
import torch.nn.functional as F
from torch import nn


def warp(x, flow):
    _, _, h, w = x.size()
    ys, xs = torch.meshgrid(torch.arange(h), torch.arange(w), indexing="ij")
    grid = torch.stack((xs, ys), 0).float().to(x.device)[None] + flow
    grid[:, 0] = 2.0 * grid[:, 0].clone() / max(w - 1, 1) - 1.0
    grid[:, 1] = 2.0 * grid[:, 1].clone() / max(h - 1, 1) - 1.0
    return F.grid_sample(x, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.locate = nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.LocalResponseNorm(2), nn.AdaptiveMaxPool2d(2), nn.Hardtanh()
        )
        self.pose = nn.Linear(16, 6)
        self.pose.bias.data.copy_(torch.tensor([1, 0, 0, 0, 1, 0], dtype=torch.float))
        self.flow = nn.Conv2d(1, 2, 3, padding=1)
        self.classify = nn.Sequential(nn.LPPool2d(2, 2), nn.Flatten(), nn.Linear(16, 4))

    def forward(self, x):
        theta = self.pose(self.locate(x).view(-1, 16)).view(-1, 2, 3)
        x = F.grid_sample(x, F.affine_grid(theta, x.size(), False), align_corners=False)
        return F.log_softmax(self.classify(warp(x, self.flow(x)).exp()), dim=1)


def batch(normal, whole):
    return normal(3, 1, 9, 9), whole(0, 4, 3)


def loss(model, images, labels):
    return F.nll_loss(model(images), labels, reduction="sum") / len(labels)
