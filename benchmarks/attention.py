#!/usr/bin/env python3
"""Time both passes of bfloat16 attention on a CUDA GPU, beside cuDNN and FlashAttention-2.

PyTorch's two kernels run in a CUDA graph. With TILEGRAD_CUDA=mma, a Hopper card runs the kernels of
older ones. A ratio above 1 is ahead.
"""

import json
from collections.abc import Callable
from typing import Any

import torch
import versus
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilegrad as tg
import tilegrad.nn.functional as F

SHAPES = [  # batch, heads, length, size, causal
    (8, 12, 1024, 64, True),
    (32, 6, 512, 64, True),
    (128, 3, 196, 64, False),
    (4, 16, 4096, 128, True),
    (4, 16, 4096, 128, False),
    (1, 12, 16384, 64, True),
]
BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash2": SDPBackend.FLASH_ATTENTION}


def ours(batch: int, heads: int, length: int, size: int, causal: bool) -> Callable[[], object]:
    """The heads come from one projection, as in a model."""

    @tg.compile(fullgraph=True)
    def passes() -> Any:
        q, k, v = (each.transpose(1, 2) for each in projection.unbind(2))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
        out.transpose(1, 2).backward(gradient)
        result, projection.grad = projection.grad, None
        return result

    projection = tg.randn(batch, length, 3, heads, size, device="cuda").bfloat16()
    projection.requires_grad_()
    gradient = tg.randn(batch, length, heads, size, device="cuda").bfloat16()
    return passes


def theirs(
    backend: Any, batch: int, heads: int, length: int, size: int, causal: bool
) -> Callable[[], object]:
    shape, options = (batch, length, heads, size), {"device": "cuda", "dtype": torch.bfloat16}
    gradient, *qkv = (torch.randn(shape, **options).transpose(1, 2) for _ in range(4))

    def passes() -> None:
        leaves = [each.detach().requires_grad_() for each in qkv]
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=causal)
        torch.autograd.grad(out, leaves, gradient)

    return versus.captured(passes)


def main() -> None:
    def finish() -> None:
        tg.synchronize("cuda")
        torch.cuda.synchronize()

    for shape in SHAPES:
        steps = {name: theirs(backend, *shape) for name, backend in BACKENDS.items()}
        times = versus.race({"tilegrad": ours(*shape), **steps}, finish)
        ratios = {name: round(times[name] / times["tilegrad"], 2) for name in BACKENDS}
        print(json.dumps({"shape": shape, "ratios": ratios, "ms": times}), flush=True)


if __name__ == "__main__":
    main()
