"""Prints a kernel as C. A dialect fills in the few things that OpenCL and CUDA spell differently.

Arithmetic is printed lane by lane, since GPUs are scalar machines. Vectors appear only in memory
accesses, which are as wide as their alignment allows.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from tilegrad._graph.dtypes import HALVES, DType
from tilegrad._lang import ir
from tilegrad._lang.ir import Buffer, Register, Type

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"},
    **{"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
_TEMPLATES = {
    "neg": "-{0}",
    "read": "{0}",
    "select": "{0} ? {1} : {2}",
    "quotient": "(uint){0} / {1}",
    "remainder": "(uint){0} % {1}",
    "abs": "fabs({0})",
    "exp2": "exp2({0})",
    "floor": "floor({0})",
    "sqrt": "sqrt({0})",
    "fma": "fma({0}, {1}, {2})",
    "maximum": "maximum({0}, {1})",
    "multiply_high": "mul_hi({0}, {1})",
    "bfloat16": "as_float(pack_bfloat16(0.0f, {0}))",
    "float16": "from_float16(pack_float16({0}, 0.0f))",
}
_TYPES = {
    Type.BOOL: "bool",
    Type.I32: "int",
    Type.U32: "uint",
    Type.I64: "int64",
    Type.F32: "float",
    Type.F64: "double",
    Type.INDEX: "int",
}
ELEMENTS = {
    DType.bool: "uchar",
    DType.uint8: "uchar",
    DType.int32: "int",
    DType.int64: "int64",
    DType.float16: "ushort",
    DType.bfloat16: "ushort",
    DType.float32: "float",
    DType.float64: "double",
}


class CPrinter(ABC):
    """The dialect's prelude supplies OpenCL's names, `int64`, `maximum` and 16-bit conversions."""

    prelude: ClassVar[str]
    barrier: ClassVar[str]

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.depth = 1
        self.counts: Counter[str] = Counter()
        self.lanes: dict[Register, list[str]] = {kernel.group: ["group"], kernel.thread: ["thread"]}
        self.counts.update(["group", "thread"])
        self.names = {each: self.fresh(each.name) for each in (*kernel.buffers, *kernel.locals)}

    @abstractmethod
    def opening(self) -> Iterator[str]:
        """The signature, and statements that define `group`, `thread` and every buffer."""

    @abstractmethod
    def pointer(self, buffer: Buffer, element: str) -> str:
        """The type of a pointer to `element` in `buffer`'s memory."""

    @abstractmethod
    def vector(self, kind: str, parts: Sequence[str]) -> str: ...

    def assembly(self, statement: ir.Assembly) -> None:
        raise NotImplementedError("portable kernels hold no assembly")

    def prefetch(self, statement: ir.Prefetch) -> None:
        raise NotImplementedError("portable kernels do not prefetch")

    def source(self) -> str:
        opening = list(self.opening())
        self.block(self.kernel.body)
        return "\n".join([self.prelude, *opening, *self.lines, "}", ""])

    def fresh(self, name: str) -> str:
        self.counts[name] += 1
        return f"{name}{self.counts[name]}" if self.counts[name] > 1 or len(name) == 1 else name

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def nested(self, opening: str, body: list[ir.Statement]) -> None:
        self.line(opening + " {")
        self.depth += 1
        self.block(body)
        self.depth -= 1
        self.line("}")

    def read(self, register: Register) -> list[str]:
        return self.lanes[register] if register.constant is None else [_literal(register)]

    def scalar(self, register: Register) -> str:
        return self.read(register)[0]

    def name(self, register: Register) -> list[str]:
        stem = self.fresh(register.name or "v")
        names = [stem] if register.lanes == 1 else [f"{stem}_{n}" for n in range(register.lanes)]
        self.lanes[register] = names
        return names

    def define(self, register: Register, values: Sequence[str], qualifier: str = "const ") -> None:
        pairs = (f"{n} = {value}" for n, value in zip(self.name(register), values, strict=True))
        self.line(f"{qualifier}{_TYPES[register.type]} {', '.join(pairs)};")

    def declare(self, register: Register) -> None:
        self.line(f"{_TYPES[register.type]} {', '.join(self.name(register))};")

    def block(self, body: list[ir.Statement]) -> None:
        for statement in body:
            match statement:
                case ir.Compute():
                    self.compute(statement)
                case ir.Load():
                    self.load(statement)
                case ir.Store():
                    self.store(statement)
                case ir.Assign(variable, value, True):
                    self.define(variable, self.read(value), qualifier="")
                case ir.Assign(variable, value):
                    pairs = zip(self.read(variable), self.read(value), strict=True)
                    self.line(" ".join(f"{name} = {each};" for name, each in pairs))
                case ir.Loop(counter, start, stop, step, unroll, inner):
                    (i,), first, last = self.name(counter), self.scalar(start), self.scalar(stop)
                    if unroll:
                        self.line(f"#pragma unroll {unroll}")
                    self.nested(f"for (int {i} = {first}; {i} < {last}; {i} += {step})", inner)
                case ir.Branch(condition, inner, otherwise):
                    self.nested(f"if ({self.scalar(condition)})", inner)
                    if otherwise:
                        self.nested("else", otherwise)
                case ir.Barrier():
                    self.line(self.barrier)
                case ir.Comment(text):
                    self.line(f"// {text}")
                case ir.Prefetch():
                    self.prefetch(statement)
                case ir.Assembly():
                    self.assembly(statement)

    def compute(self, statement: ir.Compute) -> None:
        result, op = statement.result, statement.op
        operands = [self.read(each) for each in statement.operands]
        if op in ("splat", "pack", "shuffle"):  # Lanes are names, so moving them is free.
            lanes = [name for operand in operands for name in operand]
            chosen = statement.detail or [n % len(lanes) for n in range(result.lanes)]
            self.lanes[result] = [lanes[n] for n in chosen]
            return
        template = self.template(statement)
        by_lane = ([each[n % len(each)] for each in operands] for n in range(result.lanes))
        self.define(result, [template.format(*each) for each in by_lane])

    def template(self, statement: ir.Compute) -> str:
        """The expression for one lane, with {0}, {1} and so on for its operands."""
        op, kind = statement.op, _TYPES[statement.result.type]
        if op == "convert":
            return f"({kind}){{0}}"
        if op == "library":
            return f"{statement.detail}({', '.join(['{0}', '{1}'][: len(statement.operands)])})"
        if op == "reinterpret":
            return f"as_{kind}({{0}})"
        return _TEMPLATES.get(op) or f"{{0}} {_INFIX[op]} {{1}}"

    def accesses(
        self, statement: ir.Load | ir.Store, lanes: int
    ) -> Iterator[tuple[int, int, str, str]]:
        """(first lane, lanes, C type, lvalue) of each access, of up to 16 bytes, that is needed."""
        buffer = statement.buffer
        size, base = buffer.dtype.itemsize, self.names[buffer]
        width = 1 if size == 8 else math.gcd(lanes, statement.alignment, 16 // size)
        if width * size < 4:
            width = 1
        for first in range(0, lanes, width):
            offset = self.scalar(statement.offset) + (f" + {first}" if first else "")
            if width == 1:
                yield first, 1, ELEMENTS[buffer.dtype], f"{base}[{offset}]"
                continue
            words = width * size // 4
            kind = (ELEMENTS[buffer.dtype] if size == 4 else "uint") + str(words) * (words > 1)
            yield first, width, kind, f"*({self.pointer(buffer, kind)})({base} + ({offset}))"

    def load(self, statement: ir.Load) -> None:
        dtype = statement.buffer.dtype
        lanes: list[str] = []
        for _, width, kind, place in self.accesses(statement, statement.result.lanes):
            count = max(1, width * dtype.itemsize // 4) if width > 1 else 1
            if statement.guard is not None:
                zero = self.vector(kind, ["0"] * count) if count > 1 else "0"
                place = f"{self.scalar(statement.guard)} ? {place} : {zero}"
            name = self.fresh("t")
            self.line(f"const {kind} {name} = {place};")
            words = [f"{name}.{part}" for part in "xyzw"[:count]] if count > 1 else [name]
            lanes += [lane for word in words for lane in _unpack(word, dtype, width // count)]
        if dtype.itemsize >= 4:
            self.lanes[statement.result] = lanes
        else:
            self.define(statement.result, lanes)

    def store(self, statement: ir.Store) -> None:
        dtype, lanes = statement.buffer.dtype, self.read(statement.value)
        for first, width, kind, place in self.accesses(statement, len(lanes)):
            each = min(width, max(1, 4 // dtype.itemsize))
            words = [_pack(lanes[n : n + each], dtype) for n in range(first, first + width, each)]
            self.line(f"{place} = {self.vector(kind, words) if len(words) > 1 else words[0]};")


def _unpack(word: str, dtype: DType, count: int) -> list[str]:
    if dtype is DType.bfloat16:
        return [f"as_float((uint){word} << 16)", f"as_float({word} & 0xffff0000u)"][:count]
    if dtype is DType.float16:
        return [f"from_float16({word})", f"from_float16({word} >> 16)"][:count]
    bits = 8 * dtype.itemsize
    parts = (f"({word} >> {bits * n} & {2**bits - 1})" for n in range(count))
    return [word] if count == 1 else list(parts)


def _pack(lanes: Sequence[str], dtype: DType) -> str:
    if dtype in HALVES:
        return f"pack_{dtype.value}({lanes[0]}, {lanes[1] if len(lanes) > 1 else '0.0f'})"
    if len(lanes) == 1:
        return lanes[0]
    element, bits = ELEMENTS[dtype], 8 * dtype.itemsize
    return " | ".join(f"(uint)({element}){lane} << {bits * n}" for n, lane in enumerate(lanes))


def _literal(register: Register) -> str:
    number = register.constant
    if register.type is Type.F32:
        with np.errstate(over="ignore"):
            single = np.float32(number)
        if not np.isfinite(single):
            return f"as_float({int(single.view(np.uint32)):#x}u)"
        text = f"{single!s}f"
    elif register.type is Type.F64:
        special = Register(Type.F32, constant=number)
        text = repr(number) if math.isfinite(number) else f"(double){_literal(special)}"
    elif register.type is Type.U32:
        text = f"{number % 2**32}u"
    elif register.type is Type.I64:
        text = f"(int64){number % 2**64}ul"
    else:
        text = f"{number + 1} - 1" if number == -(2**31) else str(number)
    return f"({text})" if text[0] in "-(" else text
