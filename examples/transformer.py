"""A transformer over an image's rows, with a warm-up, summed gradients and averaged weights."""

import copy

from mnist import MNIST, evaluate, parse_arguments

import tilegrad as torch
import tilegrad.nn.functional as F
from tilegrad import nn, optim
from tilegrad.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from tilegrad.utils.data import DataLoader

HEADS, BATCHES_PER_UPDATE, WARM_UP = 2, 2, 2


class Transformer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed = nn.Linear(28, width)
        self.positions = nn.Parameter(torch.randn(28, width) * 0.02)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        x = self.embed(images.squeeze(1)) + self.positions
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = x + self.mlp(x)
        return self.head(x.mean(dim=1)).log_softmax(dim=1)


def main():
    args = parse_arguments(__doc__, epochs=10)
    torch.manual_seed(0)
    device = torch.device(args.device)
    loader = DataLoader(MNIST(args, train=True), args.batch_size, shuffle=True, drop_last=True)
    test_loader = DataLoader(MNIST(args, train=False), args.batch_size)
    model = Transformer(2 * args.width).to(device)
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = optim.AdamW(model.parameters(), lr=1e-2)
    updates = args.epochs * (len(loader) // BATCHES_PER_UPDATE)
    phases = [LinearLR(optimizer, 0.1, total_iters=WARM_UP), CosineAnnealingLR(optimizer, updates)]
    scheduler = SequentialLR(optimizer, phases, milestones=[WARM_UP])

    def accumulate(images, labels):
        (F.nll_loss(model(images), labels) / BATCHES_PER_UPDATE).backward()

    def update():
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for mean, latest in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(latest, 0.2)

    if args.compile:
        accumulate, update = torch.compile(accumulate), torch.compile(update)
    for epoch in range(1, args.epochs + 1):
        for number, (images, labels) in enumerate(loader, 1):
            accumulate(images.to(device), labels.to(device))
            if number % BATCHES_PER_UPDATE == 0:
                update()
                scheduler.step()
        loss, accuracy = evaluate(average, device, test_loader)
        print(f"epoch {epoch}: loss {loss:.4f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
