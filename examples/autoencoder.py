"""A variational autoencoder, which ends by drawing new pictures into samples.png."""

from mnist import MNIST, parse_arguments
from PIL import Image

import tilegrad as torch
import tilegrad.nn.functional as F
from tilegrad import nn, optim
from tilegrad.utils.data import DataLoader


class Autoencoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(width * 14 * 14, 2 * width),
        )
        self.decoder = nn.Sequential(
            nn.Linear(width, width * 14 * 14),
            nn.ReLU(),
            nn.Unflatten(1, (width, 14, 14)),
            nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1),
            nn.Sigmoid(),
        )

    def forward(self, x):
        mu, logvar = self.encoder(x).chunk(2, dim=1)
        std = logvar.mul(0.5).exp_()
        return self.decoder(mu + torch.randn_like(std) * std), mu, logvar


def main():
    args = parse_arguments(__doc__, epochs=10)
    torch.manual_seed(0)
    device = torch.device(args.device)
    loader = DataLoader(MNIST(args, train=True), batch_size=args.batch_size, shuffle=True)
    model = Autoencoder(args.width).to(device)
    optimizer = optim.Adam(model.parameters(), lr=1e-3)

    def step(images):
        optimizer.zero_grad()
        rebuilt, mu, logvar = model(images)
        divergence = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())
        loss = F.binary_cross_entropy(rebuilt, images, reduction="sum") + divergence
        loss.backward()
        optimizer.step()
        return loss.detach()

    step = torch.compile(step) if args.compile else step
    for epoch in range(1, args.epochs + 1):
        total = sum(step(images.to(device)).item() for images, _ in loader)
        print(f"epoch {epoch}: loss {total / len(loader.dataset):.4f}")

    with torch.no_grad():
        samples = model.decoder(torch.randn(8, args.width).to(device))
    strip = samples.squeeze(1).permute(1, 0, 2).reshape(28, -1)
    Image.fromarray(strip.mul(255).to(torch.uint8).cpu().numpy()).save("samples.png")


if __name__ == "__main__":
    main()
