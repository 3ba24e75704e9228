"""A small U-Net finds the pixels of an object in a noisy picture."""

from mnist import MNIST, parse_arguments

import tilegrad as torch
import tilegrad.nn.functional as F
from tilegrad import nn, optim
from tilegrad.utils.data import DataLoader, TensorDataset


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding="same", bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down = nn.ModuleList([block(1, width), block(width, width)])
        self.middle = block(width, width)
        self.up = nn.ModuleList(
            [
                nn.ConvTranspose2d(width, width, kernel_size=2, stride=2),
                nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
            ]
        )
        self.merge = nn.ModuleList(block(2 * width, width) for _ in self.up)
        self.head = nn.Conv2d(width, 1, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], dim=1))
        return self.head(x)


def dice(logits, masks):
    chances = torch.sigmoid(logits)
    overlap = torch.einsum("nchw,nchw->n", chances, masks)
    return ((2 * overlap + 1) / (chances.sum(dim=(1, 2, 3)) + masks.sum(dim=(1, 2, 3)) + 1)).mean()


def main():
    args = parse_arguments(__doc__, epochs=3)
    torch.manual_seed(0)
    device = torch.device(args.device)
    images = MNIST(args, train=True).images
    dataset = TensorDataset(images + 0.3 * torch.randn_like(images), (images > 0.1).float())
    loader = DataLoader(dataset, batch_size=args.batch_size, shuffle=True, drop_last=True)
    model = UNet(args.width).to(device)
    optimizer = optim.RMSprop(model.parameters(), lr=3e-3, foreach=True)
    scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=1)

    def step(noisy, masks):
        logits = model(noisy)
        score = dice(logits, masks)
        loss = F.binary_cross_entropy_with_logits(logits, masks) + 1 - score
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return torch.stack([loss, score]).detach()

    step = torch.compile(step) if args.compile else step
    for epoch in range(1, args.epochs + 1):
        totals = sum(step(noisy.to(device), masks.to(device)) for noisy, masks in loader)
        loss, score = totals / len(loader)
        scheduler.step(score)
        print(f"epoch {epoch}: loss {loss:.4f}, Dice score {score:.3f}")


if __name__ == "__main__":
    main()
