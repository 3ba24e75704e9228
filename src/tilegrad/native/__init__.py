"""Exports functions, such as a training step, as a C library that needs no Python."""

from tilegrad.native._export import export

__all__ = ["export"]
