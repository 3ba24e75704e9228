"""Low-rank adapters are put into a frozen model, trained, and merged into its weights."""

import torch
import torch.nn.functional as F
from torch import nn, optim


class Adapted(nn.Module):
    def __init__(self, base, down, scale=2.0):
        super().__init__()
        self.base, self.scale, self.down = base, scale, nn.Parameter(down)
        self.up = nn.Parameter(down.new_zeros(base.out_features, len(down)))

    def forward(self, x):
        result = self.base(x)
        result += x @ self.down.T @ self.up.T * self.scale
        return result

    def merged(self):
        self.base.weight.data += self.up @ self.down * self.scale
        return self.base


def train(prepare, draw, wrap):
    model = prepare(nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3)))
    model.requires_grad_(False)
    for name, child in list(model.named_children()):
        if isinstance(child, nn.Linear):
            setattr(model, name, Adapted(child, draw(2, child.in_features)))
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = optim.AdamW(trained, 0.02, eps=1e-3)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)

    @wrap
    def step(x, labels):
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        nn.utils.clip_grad_norm_(trained, 0.5)
        optimizer.step()

    for _ in range(6):
        step(draw(5, 6), draw(5, 3).argmax(1))
        schedule.step()
    x = draw(5, 6)
    with torch.no_grad():
        before = model(x)
        model[0], model[3] = model[0].merged(), model[3].merged()
        return [before, model(x), *model.parameters()]
