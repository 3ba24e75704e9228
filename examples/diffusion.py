"""A denoising diffusion model. Its averaged weights draw new images, which go to samples.npy."""

import copy

import numpy as np
from mnist import MNIST, parse_arguments

import tilegrad as torch
import tilegrad.nn.functional as F
from tilegrad import nn, optim
from tilegrad.utils.data import DataLoader

STEPS, DECAY = 100, 0.995


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.time = nn.Embedding(STEPS, width)
        self.layers = nn.Sequential(
            nn.GroupNorm(4, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1)
        )

    def forward(self, x, t):
        return x + self.layers(x + self.time(t)[:, :, None, None])


class Denoiser(nn.Module):
    """Finds the noise in images that have had `t` steps of it."""

    def __init__(self, width):
        super().__init__()
        self.first, self.last = nn.Conv2d(1, width, 3, padding=1), nn.Conv2d(width, 1, 1)
        self.down = nn.Conv2d(width, 2 * width, 4, stride=4)
        self.up = nn.ConvTranspose2d(2 * width, width, 4, stride=4)
        self.before, self.middle, self.after = Block(width), Block(2 * width), Block(width)
        self.register_buffer("betas", torch.linspace(1e-3, 0.2, STEPS))
        self.register_buffer("signal", torch.cumprod(1 - self.betas, 0))

    def forward(self, x, t):
        x = self.before(self.first(x), t)
        return self.last(self.after(x + self.up(self.middle(self.down(x), t)), t))


@torch.no_grad()
def sample(model, count, device):
    x = torch.randn(count, 1, 28, 28, device=device)
    for t in reversed(range(STEPS)):
        beta, signal = model.betas[t], model.signal[t]
        noise = model(x, torch.full((count,), t, device=device))
        x = (x - beta / (1 - signal).sqrt() * noise) / (1 - beta).sqrt()
        if t:
            x = x + beta.sqrt() * torch.randn_like(x)
    return (x.clamp(-1, 1) + 1) / 2


def main():
    args = parse_arguments(__doc__, epochs=10)
    torch.manual_seed(0)
    device = torch.device(args.device)
    loader = DataLoader(MNIST(args, train=True), args.batch_size, shuffle=True, drop_last=True)
    model = Denoiser(args.width).to(device)
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)
    updates = torch.zeros((), device=device)  # A Python counter would keep the Python running.

    def step(images):
        t = torch.randint(STEPS, (len(images),), device=device)
        signal, noise = model.signal[t].view(-1, 1, 1, 1), torch.randn_like(images)
        noisy = signal.sqrt() * (2 * images - 1) + (1 - signal).sqrt() * noise
        loss = F.mse_loss(model(noisy, t), noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            share = (9 / (updates.add_(1) + 9)).clamp(min=1 - DECAY)  # Early weights fade sooner.
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast, share)
        return loss.detach()

    step = torch.compile(step) if args.compile else step
    for epoch in range(1, args.epochs + 1):
        losses = [step(images.to(device)).item() for images, _ in loader]
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")
    np.save("samples.npy", sample(average, 16, device).cpu().numpy())


if __name__ == "__main__":
    main()
