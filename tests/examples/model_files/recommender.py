"""Two towers over bags of features, trained by ranking losses."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = nn.EmbeddingBag(12, 4, mode="mean")
        self.tags = nn.EmbeddingBag(12, 4, mode="sum", padding_idx=0)
        self.scales = nn.ParameterDict({"user": nn.Parameter(torch.ones(4))})
        self.towers = nn.ModuleDict([["user", nn.Linear(4, 8)], ["item", nn.Linear(4, 8)]])
        self.gate, self.similarity = nn.GLU(), nn.CosineSimilarity(dim=-1)

    def forward(self, clicks, offsets, *items):
        user = self.gate(self.towers["user"](self.history(clicks, offsets) * self.scales["user"]))
        return user, *(self.gate(self.towers["item"](self.tags(each))) for each in items)


def batch(normal, whole):
    return whole(0, 12, 9), whole(0, 12, 3, 4), whole(0, 12, 3, 5)


def loss(model, clicks, liked, other):
    offsets = torch.tensor([0, 2, 7], device=clicks.device)
    user, liked, other = model(clicks, offsets, liked, other)
    better, worse = model.similarity(user, liked), model.similarity(user, other)
    ranking = F.margin_ranking_loss(better, worse, torch.ones_like(better), margin=0.5)
    apart = nn.CosineEmbeddingLoss()(liked, other, -torch.ones_like(better))
    return ranking + apart + nn.TripletMarginLoss(margin=1.0)(user, liked, other)
