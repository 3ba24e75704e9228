"""Transformers as other people write them, to check that speed is not tied to one spelling.

llama    rotary positions, RMS norm by hand, a gated MLP, grouped queries, heads of 128
bert     a padding mask, norms after the sums, dropout off, three projections, heads of 96
mingpt   attention by hand: two batched products round a masked softmax
"""

from types import ModuleType
from typing import Any

from parts import parts

NAMES = "llama", "bert", "mingpt"
WORDS = 16_000


def build(name: str, lib: ModuleType) -> Any:
    nn, functional, p = lib.nn, lib.nn.functional, parts(lib)

    def heads(x: Any, size: int) -> Any:
        return x.view(*x.shape[:2], -1, size).transpose(1, 2)

    def joined(x: Any) -> Any:
        return x.transpose(1, 2).flatten(2)

    class RmsNorm(nn.Module):
        def __init__(self, width: int) -> None:
            super().__init__()
            self.weight = nn.Parameter(lib.ones(width))

        def forward(self, x: Any) -> Any:
            wide = x.float()
            return self.weight * (wide * lib.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6))

    class Rotary(nn.Module):
        def __init__(self, width: int, length: int, size: int) -> None:
            super().__init__()
            widths = width, width // 4, width // 4, width
            self.q, self.k, self.v, self.out = (nn.Linear(width, n, bias=False) for n in widths)
            rates = 10_000 ** (-lib.arange(0, size, 2).float() / size)
            self.register_buffer("angles", (lib.arange(length)[:, None] * rates).repeat(1, 2))
            self.register_buffer("cos", self.angles.cos())
            self.register_buffer("sin", self.angles.sin())

        def forward(self, x: Any) -> Any:
            q, k, v = (heads(each(x), self.cos.shape[1]) for each in (self.q, self.k, self.v))
            q, k = (self.turned(each).to(v.dtype) for each in (q, k))
            y = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return self.out(joined(y))

        def turned(self, x: Any) -> Any:
            first, second = x.chunk(2, -1)
            return x * self.cos + lib.cat((-second, first), -1) * self.sin

    class Gated(nn.Module):
        def __init__(self, width: int, inner: int) -> None:
            super().__init__()
            self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
            self.down = nn.Linear(inner, width, bias=False)

        def forward(self, x: Any) -> Any:
            return self.down(functional.silu(self.gate(x)) * self.up(x))

    class Encoder(nn.Module):
        def __init__(self, width: int) -> None:
            super().__init__()
            self.q, self.v, self.out = (nn.Linear(width, width) for _ in range(3))
            self.k = nn.Linear(width, width, bias=False)
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
            self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

        def forward(self, x: Any, mask: Any) -> Any:
            q, k, v = (heads(each(x), 96) for each in (self.q, self.k, self.v))
            y = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
            x = self.first(x + self.out(joined(y)))
            return self.second(x + self.down(functional.gelu(self.up(x))))

    class Bert(nn.Module):
        def __init__(self, width: int, depth: int) -> None:
            super().__init__()
            self.words, self.head = nn.Embedding(WORDS, width), nn.Linear(width, 4)
            self.layers = nn.ModuleList(Encoder(width) for _ in range(depth))

        def forward(self, tokens: Any) -> Any:
            x, mask = self.words(tokens), (tokens >= WORDS // 8)[:, None, None, :]
            for layer in self.layers:
                x = layer(x, mask)
            return self.head(x[:, 0])

    class ByHand(nn.Module):
        def __init__(self, width: int, length: int) -> None:
            super().__init__()
            self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
            self.register_buffer("seen", lib.ones(length, length).tril())

        def forward(self, x: Any) -> Any:
            q, k, v = (heads(each, 64) for each in self.qkv(x).chunk(3, 2))
            scores = (q @ k.transpose(-2, -1) / 8).masked_fill(self.seen == 0, float("-inf"))
            return self.out(joined(scores.softmax(-1) @ v))

    if name == "bert":
        return Bert(768, 6)
    width = 1024 if name == "llama" else 384
    layers = [nn.Embedding(WORDS, width)]
    for _ in range(6):
        if name == "llama":
            layers += [p.Residual([RmsNorm(width), Rotary(width, 1024, 128)])]
            layers += [p.Residual([RmsNorm(width), Gated(width, 2816)])]
        else:
            mlp = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
            layers += [p.Residual([nn.LayerNorm(width), ByHand(width, 256)])]
            layers += [p.Residual([nn.LayerNorm(width), *mlp])]
    return nn.Sequential(*layers, RmsNorm(width), nn.Linear(width, WORDS), nn.Flatten(0, 1))
