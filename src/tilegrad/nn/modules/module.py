"""The base of all layers."""

from tilegrad.nn._module import Module

__all__ = ["Module"]
