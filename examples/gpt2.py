"""Fine-tune GPT-2 on a text file, and sample from it with a cache of keys and values.

It needs the libraries huggingface_hub and tokenizers.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

import tilegrad as torch
import tilegrad.nn.functional as F
from tilegrad import nn, optim

CONFIG, TOKENIZER, WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
"""The settings of a config.json that the model below takes for granted."""
TRANSPOSED = "c_attn.weight", "c_proj.weight", "c_fc.weight"
"""The hub's files hold these as [in, out], and nn.Linear as [out, in]."""


class Cache(nn.Module):
    """One layer's keys and values, side by side, with a row for each position."""

    def __init__(self, capacity, width):
        super().__init__()
        self.register_buffer("rows", torch.zeros(capacity, 2 * width))


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.heads, self.dropout = config["n_embd"], config["n_head"], config["attn_pdrop"]
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x, positions, cache):
        query, key_value = self.c_attn(x).split([x.shape[-1], 2 * x.shape[-1]], -1)
        visible = None
        if cache is not None:
            cache.rows[positions] = key_value[0].float()
            key_value = cache.rows[None].to(query.dtype)
            visible = torch.arange(len(cache.rows), device=x.device) <= positions[:, None]
        parts = query, *key_value.chunk(2, -1)
        by_head = [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]
        dropout = self.dropout if self.training else 0.0
        y = F.scaled_dot_product_attention(*by_head, visible, dropout, is_causal=cache is None)
        return self.c_proj(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        inner = config.get("n_inner") or 4 * width
        self.ln_1, self.attn = nn.LayerNorm(width, eps), Attention(config)
        self.ln_2, self.dropout = nn.LayerNorm(width, eps), nn.Dropout(config["resid_pdrop"])
        self.mlp = nn.ModuleDict(
            {"c_fc": nn.Linear(width, inner), "c_proj": nn.Linear(inner, width)}
        )

    def forward(self, x, positions, cache):
        x = x + self.dropout(self.attn(self.ln_1(x), positions, cache))
        hidden = F.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh")
        return x + self.dropout(self.mlp["c_proj"](hidden))


class GPT2(nn.Module):
    """`config` holds the entries of a config.json. Layers have the names of the hub's weights."""

    def __init__(self, config):
        super().__init__()
        self.width, self.context = config["n_embd"], config["n_positions"]
        self.wte = nn.Embedding(config["vocab_size"], self.width)
        self.wpe = nn.Embedding(self.context, self.width)
        self.dropout = nn.Dropout(config["embd_pdrop"])
        self.h = nn.ModuleList(Block(config) for _ in range(config["n_layer"]))
        self.ln_f = nn.LayerNorm(self.width, config["layer_norm_epsilon"])

    def features(self, tokens, positions, caches):
        x = self.dropout(self.wte(tokens) + self.wpe(positions))
        for block, cache in zip(self.h, caches, strict=True):
            x = block(x, positions, cache)
        return x

    def logits(self, features):
        return F.linear(self.ln_f(features), self.wte.weight)

    def forward(self, tokens):
        """[batch, length] to the logits of each next token, [batch, length, vocabulary]."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.logits(self.features(tokens, positions, [None] * len(self.h)))

    def loss(self, tokens):
        return F.cross_entropy(self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def locate(name):
    """The folder of a model's files. A name that is no folder is fetched from the hub."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=[CONFIG, TOKENIZER, WEIGHTS]))


def read_config(folder):
    config = json.loads((folder / CONFIG).read_bytes())
    for name, wanted in ARCHITECTURE.items():
        if config.get(name, wanted) != wanted:
            raise ValueError(f"its {name} is {config[name]!r}, and GPT-2's is {wanted!r}")
    return config


def load(folder, **settings):
    """The model in a folder. `settings` replace entries of its config.json."""
    model = GPT2(read_config(folder) | settings)
    stored = safetensors.numpy.load_file(folder / WEIGHTS)
    stored = {name.removeprefix("transformer."): array for name, array in stored.items()}
    stored = {name: x.T if name.endswith(TRANSPOSED) else x for name, x in stored.items()}
    model.load_state_dict({name: torch.tensor(stored[name]) for name in model.state_dict()})
    return model


def save(model, source, folder):
    """Write a folder that `load` and the transformers library read. `source` is the original's."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in CONFIG, TOKENIZER:
        shutil.copyfile(source / name, folder / name)
    state = {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}
    state = {name: x.T if name.endswith(TRANSPOSED) else x for name, x in state.items()}
    state = {name: np.ascontiguousarray(array) for name, array in state.items()}
    safetensors.numpy.save_file(state, folder / WEIGHTS, {"format": "pt"})


def encode(tokenizer, text, piece=2**16):
    """A text's tokens. It goes in pieces, since the tokenizer keeps far more than the numbers."""
    pieces = (text[start : start + piece] for start in range(0, max(len(text), 1), piece))
    return np.concatenate([np.array(tokenizer.encode(each).ids, np.int64) for each in pieces])


def batches(tokens, steps, batch_size, length, seed):
    """Random stretches of `tokens`, each with one token more than `length` for the last target."""
    random = np.random.default_rng(seed)
    for _ in range(steps):
        starts = random.integers(len(tokens) - length, size=(batch_size, 1))
        yield tokens[starts + np.arange(length + 1)]


def adamw(model, lr):
    """Only matrices decay."""
    matrices = [each for each in model.parameters() if each.ndim > 1]
    vectors = [each for each in model.parameters() if each.ndim == 1]
    return optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], lr)


