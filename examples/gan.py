"""A generative adversarial network: two models, each with its own optimizer, in one step."""

from mnist import MNIST, parse_arguments

import tilegrad as torch
from tilegrad import nn, optim
from tilegrad.utils.data import DataLoader


def initialise(module):
    if isinstance(module, nn.Linear):
        module.weight.data.normal_(0, 0.02)
        module.bias.data.zero_()


def main():
    args = parse_arguments(__doc__, epochs=10)
    torch.manual_seed(0)
    device, hidden = torch.device(args.device), 8 * args.width
    loader = DataLoader(MNIST(args, train=True), args.batch_size, shuffle=True, drop_last=True)
    generator = nn.Sequential(
        nn.Linear(args.width, hidden), nn.ReLU(), nn.Linear(hidden, 28 * 28), nn.Sigmoid()
    )
    critic = nn.Sequential(nn.Linear(28 * 28, hidden), nn.LeakyReLU(0.2), nn.Linear(hidden, 1))
    generator_optimizer, critic_optimizer = (
        optim.Adam(model.apply(initialise).to(device).parameters(), lr=1e-3, betas=(0.5, 0.999))
        for model in (generator, critic)
    )
    criterion = nn.BCEWithLogitsLoss()

    def step(real):
        fake = generator(torch.randn(len(real), args.width, device=device))
        yes, no = real.new_ones(len(real), 1), real.new_zeros(len(real), 1)

        critic.zero_grad()
        loss = criterion(critic(real), yes) + criterion(critic(fake.detach()), no)
        loss.backward()
        critic_optimizer.step()

        critic.requires_grad_(False)
        generator.zero_grad()
        criterion(critic(fake), yes).backward()
        generator_optimizer.step()
        critic.requires_grad_(True)
        return loss.detach()

    step = torch.compile(step) if args.compile else step
    for epoch in range(1, args.epochs + 1):
        losses = [step(images.flatten(1).to(device)).item() for images, _ in loader]
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f} for the critic")


if __name__ == "__main__":
    main()
