"""A Wasserstein GAN whose critic, with convolutions, norms, pooling and attention, is penalised."""

import torch
import torch.nn.functional as F
from torch import autograd, nn, optim


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1),
            nn.GroupNorm(2, 4),
            nn.LeakyReLU(0.2, inplace=True),
            nn.MaxPool2d(2),
        )
        self.norm, self.qkv, self.head = nn.LayerNorm(4), nn.Linear(4, 12), nn.Linear(4, 1)

    def forward(self, images):
        tokens = self.features(images).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(self.norm(tokens)).chunk(3, dim=-1)
        return self.head((tokens + F.scaled_dot_product_attention(q, k, v)).mean(1))


def train(prepare, draw, wrap):
    critic = prepare(Critic())
    generator = prepare(
        nn.Sequential(
            nn.Linear(3, 18), nn.Unflatten(1, (2, 3, 3)), nn.ConvTranspose2d(2, 1, 2, 2), nn.Tanh()
        )
    )
    critic_optimizer, generator_optimizer = (
        optim.Adam(each.parameters(), 0.01, betas=(0.0, 0.9), eps=1e-2)
        for each in (critic, generator)
    )

    @wrap
    def critic_step(real, noise, share):
        fake = generator(noise).detach()
        between = (share * real + (1 - share) * fake).requires_grad_(True)
        scores = critic(between)
        (slope,) = autograd.grad(scores, between, torch.ones_like(scores), create_graph=True)
        penalty = ((slope.view(len(real), -1).norm(2, dim=1) - 1) ** 2).mean()
        critic_optimizer.zero_grad()
        (critic(fake).mean() - critic(real).mean() + 10 * penalty).backward()
        critic_optimizer.step()
        return penalty.detach()

    @wrap
    def generator_step(noise):
        generator_optimizer.zero_grad()
        (-critic(generator(noise)).mean()).backward()
        generator_optimizer.step()

    penalties = []
    for number in range(6):
        penalties.append(critic_step(draw(4, 1, 6, 6), draw(4, 3), draw(4, 1, 1, 1).sigmoid()))
        if number % 2:
            generator_step(draw(4, 3))
    return [*penalties, *critic.parameters(), *generator.parameters()]
