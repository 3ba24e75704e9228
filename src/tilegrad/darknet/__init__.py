"""Darknet's .cfg and .weights files, from either of its two main forks."""

from tilegrad.darknet._files import load, save

__all__ = ["load", "save"]
