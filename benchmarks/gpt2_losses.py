#!/usr/bin/env python3
"""Fine-tune GPT-2 in tilegrad and in PyTorch, from the same weights and batches, and print losses.

Both run the model of examples/gpt2.py, with AdamW and clipping, and without dropout, whose draws
would differ. PyTorch also runs in float32, to show how far rounding alone moves a curve. With
--random, nothing is downloaded: the weights are seeded, and the file's bytes are the tokens.
"""

import argparse
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gpt2_example import HUB_MODEL, example

SHAPE = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_head": 12, "n_layer": 12}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def random_weights(model: Any, seed: int) -> dict[str, np.ndarray]:
    """GPT-2's initialisation: small matrices, smaller before each residual sum, and no biases."""
    random, weights = np.random.default_rng(seed), {}
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            weights[name] = np.full(parameter.shape, 1 if "weight" in name else 0, np.float32)
        else:
            deviation = 0.02 / (2 * len(model.h)) ** 0.5 if "c_proj" in name else 0.02
            weights[name] = deviation * random.standard_normal(parameter.shape, np.float32)
    return weights


def torch_losses(
    model: Any, optimizer: Any, batches: Iterable[np.ndarray], device: str, precision: str
) -> Iterator[float]:
    for tokens in batches:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            loss = model.loss(torch.from_numpy(tokens).to(device))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item()


def gap(ours: list[float], theirs: list[float]) -> dict[str, float]:
    distances = np.abs(np.subtract(ours, theirs))
    return {"mean": round(float(distances.mean()), 5), "max": round(float(distances.max()), 5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default=HUB_MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--random", action="store_true", help="seeded weights, and bytes as tokens")
    parser.add_argument("--layers", type=int, default=SHAPE["n_layer"], help="with --random")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    peer = "cuda" if options.device != "cpu" and torch.cuda.is_available() else "cpu"

    ours, theirs = example("tilegrad"), example("torch")
    if options.random:
        config = SHAPE | NO_DROPOUT | {"n_layer": options.layers, "layer_norm_epsilon": 1e-5}
        weights = random_weights(theirs.GPT2(config), options.seed)
        tokens = np.frombuffer(options.text.read_bytes(), np.uint8).astype(np.int64)
    else:
        from tokenizers import Tokenizer

        folder = ours.locate(options.model)
        config = ours.read_config(folder) | NO_DROPOUT
        weights = {name: x.numpy() for name, x in theirs.load(folder).state_dict().items()}
        tokenizer = Tokenizer.from_file(str(folder / ours.TOKENIZER))
        tokens = ours.encode(tokenizer, options.text.read_text("utf-8-sig"))
    if len(tokens) <= options.length:
        parser.error(f"{options.text} has only {len(tokens)} tokens; give a smaller --length")
    sizes = options.steps, options.batch_size, options.length
    batches = list(ours.batches(tokens, *sizes, options.seed))

    def fresh(library: Any, device: str) -> Any:
        model = library.GPT2(config)
        model.load_state_dict({name: library.torch.tensor(x) for name, x in weights.items()})
        return model.to(device)

    losses = ours.fine_tune(fresh(ours, options.device), batches, options.lr, options.precision)
    curves = {"tilegrad": list(losses)}
    for precision in dict.fromkeys([options.precision, "float32"]):
        model = fresh(theirs, peer)
        losses = torch_losses(model, theirs.adamw(model, options.lr), batches, peer, precision)
        curves[f"torch {precision}"] = list(losses)

    found, expected, exact = (
        curves[name] for name in ("tilegrad", f"torch {options.precision}", "torch float32")
    )
    print("step", *(f"{name:>15}" for name in [*curves, "gap"]))
    for step in sorted({0, *range(options.steps - 1, 0, -max(options.steps // 20, 1))}):
        row = [*(curve[step] for curve in curves.values()), found[step] - expected[step]]
        print(f"{step + 1:4}", *(f"{value:15.4f}" for value in row))
    summary = {"device": options.device, "precision": options.precision, "steps": options.steps}
    summary["last_loss"] = {name: round(curve[-1], 4) for name, curve in curves.items()}
    summary["gap"] = gap(found, expected)
    summary["gap_to_float32"] = {"tilegrad": gap(found, exact), "torch": gap(expected, exact)}
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
