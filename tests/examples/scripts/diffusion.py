"""A denoising diffusion model with a checkpointed block, sampled from its averaged weights."""

import copy

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

STEPS = 4


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.first = nn.Embedding(STEPS, 4), nn.Conv2d(1, 4, 3, padding=1)
        self.block = nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 4, 1))
        self.last = nn.Conv2d(4, 1, 1)
        self.register_buffer("kept", torch.cumprod(1 - torch.linspace(0.05, 0.4, STEPS), 0))

    def forward(self, x, t):
        h = self.first(x) + self.time(t)[:, :, None, None]
        return self.last(h + checkpoint(self.block, h, use_reentrant=False))


def train(prepare, draw, wrap):
    model = prepare(Denoiser())
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = optim.AdamW(model.parameters(), 0.01, eps=1e-3)

    @wrap
    def step(images, noise, t):
        kept = model.kept[t].view(-1, 1, 1, 1)
        loss = F.mse_loss(model(kept.sqrt() * images + (1 - kept).sqrt() * noise, t), noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.mul_(0.8).add_(fast, alpha=0.2)
        return loss.detach()

    losses = [step(draw(3, 1, 5, 5), draw(3, 1, 5, 5), draw(3, STEPS).argmax(1)) for _ in range(5)]
    x = draw(3, 1, 5, 5)
    with torch.no_grad():
        for t in reversed(range(1, STEPS)):
            now, then = average.kept[t], average.kept[t - 1]
            noise = average(x, torch.full((3,), t, device=x.device))
            x = (then / now).sqrt() * (x - (1 - now).sqrt() * noise) + (1 - then).sqrt() * noise
    return [*losses, x, *average.parameters()]
