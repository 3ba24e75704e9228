"""textcnn on TREC's questions: ragged batches in tilegrad against padded ones in PyTorch.

    python benchmarks/trec.py FOLDER [--seed N] [--compiled]

FOLDER holds train_5500.label and TREC_10.label. Both sides get the same tokens, initial weights,
batches and recipe. PyTorch pads each batch only to its own longest question, and uses its fused
AdamW. The seconds are those of the training epochs; compiling is shown beside them.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import tilegrad as tg
from tilegrad.data._sampler import batch_sizes, shuffled
from tilegrad.models._catalogue import recipe_for

WIDTHS = 3, 4, 5


class PaddedCNN(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.embed = nn.Embedding(*state["embed.weight"].shape, padding_idx=0)
        self.convs = nn.ModuleList([nn.Conv1d(128, 128, width) for width in WIDTHS])
        self.head = nn.Linear(384, len(state["head.bias"]))
        self.load_state_dict({key: torch.tensor(x.numpy()) for key, x in state.items()})

    def forward(self, tokens):
        x = self.embed(tokens).transpose(1, 2)
        pooled = torch.cat([conv(x).amax(2) for conv in self.convs], 1)
        return self.head(F.dropout(pooled.relu(), 0.5, self.training))


def padded(data, rows):
    tokens = np.zeros((len(rows), max(*WIDTHS, *(len(data.tokens[x]) for x in rows))), np.int64)
    for line, row in zip(tokens, rows, strict=True):
        line[: len(data.tokens[row])] = data.tokens[row]
    return torch.from_numpy(tokens), torch.from_numpy(data.labels[rows]).long()


def in_pytorch(state, recipe, train, valid, seed, compiled):
    torch.set_flush_denormal(True)  # Late in training, tiny gradients would slow it severalfold.
    torch.manual_seed(seed)
    model, sizes = PaddedCNN(state), batch_sizes(len(train), recipe.batch_size)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=recipe.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        recipe.lr,
        total_steps=recipe.epochs * len(sizes),
        pct_start=0.25,
        anneal_strategy="linear",
        cycle_momentum=False,
    )
    began, forward = time.perf_counter(), torch.compile(model, dynamic=True) if compiled else model
    for picks in shuffled(len(train), sizes, seed, 1)[-3:]:
        forward(padded(train, picks[:, 0])[0]).sum().backward()
    ready = time.perf_counter()
    for epoch in range(1, recipe.epochs + 1):
        for picks in shuffled(len(train), sizes, seed, epoch):
            tokens, labels = padded(train, picks[:, 0])
            optimizer.zero_grad()
            (F.cross_entropy(forward(tokens), labels) * len(labels) / recipe.batch_size).backward()
            optimizer.step()
            schedule.step()
    seconds = time.perf_counter() - ready
    tokens, labels = padded(valid, np.arange(len(valid)))
    return (model.eval()(tokens).argmax(1) == labels).float().mean().item(), seconds, ready - began


def in_tilegrad(model, recipe, train, valid, seed):
    began = time.perf_counter()
    result = tg.fit(model, train, valid, device="cpu", seed=seed)
    seconds = recipe.epochs * len(train) / result.samples_per_second
    return result.accuracy, seconds, time.perf_counter() - began - seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compiled", action="store_true", help="also time torch.compile")
    given = parser.parse_args()
    files = given.folder / "train_5500.label", given.folder / "TREC_10.label"
    train, valid = tg.data.load(files[0], valid=files[1])
    tg.manual_seed(given.seed)
    model = tg.models.build("textcnn", train.shape, len(train.classes))
    state, recipe = model.state_dict(), recipe_for(model)

    results = {"tilegrad": in_tilegrad(model, recipe, train, valid, given.seed)}
    for name, compiled in [("PyTorch", False), ("torch.compile", True)][: 1 + given.compiled]:
        results[name] = in_pytorch(state, recipe, train, valid, given.seed, compiled)
    print(f"{len(train)} + {len(valid)} questions, {recipe.epochs} epochs")
    print(f"{'':14} Accuracy  Seconds  Compiling  tilegrad's share")
    for name, (accuracy, seconds, compiling) in results.items():
        share = results["tilegrad"][1] / seconds
        print(f"{name:14} {accuracy:8.1%} {seconds:8.2f} {compiling:10.2f} {share:17.2f}")


if __name__ == "__main__":
    main()
