"""A Wasserstein GAN with a gradient penalty: the critic's gradient is differentiated again."""

from mnist import MNIST, parse_arguments

import tilegrad as torch
from tilegrad import autograd, nn, optim
from tilegrad.utils.data import DataLoader

NOISE, PENALTY, CRITIC_STEPS = 32, 10, 5


def make_generator(width):
    return nn.Sequential(
        nn.Linear(NOISE, 2 * width * 7 * 7),
        nn.Unflatten(1, (2 * width, 7, 7)),
        nn.ReLU(),
        nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1),
        nn.Sigmoid(),
    )


def make_critic(width):
    """It has no batch norm, since the penalty is on each image's own gradient."""
    return nn.Sequential(
        nn.Conv2d(1, width, 4, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
        nn.GroupNorm(1, 2 * width),
        nn.LeakyReLU(0.2),
        nn.Flatten(),
        nn.Linear(2 * width * 7 * 7, 1),
    )


def gradient_penalty(critic, real, fake):
    """How far the critic's slope is from one, at random points between real and fake images."""
    between = torch.lerp(real, fake, torch.rand(len(real), 1, 1, 1, device=real.device))
    between.requires_grad_(True)
    (slope,) = autograd.grad(critic(between).sum(), between, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


def main():
    args = parse_arguments(__doc__, epochs=10)
    torch.manual_seed(0)
    device = torch.device(args.device)
    loader = DataLoader(MNIST(args, train=True), args.batch_size, shuffle=True, drop_last=True)
    generator, critic = make_generator(args.width).to(device), make_critic(args.width).to(device)
    generator_optimizer, critic_optimizer = (
        optim.Adam(model.parameters(), lr=1e-3, betas=(0.0, 0.9)) for model in (generator, critic)
    )

    def step(real, trains_generator):
        fake = generator(torch.randn(len(real), NOISE, device=device))
        loss = critic(fake.detach()).mean() - critic(real).mean()
        loss = loss + PENALTY * gradient_penalty(critic, real, fake.detach())
        critic_optimizer.zero_grad()
        loss.backward()
        critic_optimizer.step()
        if trains_generator:
            generator_optimizer.zero_grad()
            (-critic(fake).mean()).backward()
            generator_optimizer.step()
        return loss.detach()

    step = torch.compile(step) if args.compile else step
    for epoch in range(1, args.epochs + 1):
        losses = [
            step(images.to(device), number % CRITIC_STEPS == 0).item()
            for number, (images, _) in enumerate(loader, 1)
        ]
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f} for the critic")


if __name__ == "__main__":
    main()
