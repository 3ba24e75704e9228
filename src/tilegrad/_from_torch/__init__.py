"""PyTorch's modules as tilegrad's, by way of the graphs of ATen operations that they export."""

import importlib.util
from typing import Any

from tilegrad import nn


def from_torch(module: Any, /, *example: Any, **named: Any) -> nn.Module:
    """A trainable copy of a PyTorch module, on the CPU, with the same state keys and modes.

    The example is the arguments of one call. The copy also takes other shapes and arguments.
    """
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(
            "from_torch needs the torch extra; run: pip install torch", name="torch"
        )
    model: nn.Module = importlib.import_module(f"{__name__}.modules").converted(
        module, example, named
    )
    return model
