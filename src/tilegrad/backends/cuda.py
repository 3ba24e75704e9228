"""Products of float32 keep all its digits, even where fewer are allowed."""

from types import SimpleNamespace

__all__ = ["matmul"]

matmul = SimpleNamespace(allow_tf32=False)
