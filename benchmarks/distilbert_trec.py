#!/usr/bin/env python3
"""Fine-tune pretrained DistilBERT on TREC's questions, converted from PyTorch by tg.from_torch.

FOLDER holds train_5500.label and TREC_10.label. It needs torch and transformers. At the end the
weights go back into the original model, which is scored too.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import tilegrad as tg

IGNORED = -100


def read(path):
    """The questions, and their coarse classes."""
    lines = [line.split(" ", 1) for line in path.read_text("latin-1").splitlines() if line]
    return [text for _, text in lines], [label.partition(":")[0] for label, _ in lines]


def batches(questions, labels, size, random):
    """(tokens, mask, labels) of few shapes: lengths are powers of two, and batches are full."""
    lengths = np.array([max(16, 1 << (len(each) - 1).bit_length()) for each in questions])
    made = []
    for length in np.unique(lengths):
        rows = random.permutation(np.flatnonzero(lengths == length))
        for start in range(0, len(rows), size):
            tokens, targets = np.zeros((size, length), np.int64), np.full(size, IGNORED)
            for n, row in enumerate(rows[start : start + size]):
                tokens[n, : len(questions[row])], targets[n] = questions[row], labels[row]
            made.append((tokens, (tokens != 0).astype(np.int64), targets))
    return [made[n] for n in random.permutation(len(made))]


def accuracy(logits_of, batches):
    right = sum((logits_of(x, mask).argmax(1) == labels).sum() for x, mask, labels in batches)
    return round(float(right / sum((labels != IGNORED).sum() for *_, labels in batches)), 4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    tg.manual_seed(options.seed)
    random = np.random.default_rng(options.seed)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    sets = [read(options.folder / name) for name in ("train_5500.label", "TREC_10.label")]
    classes = sorted(set(sets[0][1]))
    train, test = ((tokenizer(x)["input_ids"], [*map(classes.index, y)]) for x, y in sets)
    epochs = [batches(*train, options.batch_size, random) for _ in range(options.epochs)]
    held_out = batches(*test, options.batch_size, random)

    kind = transformers.AutoModelForSequenceClassification
    original = kind.from_pretrained(options.model, num_labels=len(classes))
    tokens, mask, labels = epochs[0][0]
    model = tg.from_torch(original, tokens, attention_mask=mask, labels=labels).to(options.device)
    optimizer, steps = tg.optim.AdamW(model.parameters(), options.lr), sum(map(len, epochs))
    schedule = tg.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min((n + 1) / (0.1 * steps), (steps - n) / (0.9 * steps))
    )

    @tg.compile(precision=options.precision)
    def step(tokens, mask, labels):
        optimizer.zero_grad()
        loss = model(tokens, attention_mask=mask, labels=labels).loss
        loss.backward()
        tg.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    @tg.no_grad()
    def ours(tokens, mask):
        return model(tokens, attention_mask=mask).logits.numpy()

    @torch.no_grad()
    def theirs(tokens, mask):
        return original(torch.tensor(tokens), attention_mask=torch.tensor(mask)).logits.numpy()

    start = time.perf_counter()
    for number, epoch in enumerate(epochs, 1):
        model.train()
        losses = []
        for batch in epoch:
            losses.append(step(*batch).item())
            schedule.step()
            if len(losses) % 25 == 0:
                print(f"step {len(losses)}: loss {np.mean(losses[-25:]):.4f}", flush=True)
        model.eval()
        print(f"epoch {number}: accuracy {(score := accuracy(ours, held_out))}", flush=True)
    row = {"device": str(next(model.parameters()).device), "epochs": options.epochs}
    row |= {"seconds": round(time.perf_counter() - start, 1), "accuracy": score}
    original.load_state_dict(
        {k: torch.from_numpy(x.numpy()) for k, x in model.state_dict().items()}
    )
    print(json.dumps(row | {"accuracy_in_pytorch": accuracy(theirs, held_out)}))


if __name__ == "__main__":
    main()
