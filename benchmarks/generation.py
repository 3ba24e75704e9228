#!/usr/bin/env python3
"""Time GPT-2's greedy generation beside PyTorch's, in float32 and with every program compiled.

PyTorch runs the transformers library's `generate`, a bare loop over that library's model and
cache, and examples/gpt2.py itself under `torch.compile`. All must give the same tokens. A time is
for the prompt and all new tokens, and `ratio` is the best PyTorch time over tilegrad's.
"""

import argparse
import json
from typing import Any

import torch
import transformers
from gpt2_example import HUB_MODEL, example
from versus import race

import tilegrad as tg

PROMPT = "The history of computing begins long before the first electronic machine was built."


@torch.inference_mode()
def by_generate(model: Any, prompt: list[int], count: int) -> list[int]:
    tokens = torch.tensor([prompt], device=model.device)
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    made = model.generate(tokens, attention_mask=torch.ones_like(tokens), **settings)
    return made[0, len(prompt) :].tolist()


@torch.inference_mode()
def by_loop(model: Any, prompt: list[int], count: int) -> list[int]:
    unread, cache, made = torch.tensor([prompt], device=model.device), None, []
    for _ in range(count):
        output = model(unread, past_key_values=cache, use_cache=True, logits_to_keep=1)
        unread, cache = output.logits.argmax(-1), output.past_key_values
        made.append(unread.item())
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=HUB_MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    tg.set_num_threads(options.threads)
    peer = "cuda" if options.device != "cpu" and torch.cuda.is_available() else "cpu"

    ours, theirs = example("tilegrad"), example("torch")
    folder, count = ours.locate(options.model), options.tokens
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(options.prompt)
    decoder = ours.Decoder(ours.load(folder).to(options.device))
    original = transformers.GPT2LMHeadModel.from_pretrained(folder).to(peer).eval()
    runs = {
        "tilegrad": lambda: decoder.generate(prompt, count),
        "generate": lambda: by_generate(original, prompt, count),
        "loop": lambda: by_loop(original, prompt, count),
    }
    if not options.quick:
        compiled = theirs.Decoder(theirs.load(folder).to(peer), dynamic=False)
        runs["compile"] = lambda: compiled.generate(prompt, count)

    made = {name: run() for name, run in runs.items()}
    if any(tokens != made["generate"] for tokens in made.values()):
        raise SystemExit(f"the tokens differ: {made}")
    times = race(runs, lambda: None)
    best = min(time for name, time in times.items() if name != "tilegrad")
    row = {"model": options.model, "device": options.device, "prompt": len(prompt), "tokens": count}
    row["ratio"] = round(best / times["tilegrad"], 2)
    row["ms_per_token"] = {name: round(time / count, 3) for name, time in times.items()}
    print(json.dumps(row))


if __name__ == "__main__":
    main()
