"""Prints a library's own two C files: its header, and the tables of runtime/model.h."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilegrad._errors import InputError, in_mib
from tilegrad._graph import dtypes, ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Shape
from tilegrad.native import _c_text as c
from tilegrad.native._capture import StaticBuffer
from tilegrad.native._launches import LaunchRow, LaunchTable, task_symbol
from tilegrad.native._memory import Address, MemoryMap, PlacedFunction
from tilegrad.native._signature import TensorSpec
from tilegrad.native._state import State
from tilegrad.native._targets import Platform

MOST_AXES = 16
"""TG_MOST_AXES in runtime/model.h."""


@dataclass(frozen=True)
class Library:
    """All that an export prints. `name` is a C identifier, and `notes` go into the header."""

    name: str
    platform: Platform
    memory: MemoryMap
    state: State
    notes: Iterable[str] = ()


def _declaration(spec: TensorSpec) -> str:
    return f"{spec.name}: {spec.dtype.value} {list(spec.shape)}"


def header(library: Library) -> str:
    name, platform, state = library.name, library.platform, library.state
    lines = [
        f"Exported by tilegrad for the target {platform.name}, with kernels for {platform.device}.",
        f"Its tensors take {in_mib(sum(library.memory.blocks))}.",
        *library.notes,
    ]
    for function in (each.function for each in library.memory.functions):
        lines += ["", f'"{function.name}"']
        lines += [f"    in   {_declaration(spec)}" for spec, _ in function.inputs]
        lines += [f"    out  {_declaration(spec)}" for spec in function.outputs]
    if parts := [x for x in state.parts if any(each.part == x for each in state.variables)]:
        lines += ["", f"The state file holds {', '.join(parts)}."]
    lines += [f"Learning rate {number} is {group}." for number, group in enumerate(state.groups)]
    comment = "\n".join(f" * {c.commented(line)}".rstrip() for line in lines)
    return f"""\
/*{comment[2:]}
 */
#ifndef {name}_H
#define {name}_H

#include "runtime/tilegrad.h"

#ifdef __cplusplus
extern "C" {{
#endif

extern const tg_model {name};

#ifdef __cplusplus
}}
#endif