def fine_tune(model, batches, lr, precision):
    """Take a step on each batch, and yield its loss."""
    optimizer = adamw(model.train(), lr)

    @torch.compile(precision=precision)
    def step(tokens):
        optimizer.zero_grad()
        loss = model.loss(tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    for tokens in batches:
        yield step(tokens).item()


def bucket(size, limit):
    """The next power of two from 16 up, but at most `limit`."""
    return min(max(16, 1 << (size - 1).bit_length()), limit)


def greedy(logits):
    return int(logits.argmax())


def sampler(temperature, top_k, seed):
    """A function that draws one of the `top_k` likeliest tokens from their logits."""
    random = np.random.default_rng(seed)

    def sample(logits):
        likeliest = np.argpartition(-logits, min(top_k, len(logits)) - 1)[:top_k]
        noise = random.gumbel(size=len(likeliest))
        return int(likeliest[np.argmax(logits[likeliest] + temperature * noise)])

    return sample


class Decoder:
    """Continues one text at a time, and compiles nothing for each token.

    A program is built for fixed shapes, so the cache has a fixed capacity, and positions are
    values in a tensor. One program reads the prompt and another makes every later token. Both
    the prompt and the capacity are rounded up to a power of two, so other texts reuse them.
    """

    def __init__(self, model, **compile_options):
        self.model, self.caches = model, {}
        self.step = torch.compile(self._next_logits, **compile_options)

    def _next_logits(self, tokens, positions, last, caches):
        with torch.no_grad():
            features = self.model.features(tokens[None], positions, caches)
            return self.model.logits(features[0, last])[0].float()

    def arguments(self, tokens, start, length, capacity):
        """What `step` takes to read `tokens`, from position `start` on and padded to `length`."""
        device = self.model.wte.weight.device
        if capacity not in self.caches:
            caches = nn.ModuleList(Cache(capacity, self.model.width) for _ in self.model.h)
            self.caches[capacity] = caches.to(device)
        # The padding's rows in the cache are overwritten before any real token can see them.
        padded = tokens + [0] * (length - len(tokens))
        lists = padded, list(range(start, start + length)), [len(tokens) - 1]
        return *(torch.tensor(each, device=device) for each in lists), self.caches[capacity]

    def generate(self, prompt, count, choose=greedy, stop=None):
        """Up to `count` tokens that follow `prompt`, and come before the token `stop`."""
        if not prompt or len(prompt) + count > self.model.context:
            raise ValueError(
                f"the prompt needs a token, and must leave room for {count} more in a context of "
                f"{self.model.context}; it has {len(prompt)}"
            )
        self.model.eval()
        capacity = bucket(len(prompt) + count, self.model.context)
        unread, start, length = list(prompt), 0, bucket(len(prompt), capacity)
        made = []
        while len(made) < count:
            logits = self.step(*self.arguments(unread, start, length, capacity))
            token = choose(logits.cpu().numpy())
            if token == stop:
                break
            made.append(token)
            unread, start, length = [token], start + len(unread), 1
        return made


def at_least(least):
    def number(text):
        if not least <= (value := type(least)(text)) < np.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return value

    return number


def argument_parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, nargs="?", help="a UTF-8 file to learn; without one, it only samples")
    add("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    add("--out", type=Path, help="a new folder for the fine-tuned model")
    add("--device", default="auto", help="cpu, cuda, opencl or auto")
    add("--precision", default="float32", choices=["float32", "bfloat16"], help="of the products")
    add("--steps", type=at_least(1), default=200, help="of fine-tuning")
    add("--batch-size", type=at_least(1), default=4, help="stretches of text in a step")
    add("--length", type=at_least(1), default=256, help="tokens in a stretch")
    add("--lr", type=at_least(0.0), default=5e-5, help="AdamW's learning rate")
    add("--prompt", default="", help="the text to continue")
    add("--tokens", type=at_least(0), default=100, help="the most tokens to generate")
    add("--temperature", type=at_least(0.0), default=0.8, help="0 takes the likeliest token")
    add("--top-k", type=at_least(1), default=50, help="draw from so many of the likeliest tokens")
    add("--seed", type=at_least(0), default=0, help="for batches, dropout and sampling")
    return parser


def main():
    from tokenizers import Tokenizer

    parser = argument_parser()
    args = parser.parse_args()

    def fail(message):
        parser.exit(2, f"error: {message}\n")

    if args.out and args.out.exists():
        fail(f"{args.out} exists; give --out a new folder")
    try:
        text = args.text.read_text("utf-8-sig") if args.text else ""
    except OSError as error:
        fail(f"cannot read {args.text}: {error.strerror}")
    except UnicodeDecodeError:
        fail(f"{args.text} is not UTF-8 text; save it as that")
    try:
        folder = locate(args.model)
        model, end = load(folder), read_config(folder)["eos_token_id"]
        tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
    except Exception as error:  # The hub, safetensors and tokenizers each have errors of their own.
        cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        fail(f"cannot load {args.model} ({cause}); give --model a GPT-2's hub name or folder")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokens, prompt = encode(tokenizer, text), tokenizer.encode(args.prompt).ids or [end]
    if len(prompt) + args.tokens > model.context:
        fail(
            f"the prompt's {len(prompt)} tokens and --tokens exceed the context of {model.context}"
        )
    if args.text and args.length > model.context:
        fail(f"--length exceeds the model's context of {model.context}")
    if args.text and args.length >= len(tokens):
        fail(f"{args.text} has only {len(tokens)} tokens; give more text, or a smaller --length")
    try:
        model.to(args.device)
    except (ValueError, torch.DeviceError) as error:
        fail(error)

    torch.manual_seed(args.seed)
    if args.text:
        stretches = batches(tokens, args.steps, args.batch_size, args.length, args.seed)
        for number, loss in enumerate(fine_tune(model, stretches, args.lr, args.precision), 1):
            if number in (1, args.steps) or number % 10 == 0:
                print(f"step {number}: loss {loss:.4f}", flush=True)
    if args.out:
        save(model, folder, args.out)
    choose = sampler(args.temperature, args.top_k, args.seed)
    made = Decoder(model, precision=args.precision).generate(prompt, args.tokens, choose, end)
    print(tokenizer.decode(prompt + made))


if __name__ == "__main__":
    main()
