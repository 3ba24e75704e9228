"""Exports a PyTorch module, once for each combination of shapes, types and modes.

Exporting for fixed shapes follows whichever branches the model takes for them, so no size needs to
be declared free, and a batch of one is no special case.
"""

import copy
import itertools
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch

from tilegrad._from_torch.graph import Constant, Graph
from tilegrad._from_torch.nests import Outline, filled, outline_of
from tilegrad._from_torch.translation import DTYPES, Translator
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Shape
from tilegrad._runtime.tape import lock, needs_python
from tilegrad._tensor import factories
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.purity import Immutable

MAX_TRACES = 256


class Signature(NamedTuple):
    """`modes` says which modules train, and `autocast` is the type of products, if it is narrow."""

    arguments: Outline
    inputs: tuple[tuple[Shape, DType], ...]
    state: tuple[DType, ...]
    modes: tuple[bool, ...]
    autocast: DType | None


class Trace(NamedTuple):
    """The graph's inputs are `sources`: state by its name, constants, and arguments by number."""

    graph: Graph
    sources: list[str | Constant | int]
    results: Outline


def copied(tensor: Any) -> Tensor:
    """One of PyTorch's tensors as one of ours, on the CPU."""
    if tensor.is_meta or tensor.layout != torch.strided or tensor.dtype not in DTYPES:
        raise TypeError(
            f"tilegrad cannot copy a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}; "
            "give a model with dense, unquantized weights that have been loaded"
        )
    return factories.from_dlpack(tensor.detach().cpu().contiguous(), copy=True)


def _placeholder(shape: Sequence[int], dtype: DType) -> Any:
    """An uninitialised PyTorch tensor. Its memory is never touched, and so costs nothing."""
    return torch.empty(tuple(shape), dtype=getattr(torch, dtype.value))


def _custom_gradients(results: Iterable[Any]) -> set[str]:
    """The `autograd.Function`s behind `results`, of which export keeps only the forward pass."""
    seen, waiting = set(), [each.grad_fn for each in results]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    own = (x for x in seen if isinstance(x, torch.autograd.function.BackwardCFunction))
    return {f"the autograd.Function {each._forward_cls.__name__}" for each in own}


def _flat_module(model: Any, arguments: Outline, notes: dict[str, Any]) -> Any:
    """`model` as a module that takes and returns only tensors.

    A call stores the results' outline and their unsupported gradients in `notes`.
    """

    class Flat(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> tuple[Any, ...]:
            args, kwargs = filled(arguments, inputs)
            results: list[Any] = []
            returned = self.model(*args, **kwargs)
            notes["results"] = outline_of(returned, torch.Tensor, results, is_result=True)
            notes["unsupported"] = _custom_gradients(results)
            return tuple(results)

    return Flat()


class Tracer(Immutable):
    """It keeps a copy of the module's code and settings, without the weights."""

    def __init__(self, module: Any) -> None:
        self.name = type(module).__name__
        memo: dict[int, Any] = {}
        for x in itertools.chain(module.parameters(), module.buffers()):
            empty = _placeholder(x.shape, DTYPES[x.dtype])
            is_parameter = isinstance(x, torch.nn.Parameter)
            memo[id(x)] = (
                torch.nn.Parameter(empty, x.is_floating_point()) if is_parameter else empty
            )
        for x in (x for each in module.modules() for x in vars(each).values()):
            if isinstance(x, torch.Tensor) and id(x) not in memo:
                memo[id(x)] = x.detach().cpu().clone()
        self._module = copy.deepcopy(module, memo)
        self._traces: OrderedDict[Signature, Trace] = OrderedDict()
        self._modes: dict[bool, tuple[bool, ...]] = {}
        for mode in True, False:
            self._module.train(mode)
            self._modes[mode] = tuple(each.training for each in self._module.modules())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def modes(self, training: bool) -> tuple[bool, ...]:
        """Each module's mode after `train(training)`, which a model may have overridden."""
        return self._modes[training]

    def trace(self, signature: Signature, *others: Signature) -> Trace:
        """The trace for `signature`, exported on first use.

        `others` are exported with it, so that one error lists the unsupported operations of all.
        """
        with lock:
            if signature not in self._traces:
                needs_python("a converted model is traced")
                translator = Translator()
                made = {signature: self._exported(signature, translator)}
                for each in others:
                    try:
                        made[each] = self._exported(each, translator)
                    except RuntimeError:
                        continue  # The example need not suit a mode that may never be used.
                if translator.unsupported:
                    raise NotImplementedError(
                        f"tilegrad lacks what {self.name} uses: "
                        f"{', '.join(sorted(translator.unsupported))}; replace the layers that do"
                    )
                self._traces |= made
                while len(self._traces) > MAX_TRACES:
                    self._traces.popitem(last=False)
            return self._traces[signature]

    def _exported(self, signature: Signature, translator: Translator) -> Trace:
        module = self._module
        module.train(signature.modes[0])  # It may do more than set the modes.
        for each, mode in zip(module.modules(), signature.modes, strict=True):
            each.training = mode
        for x, dtype in zip(
            [*module.parameters(), *module.buffers()], signature.state, strict=True
        ):
            if DTYPES[x.dtype] is not dtype:
                x.data = _placeholder(x.shape, dtype)
        notes: dict[str, Any] = {}
        flat = _flat_module(module, signature.arguments, notes)
        narrow = getattr(torch, (signature.autocast or DType.bfloat16).value)
        try:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.autocast("cpu", narrow, enabled=signature.autocast is not None),
                warnings.catch_warnings(action="ignore"),
            ):
                inputs = tuple(_placeholder(*each) for each in signature.inputs)
                program = torch.export.export(flat, inputs, strict=False)
        except Exception as error:  # The model's own code runs, and may raise anything.
            shapes = " and ".join(f"{dtype.value} {list(x)}" for x, dtype in signature.inputs)
            cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
            raise RuntimeError(
                f"torch.export cannot trace {self.name} for {shapes or 'no tensors'} ({cause}). "
                "The inputs must suit the model, and its Python must not depend on tensors' values"
            ) from error
        translator.unsupported |= notes["unsupported"]
        numbers, sources = itertools.count(), list[str | Constant | int]()
        for spec in program.graph_signature.input_specs:
            if spec.kind.name in ("PARAMETER", "BUFFER"):
                sources.append(spec.target.removeprefix("model."))
            elif spec.kind.name == "CONSTANT_TENSOR":
                sources.append(Constant(copied(program.constants[spec.target])._values().copy()))
            else:
                sources.append(next(numbers))
        return Trace(translator.graph(program.graph_module), sources, notes["results"])
