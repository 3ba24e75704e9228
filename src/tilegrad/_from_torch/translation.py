"""From one of `torch.export`'s graphs to one of ours."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch

from tilegrad._from_torch.graph import DEVICE, Call, Graph, Slot, within
from tilegrad._from_torch.operators import function_for
from tilegrad._graph.dtypes import DType
from tilegrad._tensor.modes import autocast, set_grad_enabled

DTYPES = {getattr(torch, each.value): each for each in DType}
_HINTS = "device", "layout", "memory_format", "non_blocking", "pin_memory"
_EXPORT_CHECKS = "_assert_tensor_metadata", "_assert_scalar", "sym_constrain_range_for_size"
"""Checks that `torch.export` adds, of what it saw while it traced."""


def _place(node: Any) -> str:
    """The dotted name of the layer that made it, without that of the module around the model."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1]).partition(".")[2] if paths else ""


class Translator:
    """`unsupported` collects what it lacks, from all the graphs that it is given."""

    def __init__(self) -> None:
        self.unsupported: set[str] = set()

    def graph(self, module: Any) -> Graph:
        nodes = list(module.graph.nodes)
        known = {x: Slot(n) for n, x in enumerate(x for x in nodes if x.op == "placeholder")}
        given: dict[Any, Any] = dict(known)
        calls: list[Call] = []
        for node in nodes:
            if node.op == "get_attr":
                given[node] = self.graph(getattr(module, node.target))
            elif node.op == "call_function" and (call := self._call(node, given)):
                given[node] = Slot(len(known) + len(calls))
                calls.append(call)
        return Graph(len(known), calls, self._argument(nodes[-1].args[0], given))

    def _argument(self, value: Any, given: dict[Any, Any]) -> Any:
        if isinstance(value, torch.fx.Node):
            return given.get(value)
        if isinstance(value, list | tuple):
            return [self._argument(each, given) for each in value]
        if isinstance(value, torch.dtype):
            if value not in DTYPES:
                self.unsupported.add(f"the type {value}")
            return DTYPES.get(value)
        return DEVICE if isinstance(value, torch.device) else value

    def _call(self, node: Any, given: dict[Any, Any]) -> Call | None:
        args, target = self._argument(node.args, given), node.target
        kwargs = {k: self._argument(x, given) for k, x in node.kwargs.items() if k not in _HINTS}
        name, _, overload = target.__name__.partition(".")
        function: Callable[..., Any] | None = None
        if name in _EXPORT_CHECKS:
            return None
        if target is operator.getitem:
            function = target
        elif name == "wrap_with_set_grad_enabled":
            mode: Any = functools.partial(set_grad_enabled, args[0])
            function, args = within, [mode, args[1], DEVICE, *args[2:]]
        elif name == "wrap_with_autocast":
            mode = functools.partial(autocast, *args[:3])
            function, args = within, [mode, args[4], DEVICE, *args[5:]]
        elif getattr(target, "namespace", None) == "aten":
            function = function_for(name, overload)
        elif not isinstance(node.meta.get("val"), torch.Tensor | list | tuple):
            return None  # Arithmetic on the result of `item`, which is itself reported.
        if function is None:
            self.unsupported.add(f"{getattr(target, 'namespace', 'torch')}.{name}")
            return None
        signature = inspect.signature(function)
        device = signature.parameters.get("device")
        if device and device.kind is device.KEYWORD_ONLY and device.default is device.empty:
            kwargs["device"] = DEVICE
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            self.unsupported.add(f"{target} with {self._unsupported_argument(node, signature)}")
        result = node.meta.get("val")
        is_known = isinstance(result, torch.Tensor) and all(type(n) is int for n in result.shape)
        if isinstance(result, torch.Tensor) and not is_known:
            self.unsupported.add(f"aten.{name} with a shape that depends on values")
        shape = tuple(result.shape) if is_known else None
        return Call(name, function, args, kwargs, shape, _place(node))

    def _unsupported_argument(self, node: Any, signature: inspect.Signature) -> str:
        """The name of the argument that the call's function does not take."""
        named = [x for x in node.kwargs if x not in _HINTS and x not in signature.parameters]
        return str(named[0] if named else node.target._schema.arguments[len(node.args) - 1].name)
