"""Calls a module with other tensors in the place of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilegrad._missing import explaining as _explaining
from tilegrad._tensor.tensor import Tensor, checked_tensor
from tilegrad.nn._module import Module

__all__ = ["functional_call"]
__getattr__ = _explaining(__name__)


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)`, with the parameters and buffers of these names replaced.

    With `tie_weights`, a tensor that has several names is replaced under all of them.
    """
    parts = parameter_and_buffer_dicts
    pairs = [x for part in ([parts] if isinstance(parts, Mapping) else parts) for x in part.items()]
    if len(given := dict(pairs)) < len(pairs):
        raise ValueError("functional_call got a name twice; keep it in one of the dicts")
    own: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    own |= module.named_buffers(remove_duplicate=False)
    if tie_weights:
        tied = {id(own[name]): x for name, x in given.items() if name in own}
        if any(tied[id(own[name])] is not x for name, x in given.items() if name in own):
            raise ValueError("tied weights got different values; give one, or tie_weights=False")
        given |= {name: tied[id(x)] for name, x in own.items() if id(x) in tied}
    if strict and given.keys() != own.keys():
        raise RuntimeError(f"missing or unexpected names: {sorted(given.keys() ^ own.keys())}")
    places = []
    for path, tensor in given.items():
        owner_path, _, name = path.rpartition(".")
        owner = module.get_submodule(owner_path)
        registries: list[dict[str, Any]] = [owner._parameters, owner._buffers, vars(owner)]
        if holders := [each for each in registries if name in each]:
            places.append((holders[0], name, holders[0][name], checked_tensor(tensor)))
    try:
        for holder, name, _, tensor in places:
            holder[name] = tensor
        if not isinstance(args, tuple):
            args = () if args is None else (args,)
        return module(*args, **(kwargs or {}))
    finally:
        for holder, name, earlier, _ in places:
            holder[name] = earlier
