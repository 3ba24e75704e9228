"""Labelled images, tables and text for `tilegrad.fit`."""

from tilegrad.data._images.images import Images
from tilegrad.data._sources import load

__all__ = ["Images", "load"]
