"""A vision transformer with shifted windows, relative positions and a resized position table."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self, dim=8, heads=2, window=2):
        super().__init__()
        self.heads, self.window = heads, window
        self.patches = nn.Conv2d(3, dim, 2, 2)
        self.positions = nn.Parameter(torch.zeros(1, dim, 6, 6))
        self.table = nn.Parameter(torch.zeros((2 * window - 1) ** 2, heads))
        coords = torch.stack(torch.meshgrid([torch.arange(window)] * 2, indexing="ij")).flatten(1)
        relative = (coords[:, :, None] - coords[:, None, :]).permute(1, 2, 0).contiguous()
        relative += window - 1
        relative[:, :, 0] *= 2 * window - 1
        self.register_buffer("index", relative.sum(-1))
        self.norm, self.qkv = nn.LayerNorm(dim), nn.Linear(dim, 3 * dim, bias=False)
        self.head = nn.Sequential(nn.Linear(dim, 4), nn.Softsign(), nn.Linear(4, 2))
        nn.init.trunc_normal_(self.positions, std=0.02)

    def forward(self, x):
        x, n = self.patches(x), self.window
        x = x + F.interpolate(self.positions, x.shape[2:], mode="bicubic", antialias=True)
        b, c, h, w = x.shape
        x = torch.roll(x.permute(0, 2, 3, 1), shifts=(-1, -1), dims=(1, 2))
        x = x.reshape(b, h // n, n, w // n, n, c).transpose(2, 3).reshape(-1, n * n, c)
        qkv = self.qkv(self.norm(x)).reshape(len(x), n * n, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        bias = self.table[self.index.view(-1)].view(n * n, n * n, -1).permute(2, 0, 1)
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=bias.unsqueeze(0))
        return self.head((x + y.transpose(1, 2).flatten(2)).view(b, -1, c).mean(1))


def batch(normal, whole):
    return normal(3, 3, 8, 8), normal(3)


def loss(model, images, values):
    mean, spread = model(images).unbind(-1)
    return F.gaussian_nll_loss(mean, values, F.softplus(spread))
