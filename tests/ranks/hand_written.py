"""Trains on uneven shares of each batch, and prints the losses and a digest of the weights."""

import json
import sys
from pathlib import Path

import numpy as np

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad import distributed, nn, optim

device, mode, folder = sys.argv[1:]
rank, size = distributed.get_rank(), distributed.get_world_size()
tg.manual_seed(rank)
layers = nn.Conv2d(2, 8, 3), nn.Flatten(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128)
model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(128, 3)).to(distributed.get_device(device))
distributed.broadcast_state(model)
optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def step(images, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    distributed.average_gradients(model.parameters(), len(labels))
    optimizer.step()
    return distributed.average(loss, len(labels))


run = step if mode == "eager" else tg.compile(step)
random, losses = np.random.default_rng(0), []
for _ in range(4):
    batch = random.standard_normal((7, 2, 6, 6), np.float32), random.integers(0, 3, 7)
    own = [tg.tensor(each[rank::size], device=model[0].weight.device) for each in batch]
    losses.append(run(*own).item())
launches = [] if mode == "eager" else [each.name for each in run.plan(*own).launches]
weights = np.concatenate([each.numpy().ravel() for each in model.parameters()])
report = {"losses": losses, "launches": launches, "weights": weights.tolist()}
Path(folder, f"{rank}-of-{size}.json").write_text(json.dumps(report))
