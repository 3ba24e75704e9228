"""A point cloud's network over nearest neighbours, with a penalty on its learned rotation."""

import torch
import torch.nn.functional as F
from torch import nn


def edge_features(x, k):
    batch, dims, count = x.size()
    points = x.transpose(2, 1).contiguous()
    nearest = torch.cdist(points, points).topk(k, dim=-1, largest=False)[1]
    nearest = nearest + torch.arange(batch, device=x.device).view(-1, 1, 1) * count
    others = points.view(batch * count, -1)[nearest.view(-1), :].view(batch, count, k, dims)
    points = points.view(batch, count, 1, dims).repeat(1, 1, k, 1)
    return torch.cat((others - points, points), dim=3).permute(0, 3, 1, 2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.turn = nn.Sequential(nn.Conv1d(3, 9, 1), nn.Tanhshrink(), nn.AdaptiveMaxPool1d(1))
        self.edges = nn.Sequential(nn.Conv2d(6, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ELU())
        self.fc = nn.Linear(8, 4)

    def forward(self, x):
        rotation = self.turn(x).view(-1, 3, 3) + torch.eye(3, device=x.device)
        x = self.edges(edge_features(torch.bmm(rotation, x), 3)).max(dim=-1, keepdim=False)[0]
        return self.fc(F.adaptive_max_pool1d(x, 1).view(len(x), -1)), rotation


def batch(normal, whole):
    return normal(3, 3, 10), whole(0, 4, 3)


def loss(model, clouds, labels):
    scores, rotation = model(clouds)
    gap = torch.bmm(rotation, rotation.transpose(2, 1)) - torch.eye(3, device=clouds.device)[None]
    return F.multi_margin_loss(scores, labels) + 0.01 * torch.norm(gap, dim=(1, 2)).mean()
