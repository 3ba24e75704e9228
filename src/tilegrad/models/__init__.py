"""Built-in models. `tilegrad.fit` knows a good recipe for each."""

from tilegrad.models._catalogue import build

__all__ = ["build"]
