"""REINFORCE on a walk along a line. Each episode keeps its log-probabilities until it ends."""

import torch
from torch import nn, optim
from torch.distributions import Categorical


def train(prepare, draw, wrap):
    policy = wrap(prepare(nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 2))))
    optimizer = optim.Adam(policy.parameters(), 0.05, eps=1e-3)
    losses = []
    for _ in range(4):
        place, log_probabilities, rewards = 0, [], []
        while abs(place) < 2 and len(rewards) < 5:
            noise = draw(2)
            choice = Categorical(logits=policy(noise.new_tensor([place, len(rewards) / 5])))
            action = (choice.logits + noise).argmax()  # Each library's own sample() would differ.
            log_probabilities.append(choice.log_prob(action))
            place += 2 * action.item() - 1
            rewards.append(float(place))
        returns = [sum(r * 0.9**n for n, r in enumerate(rewards[t:])) for t in range(len(rewards))]
        returns = noise.new_tensor(returns)
        loss = -(torch.stack(log_probabilities) * (returns - returns.mean())).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return [*losses, *policy.parameters()]
