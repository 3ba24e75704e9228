"""A converted model: the original's tree of modules and its state, with one `forward` for all."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import numpy as np
import torch

from tilegrad import nn
from tilegrad._from_torch.graph import Constant
from tilegrad._from_torch.nests import filled, outline_of
from tilegrad._from_torch.tracing import Signature, Tracer, copied
from tilegrad._graph.dtypes import DType
from tilegrad._runtime.tape import thread
from tilegrad._tensor import factories
from tilegrad._tensor.tensor import Tensor
from tilegrad.nn._parameter import for_weight


class Part(nn.Module):
    """Holds a layer's state and mode, and cannot be called. `_kind` is its class's name."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self._kind = kind

    def extra_repr(self) -> str:
        return self._kind

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"this {self._kind} is part of a converted model, which runs only as a whole; call it "
            "or give it hooks in PyTorch, before converting"
        )

    forward = register_forward_hook = register_forward_pre_hook = _refuse
    register_full_backward_hook = register_full_backward_pre_hook = _refuse


class Container(Part):
    """For a `Sequential`, a `ModuleList` or a `ModuleDict`."""

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules if self._kind == "ModuleDict" else self._modules.values())

    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, str):
            return self._modules[key]
        found: Any = list(self._modules.values())[key]
        return nn.ModuleList(found) if isinstance(key, slice) else found


def _mirror(original: Any, copy: nn.Module, made: dict[int, Any]) -> None:
    """Give `copy` the state and the modules of `original`. What is shared there is shared here."""

    def once(thing: Any, make: Callable[[Any], Any]) -> Any:
        if thing is not None and id(thing) not in made:
            made[id(thing)] = make(thing)
        return made.get(id(thing))

    def part(module: Any) -> Part:
        is_container = isinstance(module, torch.nn.Sequential | torch.nn.ModuleList)
        if isinstance(module, torch.nn.ModuleDict):
            own: Part = Container("ModuleDict")
        else:
            own = (Container if is_container else Part)(type(module).__name__)
        _mirror(module, own, made)
        return own

    copy.training = original.training
    for name, x in original._parameters.items():
        copy.register_parameter(name, once(x, lambda x: nn.Parameter(copied(x), x.requires_grad)))
    for name, x in original._buffers.items():
        is_saved = name not in original._non_persistent_buffers_set
        copy.register_buffer(name, once(x, copied), is_saved)
    for name, child in original._modules.items():
        copy.add_module(name, once(child, part))


class Converted(nn.Module):
    """The whole model. Its own attributes are private, so none can clash with a layer's name."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        _mirror(original, self, {})
        if odd := sorted(original.state_dict().keys() ^ self.state_dict().keys()):
            raise NotImplementedError(
                f"the state_dict of {type(original).__name__} is not just its parameters and "
                f"buffers: it differs in {odd}; remove its hooks or extra state"
            )
        self._tracer = Tracer(original)
        self._structure = _structure(self, self._state())

    def extra_repr(self) -> str:
        return self._tracer.name

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module, own in zip(self.modules(), self._tracer.modes(mode), strict=False):
            module.training = own
        return self

    def _state(self) -> dict[str, Tensor]:
        members = self.named_parameters(remove_duplicate=False)
        return dict([*members, *self.named_buffers(remove_duplicate=False)])

    def _signature(
        self, args: Any, kwargs: Any, state: dict[str, Tensor]
    ) -> tuple[Signature, list[Tensor]]:
        """A call's signature, and the tensors among its arguments."""
        inputs: list[Any] = []
        arguments = outline_of((args, kwargs), (Tensor, np.ndarray), inputs)
        first = next(iter(state.values()), None)
        weight = first if first is not None and first.is_floating_point() else None
        for n, x in enumerate(inputs):
            if isinstance(x, np.ndarray):
                x = factories.tensor(x, device=None if first is None else first.device)
            inputs[n] = for_weight(x, weight)
        operands = thread.precision.operands
        signature = Signature(
            arguments,
            tuple((tuple(x.shape), x.dtype) for x in inputs),
            tuple(x.dtype for x in {id(x): x for x in state.values()}.values()),
            tuple(each.training for each in self.modules()),
            operands if operands in (DType.bfloat16, DType.float16) else None,
        )
        return signature, inputs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        state = self._state()
        if (structure := _structure(self, state)) != self._structure:
            changed = min(name for name, _ in structure ^ self._structure)
            raise RuntimeError(
                f"{changed!r} has been replaced since {self._tracer.name} was converted; change "
                "the model in PyTorch and convert it again, or wrap it in a module of your own"
            )
        signature, inputs = self._signature(args, kwargs, state)
        graph, sources, results = self._tracer.trace(signature)
        device = next((x.device for x in (*state.values(), *inputs)), "cpu")
        given = [
            x(device) if isinstance(x, Constant) else state[x] if isinstance(x, str) else inputs[x]
            for x in sources
        ]
        return filled(results, graph.run(device, given))


def _structure(model: nn.Module, state: dict[str, Tensor]) -> frozenset[tuple[str, object]]:
    """What the traces take for granted: the layers, and the shapes and ties of their state."""
    layers = list(model.named_modules(remove_duplicate=False))[1:]
    kinds = [(name, isinstance(each, Part) and each._kind) for name, each in layers]
    ties = {id(x): name for name, x in state.items()}
    return frozenset([*kinds, *((name, (*x.shape, ties[id(x)])) for name, x in state.items())])


def converted(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Converted:
    """Convert, and trace the example in both modes, to report all unsupported operations now."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    model, tensors = Converted(module), list[Any]()
    arguments = outline_of((args, kwargs), (torch.Tensor, Tensor, np.ndarray), tensors)
    ours = [copied(x) if isinstance(x, torch.Tensor) else x for x in tensors]
    args, kwargs = filled(arguments, ours)
    signature, _ = model._signature(args, kwargs, model._state())
    other = signature._replace(modes=model._tracer.modes(not module.training))
    model._tracer.trace(signature, other)
    return model