#endif
"""


def _dtype(dtype: DType) -> str:
    return f"TG_{dtype.value.upper()}"


def _range(positions: range) -> str:
    return c.braced([positions.start, len(positions)])


def _tensor(name: str, shape: Shape, dtype: DType) -> str:
    nbytes = math.prod(shape) * dtype.itemsize
    fields = c.string(name), _dtype(dtype), len(shape), c.inline_array("size_t", shape), nbytes
    return c.braced(fields)


def _layout(address: Address, shape: Shape, order: Shape) -> str:
    long = [axis for axis in order if shape[axis] > 1]
    strides = () if long == sorted(long) else ops.dense_strides(shape, order)
    if len(strides) > MOST_AXES:
        raise InputError(f"C takes tensors of up to {MOST_AXES} axes, not {list(shape)}")
    return c.braced([c.braced(address), c.inline_array("size_t", strides)])


def _launch(launch: LaunchRow) -> str:
    groups = len(launch.groups), launch.groups.start
    fields = launch.kernel, _range(launch.places), *groups, launch.threads, launch.memories
    return f"{c.braced(fields)} /* {c.commented(launch.name)} */"


def _struct(fields: dict[str, object], indent: str = "") -> str:
    lines = "".join(f"{indent}    .{name} = {value},\n" for name, value in fields.items())
    return f"{{\n{lines}{indent}}}"


class Tables:
    """Prints the C file as `source`. `kernels` are the sources in its table of kernels."""

    def __init__(self, library: Library) -> None:
        self._library, self._launches = library, LaunchTable(library.platform.target)
        self._definitions = [
            "/* Written by tilegrad. runtime/model.h explains these tables. */\n"
            f'#include "{library.name}.h"',
            '#include "runtime/backend.h"\n#include "runtime/version.h"',
        ]
        model = _struct(self._model())
        self.kernels = list(self._launches.kernels)
        self.source = "\n\n".join(
            [*self._definitions, f"const tg_model {library.name} = {model};\n"]
        )

    def _array(self, kind: str, name: str, rows: Iterable[object]) -> tuple[int, str]:
        """Defines an array, and returns its length and its address."""
        lines = [f"    {row},\n" for row in rows]
        if lines:
            self._definitions.append(f"static {kind} const {name}[] = {{\n{''.join(lines)}}};")
        return len(lines), name if lines else "NULL"

    def _model(self) -> dict[str, object]:
        platform, memory, state = self._library.platform, self._library.memory, self._library.state
        launches, machine = self._launches, platform.target.machine
        functions = [self._function(*each) for each in enumerate(memory.functions)]
        parts = (c.braced([c.string(x), str(free).lower()]) for x, free in state.parts.items())
        tables: dict[tuple[str, str, str], Iterable[object]] = {
            ("block_count", "block_bytes", "size_t"): memory.blocks,
            ("kernel_count", "kernels", "tg_kernel"): self._kernels(),
            ("place_count", "places", "tg_place"): map(c.braced, launches.places),
            ("launch_count", "launches", "tg_launch"): map(_launch, launches.launches),
            ("function_count", "functions", "tg_function"): functions,
            ("part_count", "parts", "tg_part"): parts,
            ("variable_count", "variables", "tg_variable"): self._variables(),
            ("constant_count", "constants", "tg_constant"): self._constants(),
            ("rate_term_count", "rate_terms", "tg_rate_term"): self._rate_terms(),
        }
        fields: dict[str, object] = {
            "version": "TG_VERSION",
            "backend": f"&tg_{platform.device}_backend",
        }
        if platform.instructions:
            fields["missing_feature"] = self._feature_test()
            fields |= {"cores": machine.units, "scratch_bytes": launches.scratch_bytes}
        else:
            fields["needs_gpu"] = str(not machine.emulated).lower()
        for (count, name, kind), rows in tables.items():
            fields[count], fields[name] = self._array(kind, name, rows)
        random = [c.braced(memory.persistent[state.random])] if state.random else []
        return fields | {
            "group_count": len(state.groups),
            "random": c.inline_array("tg_place", random),
            "implied_prefix": c.string(state.implied_prefix),
            "state_header": c.string(state.header),
        }

    def _feature_test(self) -> str:
        if not (features := self._library.platform.x86_features):
            return "NULL"
        tests = "".join(
            f'    if (!__builtin_cpu_supports("{x}")) return "{x}";\n' for x in features
        )
        self._definitions.append(
            "static const char *missing_feature(void) {\n"
            f"    __builtin_cpu_init();\n{tests}    return NULL;\n}}"
        )
        return "missing_feature"

    def _kernels(self) -> list[str]:
        library, sources = self._library, self._launches.kernels
        if library.platform.instructions is None:
            return [f"{{.source =\n        {c.string(source)}}}" for source in sources]
        processor = library.platform.instructions.triple.partition("-")[0]
        symbols = [task_symbol(library.name, number) for number in sources.values()]
        self._definitions += [
            f"#ifndef __{processor}__\n"
            f'#error "the kernels are for {processor}; use a compiler for that, or export again"\n'
            "#endif",
            "\n".join(f"extern tg_task {symbol};" for symbol in symbols),
        ]
        return [f"{{.task = {symbol}}}" for symbol in symbols]

    def _function(self, number: int, placed: PlacedFunction) -> str:
        function, program, slots = placed.function, placed.program, placed.slots
        results = [(slots[program.inputs + n], program.results[n]) for n in program.outputs]
        pairs = zip(function.inputs, placed.inputs, strict=True)
        sides = {
            "inputs": [(spec, address, buffer.order) for (spec, buffer), address in pairs],
            "outputs": [
                (spec, address, result.order)
                for spec, (address, result) in zip(function.outputs, results, strict=False)
            ],
        }
        signature: list[object] = [c.string(function.name)]
        fields: dict[str, object] = {}
        for side, rows in sides.items():
            tensors = (_tensor(spec.name, spec.shape, spec.dtype) for spec, _, _ in rows)
            signature += self._array("tg_tensor", f"{side}_{number}", tensors)
            layouts = (_layout(address, spec.shape, order) for spec, address, order in rows)
            _, fields[side] = self._array("tg_layout", f"{side}_{number}_layouts", layouts)
        fields["folding"] = _range(self._launches.add(program.constant_folding, slots))
        fields["launches"] = _range(self._launches.add(program.steps, slots))
        if function.checks:
            checks = self._array("const char *", f"checks_{number}", map(c.string, function.checks))
            fields["check_count"], fields["checks"] = checks
            fields["failed_check"] = c.braced(results[-1][0])
        return _struct({"signature": c.braced(signature), **fields}, "    ")

    def _variables(self) -> Iterator[str]:
        state, addresses = self._library.state, self._library.memory.persistent
        for each in state.variables:
            buffer, part = each.buffer, list(state.parts).index(each.part)
            tensor = _tensor(each.name, buffer.shape, buffer.dtype)
            layout = _layout(addresses[buffer], buffer.shape, buffer.order)
            yield f"{{{tensor},\n     {layout}, {part}, {c.braced(each.initial)}}}"

    def _constants(self) -> Iterator[str]:
        """The rows for persistent buffers that are in no state file."""
        state = self._library.state
        saved = {each.buffer for each in state.variables}
        for number, (buffer, address) in enumerate(self._library.memory.persistent.items()):
            if buffer not in saved and buffer.nbytes:
                name, data = "NULL", self._packed(buffer)
                if data.strip(b"\0"):
                    self._definitions.append(c.byte_array(name := f"constant_{number}", data))
                yield c.braced([c.braced(address), buffer.nbytes, name])

    def _packed(self, buffer: StaticBuffer) -> bytes:
        if (values := self._library.state.constants.get(buffer, buffer.values)) is None:
            return b""
        return values.astype(dtypes.to_numpy(buffer.dtype)).transpose(buffer.order).tobytes()

    def _rate_terms(self) -> Iterator[str]:
        for term in self._library.state.rate_terms:
            vector = c.braced(self._library.memory.persistent[term.vector])
            line = c.double(term.base), c.double(term.slope)
            yield c.braced([term.group, vector, term.position, _dtype(term.vector.dtype), *line])
