"""A model's graph: checked when it is read, and then run step by step."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import checker, inliner

from tilegrad._errors import InputError
from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array
from tilegrad._graph.node import Node, cast, detach
from tilegrad._runtime import effects
from tilegrad._tensor.devices import home
from tilegrad._tensor.recording import record_on
from tilegrad._tensor.tensor import Tensor, assign, checked_tensor, record_many
from tilegrad._trace.purity import Immutable
from tilegrad.onnx import _file
from tilegrad.onnx._scope import Scope, Statistic, Unknown
from tilegrad.onnx._step import STANDARD_DOMAINS, Step, unsupported
from tilegrad.onnx._types import array_of, type_of

OLDEST_OPSET = 7
_FAULTS = ValueError, TypeError, LookupError, ArithmeticError
"""What a wrong file or a wrong input can cause."""


def _is_outdated(operator: str, opset: int) -> bool:
    if opset >= OLDEST_OPSET or not onnx.defs.has(operator, OLDEST_OPSET):
        return False
    return onnx.defs.get_schema(operator, OLDEST_OPSET).since_version > opset


def _checked_opset(model: onnx.ModelProto) -> int:
    """Its version, once all its operators are known to be there."""
    nodes = model.graph.node
    if missing := sorted({each for node in nodes for each in unsupported(node)}):
        raise ValueError(
            f"tilegrad lacks these operators: {', '.join(missing)}; export it without them"
        )
    versions = [each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS]
    if not versions or not model.graph.output:
        raise ValueError("it is cut short or not an ONNX model; download or export it again")
    opset: int = versions[0]
    if any(_is_outdated(node.op_type, opset) for node in nodes):
        raise ValueError(
            f"it has opset {opset}, and the oldest supported is {OLDEST_OPSET}; "
            "upgrade it with onnx.version_converter"
        )
    return opset


class _Pass(NamedTuple):
    """One run through the steps. `read` are values that shapes depend on, by name.

    The batch norms of the `fixed` statistics do not train. A pass that `probes` only finds a value
    to be read, and stops there.
    """

    training: bool | None
    state: tuple[str, ...]
    wanted: tuple[str, ...]
    fixed: tuple[str, ...]
    read: tuple[tuple[str, bytes], ...] = ()
    probes: bool = False


class Program(Immutable):
    """`types` and `shapes` are the inputs', with None for a free size.

    `arrays` are the initializers, and `varying` names all that follows from the inputs' values.
    """

    def __init__(self, model: onnx.ModelProto, origin: str, folder: Path | None) -> None:
        """`model` gains its external data."""
        self.origin = origin
        try:
            self._read(inliner.inline_local_functions(model) if model.functions else model, folder)
        except (*_FAULTS, checker.ValidationError) as error:
            raise InputError(f"cannot load {origin}: {' '.join(str(error).split())}") from error

    def _read(self, model: onnx.ModelProto, folder: Path | None) -> None:
        graph, self.opset = model.graph, _checked_opset(model)
        _file.complete(graph, folder)
        context = checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": self.opset}
        for node in graph.node:
            node.domain = ""
            checker.check_node(node, context)
        self.arrays: dict[str, Array] = {x.name: array_of(x) for x in graph.initializer}
        inputs = {x.name: x.type.tensor_type for x in graph.input if x.name not in self.arrays}
        self.types = {name: type_of(x.elem_type) for name, x in inputs.items()}
        self.shapes = {
            name: tuple(size.dim_value if size.dim_value > 0 else None for size in x.shape.dim)
            for name, x in inputs.items()
        }
        self.steps = [Step.of(node) for node in graph.node]
        self.outputs = [each.name for each in graph.output]
        self._check_names()
        self.varying = set(inputs)
        for step in self.steps:
            if self.varying.intersection(step.sources):
                self.varying.update(step.outputs)

    def _check_names(self) -> None:
        defined = {"", *self.arrays, *self.types}
        for needed, made in *((x.inputs, x.outputs) for x in self.steps), (self.outputs, ()):
            if unknown := [name for name in needed if name not in defined]:
                raise ValueError(f"{unknown[0]!r} is used before it is computed; export it again")
            defined.update(made)

    def settings(self) -> set[str]:
        """The values that shapes, scales and the like are worked out from."""
        found: set[str] = set()
        for step in reversed(self.steps):
            found |= step.taken_as(list)
            if found.intersection(step.outputs) - self.varying:
                found.update(step.sources)
        return found

    def _named(self, inputs: Sequence[Node]) -> dict[str, Node]:
        """Each in the type that the file declares, except that floats keep their width."""
        if len(inputs) != len(self.types):
            raise TypeError(f"{self.origin} takes {list(self.types)}, not {len(inputs)} inputs")
        given = {}
        for (name, dtype), x in zip(self.types.items(), inputs, strict=True):
            if x.dtype.is_floating_point and not dtype.is_floating_point:
                raise InputError(
                    f"{self.origin} takes {name!r} as {dtype.value}, not as floats; "
                    "convert that input, or use a model that takes floats"
                )
            given[name] = x if x.dtype.is_floating_point else cast(x, dtype)
        return given

    def run(
        self,
        inputs: Sequence[Tensor],
        state: Mapping[str, Tensor],
        wanted: Sequence[str],
        *,
        training: bool | None,
        fixed: Sequence[str] = (),
    ) -> list[Tensor]:
        """The values `wanted`, as one recorded operation.

        In training, statistics are updated. Those that are `fixed` are used as they are instead.
        """
        tensors = [*state.values(), *map(checked_tensor, inputs)]
        whole = current = _Pass(training, tuple(state), tuple(wanted), tuple(fixed))
        while True:
            try:
                if tensors:
                    results: list[Any] = record_many(Program._nodes, self, current, *tensors)
                else:
                    results = record_on(Tensor, home(None), Program._nodes, [self, current])
            except Unknown as unknown:
                current = whole._replace(wanted=(unknown.name,), probes=True)
                continue
            if not current.probes:
                break
            value = current.wanted[0], results[0]._values().tobytes()
            whole = current = whole._replace(read=(*whole.read, value))
        *updates, names = results[len(wanted) :]
        assign(*zip(map(state.__getitem__, names), updates, strict=True))
        return results[: len(wanted)]

    def _nodes(self, how: _Pass, *operands: Node) -> list[Any]:
        """The values wanted, the statistics' next values, and those statistics' names."""
        scope, read = Scope(self.opset, how.training), dict(how.read)
        state = dict(zip(how.state, operands, strict=False))
        given = self._named(operands[len(state) :])
        nodes = {name: scope.constant(array) for name, array in self.arrays.items()}
        nodes |= {**given, **state}
        batches = ((*self.shapes[name][:1], *x.shape[:1]) for name, x in given.items())
        rebatching = next(batches, None)
        fixed = set(how.fixed)
        last_use = {name: step for step in self.steps for name in step.inputs}
        for step in self.steps:
            if how.probes and how.wanted[0] in nodes:
                break
            for name in read.keys() & step.inputs:
                array = np.frombuffer(read[name], dtypes.to_numpy(nodes[name].dtype))
                scope.known[nodes[name]] = array.reshape(nodes[name].shape)
            scope.training = how.training and fixed.isdisjoint(step.taken_as(Statistic))
            scope.rebatching = rebatching if self.varying.intersection(step.inputs[:1]) else None
            try:
                nodes.update(zip(step.outputs, step.run(scope, nodes), strict=True))
            except Unknown as unknown:
                unknown.name = next(x for x in step.inputs if nodes.get(x) is unknown.node)
                raise
            except _FAULTS as error:
                shapes = " and ".join(str(list(x.shape)) for x in given.values())
                raise InputError(
                    f"{self.origin} fails on an input of {shapes}: "
                    f"at the {step.operator} that gives {step.outputs[0]!r}, {error}"
                ) from error
            for name in step.inputs:
                if last_use[name] is step and name not in how.wanted:
                    nodes.pop(name, None)
        effects.current().weight = len(self.steps)
        updates = {
            name: detach(scope.updates[x]) for name, x in state.items() if x in scope.updates
        }
        return [*(nodes[name] for name in how.wanted), *updates.values(), tuple(updates)]
