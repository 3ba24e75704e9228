"""Prints a kernel as LLVM IR, with the entry `void task(ptr buffers, i64 group, ptr scratch)`."""

import itertools
import math
import struct
from collections.abc import Sequence

import numpy as np

from tilegrad._graph.dtypes import DType
from tilegrad._lang import ir
from tilegrad._lang.ir import Register, Type

_TYPES = {
    Type.BOOL: "i1",
    Type.I32: "i32",
    Type.U32: "i32",
    Type.I64: "i64",
    Type.INDEX: "i64",
    Type.F32: "float",
    Type.F64: "double",
}
_ELEMENTS = {
    DType.bool: "i8",
    DType.uint8: "i8",
    DType.float16: "half",
    DType.bfloat16: "i16",
    DType.int32: "i32",
    DType.int64: "i64",
    DType.float32: "float",
    DType.float64: "double",
}
_ON_FLOATS = {
    **{"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"},
    **{"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"},
}
_ON_INTEGERS = {
    **{name: name for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{"div": "sdiv", "quotient": "udiv", "remainder": "urem", "shr": "ashr"},
    **{"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne"},
}
_INTRINSICS = {"abs": "fabs", "floor": "floor", "sqrt": "sqrt", "fma": "fmuladd"}


def _vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _type(register: Register) -> str:
    return _vector(_TYPES[register.type], register.lanes)


def _listed(operands: Sequence[Register]) -> str:
    return ", ".join(map(_type, operands))


def _suffix(register: Register) -> str:
    """Of an intrinsic's name, for floats of this type."""
    return register.type.value if register.lanes == 1 else f"v{register.lanes}{register.type.value}"


def _repeated(element: str, number: int, lanes: int) -> str:
    return str(number) if lanes == 1 else f"splat ({element} {number})"


def _literal(register: Register) -> str:
    if register.type is Type.F32:
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", float(np.float32(register.constant))).hex()
    if register.type is Type.F64:
        return "0x" + struct.pack(">d", register.constant).hex()
    half = 1 << int(_TYPES[register.type][1:]) - 1
    return str((register.constant + half) % (2 * half) - half)


# Tuned for Intel's cores, LLVM hoists loads until a main loop's sums no longer fit in registers.
_ATTRIBUTES = '"min-legal-vector-width"="512" "prefer-vector-width"="512" "tune-cpu"="generic"'


class LlvmPrinter:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self.declarations: set[str] = set()
        self.numbers = itertools.count()
        self.names: dict[Register, str] = {kernel.group: "%group", kernel.thread: "0"}
        buffers = (*kernel.buffers, *kernel.locals)
        self.pointers = {each: self.fresh(each.name) for each in buffers}

    def source(self) -> str:
        kernel, pointers = self.kernel, self.pointers
        self.block(kernel.body)
        if any(each.streamed for each in kernel.written):  # No weaker fence orders such stores.
            self.line("fence seq_cst")
            self.declarations.add("!0 = !{i32 1}")
        parameters = ", ".join(
            [*(f"ptr noalias {each}" for each in pointers.values()), "i64 %group"]
        )
        entry = []
        for number, each in enumerate(kernel.buffers):
            entry.append(f"  %entry{number} = getelementptr ptr, ptr %buffers, i64 {number}")
            entry.append(f"  {pointers[each]} = load ptr, ptr %entry{number}")
        for each in kernel.locals:
            entry.append(
                f"  {pointers[each]} = getelementptr i8, ptr %scratch, i64 {each.local_at}"
            )
        return "\n".join(
            [
                f"define internal void @body({parameters}) noinline nounwind #0 {{",
                *self.allocations,
                *self.lines,
                "  ret void\n}\n",
                "define void @task(ptr %buffers, i64 %group, ptr %scratch) nounwind {",
                *entry,
                f"  call void @body({parameters})",
                "  ret void\n}\n",
                *sorted(self.declarations),
                f"attributes #0 = {{ {_ATTRIBUTES} }}\n",
            ]
        )

    def fresh(self, name: str = "v") -> str:
        return f"%{name or 'v'}.{next(self.numbers)}"

    def line(self, text: str) -> None:
        self.lines.append("  " + text)

    def label(self, name: str) -> None:
        self.lines.append(name[1:] + ":")

    def emit(self, expression: str) -> str:
        name = self.fresh()
        self.line(f"{name} = {expression}")
        return name

    def plain(self, register: Register) -> str:
        return self.names[register] if register.constant is None else _literal(register)

    def typed(self, register: Register) -> str:
        return f"{_type(register)} {self.plain(register)}"

    def block(self, body: list[ir.Statement]) -> None:
        for statement in body:
            match statement:
                case ir.Compute():
                    self.names[statement.result] = self.compute(statement)
                case ir.Load():
                    self.names[statement.result] = self.load(statement)
                case ir.Store():
                    self.store(statement)
                case ir.Assign(variable, value, declares):
                    if declares:
                        self.names[variable] = self.variable(_type(variable), variable.name)
                    self.line(f"store {self.typed(value)}, ptr {self.names[variable]}")
                case ir.Loop():
                    self.loop(statement)
                case ir.Branch():
                    self.branch(statement)
                case ir.Prefetch(buffer, _) if buffer.streamed and buffer in self.kernel.written:
                    pass
                case ir.Prefetch(buffer, offset):
                    self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
                    address = self.address(buffer, offset)
                    self.line(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 2, i32 1)")
                case ir.Comment(text):
                    self.line(f"; {text}")
                case _:
                    raise AssertionError(f"a CPU kernel cannot hold {statement}")

    def variable(self, kind: str, name: str) -> str:
        pointer = self.fresh(name)
        self.allocations.append(f"  {pointer} = alloca {kind}")
        return pointer

    def loop(self, loop: ir.Loop) -> None:
        top, done = self.fresh("loop"), self.fresh("done")
        counter = self.variable("i64", loop.counter.name)
        start, stop = self.plain(loop.start), self.plain(loop.stop)
        self.line(f"store i64 {start}, ptr {counter}")
        self.line(f"br i1 {self.emit(f'icmp slt i64 {start}, {stop}')}, label {top}, label {done}")
        self.label(top)
        self.names[loop.counter] = now = self.emit(f"load i64, ptr {counter}")
        self.block(loop.body)
        after = self.emit(f"add nsw i64 {now}, {loop.step}")
        self.line(f"store i64 {after}, ptr {counter}")
        self.line(f"br i1 {self.emit(f'icmp slt i64 {after}, {stop}')}, label {top}, label {done}")
        self.label(done)

    def branch(self, branch: ir.Branch) -> None:
        then, otherwise, done = self.fresh("then"), self.fresh("else"), self.fresh("done")
        self.line(f"br {self.typed(branch.condition)}, label {then}, label {otherwise}")
        for label, body in (then, branch.body), (otherwise, branch.otherwise):
            self.label(label)
            self.block(body)
            self.line(f"br label {done}")
        self.label(done)

    def address(self, buffer: ir.Buffer, offset: Register) -> str:
        element = _ELEMENTS[buffer.dtype]
        return self.emit(
            f"getelementptr {element}, ptr {self.pointers[buffer]}, {self.typed(offset)}"
        )

    def load(self, load: ir.Load) -> str:
        dtype, lanes = load.buffer.dtype, load.result.lanes
        address, stored = self.address(load.buffer, load.offset), _vector(_ELEMENTS[dtype], lanes)
        if load.guard is not None:  # No branch: a failed guard reads zeros from elsewhere.
            self.declarations.add("@zeros = internal constant [512 x i8] zeroinitializer, align 64")
            address = self.emit(f"select {self.typed(load.guard)}, ptr {address}, ptr @zeros")
        value = self.emit(f"load {stored}, ptr {address}, align {dtype.itemsize}")
        if dtype is DType.bool:
            return self.emit(f"icmp ne {stored} {value}, zeroinitializer")
        if dtype.itemsize >= 4:
            return value
        if dtype is DType.float16:
            return self.emit(f"fpext {stored} {value} to {_type(load.result)}")
        words = _vector("i32", lanes)
        value = self.emit(f"zext {stored} {value} to {words}")
        if dtype is not DType.bfloat16:
            return value
        value = self.emit(f"shl {words} {value}, {_repeated('i32', 16, lanes)}")
        return self.emit(f"bitcast {words} {value} to {_type(load.result)}")

    def store(self, store: ir.Store) -> None:
        dtype, lanes = store.buffer.dtype, store.value.lanes
        stored, value = _vector(_ELEMENTS[dtype], lanes), self.plain(store.value)
        if dtype is DType.bfloat16:
            value = self.emit(
                f"trunc {_vector('i32', lanes)} {self.upper_half(store.value)} to {stored}"
            )
        elif dtype.itemsize < 4:
            change = {DType.bool: "zext", DType.uint8: "trunc", DType.float16: "fptrunc"}[dtype]
            value = self.emit(f"{change} {self.typed(store.value)} to {stored}")
        address = self.address(store.buffer, store.offset)
        whole_lines = math.gcd(lanes, store.alignment) * dtype.itemsize % 64 == 0
        manner = "64, !nontemporal !0" if store.buffer.streamed and whole_lines else dtype.itemsize
        self.line(f"store {stored} {value}, ptr {address}, align {manner}")

    def upper_half(self, x: Register) -> str:
        """The bits of the nearest bfloat16, with ties to even, in the low half of 32."""
        words = _vector("i32", x.lanes)

        def combine(op: str, value: str, number: int) -> str:
            return self.emit(f"{op} {words} {value}, {_repeated('i32', number, x.lanes)}")

        bits = self.emit(f"bitcast {self.typed(x)} to {words}")
        odd = combine("and", combine("lshr", bits, 16), 1)
        rounded = combine(
            "lshr", self.emit(f"add {words} {combine('add', bits, 0x7FFF)}, {odd}"), 16
        )
        nan = self.emit(f"fcmp uno {self.typed(x)}, {self.plain(x)}")
        quiet = _repeated("i32", 0x7FFF, x.lanes)
        return self.emit(
            f"select {_vector('i1', x.lanes)} {nan}, {words} {quiet}, {words} {rounded}"
        )

    def compute(self, statement: ir.Compute) -> str:
        result, op, operands = statement.result, statement.op, statement.operands
        first, kind = operands[0], _type(statement.result)
        if op in ("splat", "pack", "shuffle"):
            return self.move_lanes(statement)
        if op in _INTRINSICS:
            intrinsic = "fma" if statement.detail == "exact" else _INTRINSICS[op]
            name = f"@llvm.{intrinsic}.{_suffix(result)}"
            self.declarations.add(f"declare {kind} {name}({_listed(operands)})")
            return self.emit(f"call {kind} {name}({', '.join(map(self.typed, operands))})")
        match op:
            case "read":
                return self.emit(f"load {kind}, ptr {self.names[first]}")
            case "select":
                return self.emit(f"select {', '.join(map(self.typed, operands))}")
            case "reinterpret":
                return self.emit(f"bitcast {self.typed(first)} to {kind}")
            case "convert":
                return self.convert(first, result)
            case "neg" if result.type.is_float:
                return self.emit(f"fneg {self.typed(first)}")
            case "neg":
                return self.emit(f"sub {kind} zeroinitializer, {self.plain(first)}")
            case "library":
                self.declarations.add(f"declare {kind} @{statement.detail}({_listed(operands)})")
                arguments = ", ".join(map(self.typed, operands))
                return self.emit(f"call {kind} @{statement.detail}({arguments})")
            case "maximum":
                return self.maximum(*operands)
            case "dot_pairs":
                return self.dot_pairs(*operands)
            case "multiply_high":
                return self.multiply_high(*operands)
            case "float16":
                halves = _vector("half", result.lanes)
                rounded = self.emit(f"fptrunc {self.typed(first)} to {halves}")
                return self.emit(f"fpext {halves} {rounded} to {kind}")
            case "bfloat16":
                words, shift = _vector("i32", result.lanes), _repeated("i32", 16, result.lanes)
                bits = self.emit(f"shl {words} {self.upper_half(first)}, {shift}")
                return self.emit(f"bitcast {words} {bits} to {kind}")
        instruction = (_ON_FLOATS if first.type.is_float else _ON_INTEGERS)[op]
        if op == "shr" and first.type is Type.U32:
            instruction = "lshr"
        if op in ("quotient", "remainder"):  # Indices fit in 32 bits, where division is cheaper.
            narrow = _vector("i32", result.lanes)
            a, b = (self.emit(f"trunc {self.typed(each)} to {narrow}") for each in operands)
            return self.emit(
                f"zext {narrow} {self.emit(f'{instruction} {narrow} {a}, {b}')} to {kind}"
            )
        return self.emit(f"{instruction} {self.typed(first)}, {self.plain(operands[1])}")

    def move_lanes(self, statement: ir.Compute) -> str:
        result, operands = statement.result, statement.operands
        kind, first = _type(result), operands[0]
        if statement.op == "pack":
            vector = "poison"
            for lane, each in enumerate(operands):
                vector = self.emit(f"insertelement {kind} {vector}, {self.typed(each)}, i32 {lane}")
            return vector
        if first.lanes == 1:
            if result.lanes == 1:
                return self.plain(first)
            one = self.emit(f"insertelement {kind} poison, {self.typed(first)}, i32 0")
            mask = f"<{result.lanes} x i32> zeroinitializer"
            return self.emit(f"shufflevector {kind} {one}, {kind} poison, {mask}")
        if result.lanes == 1:
            return self.emit(f"extractelement {self.typed(first)}, i32 {statement.detail[0]}")
        mask = ", ".join(f"i32 {lane}" for lane in statement.detail)
        sources = f"{self.typed(first)}, {self.typed(operands[-1])}"
        return self.emit(f"shufflevector {sources}, <{result.lanes} x i32> <{mask}>")

    def convert(self, x: Register, result: Register) -> str:
        old, new = _TYPES[x.type], _TYPES[result.type]
        signed = x.type not in (Type.BOOL, Type.U32)
        if old == new:
            return self.plain(x)
        if x.type.is_float and result.type.is_float:
            change = "fpext" if result.type is Type.F64 else "fptrunc"
            return self.emit(f"{change} {self.typed(x)} to {_type(result)}")
        if x.type.is_float:
            whole = self.emit(f"fptosi {self.typed(x)} to {_type(result)}")
            return self.emit(f"freeze {_type(result)} {whole}")
        if result.type.is_float:
            change = "sitofp" if signed else "uitofp"
        else:
            change = "trunc" if int(new[1:]) < int(old[1:]) else "sext" if signed else "zext"
        return self.emit(f"{change} {self.typed(x)} to {_type(result)}")

    def maximum(self, a: Register, b: Register) -> str:
        mask, kind = _vector("i1", a.lanes), _type(a)
        less = self.emit(f"fcmp olt {self.typed(a)}, {self.plain(b)}")
        larger = self.emit(f"select {mask} {less}, {self.typed(b)}, {self.typed(a)}")
        nan = self.emit(f"fcmp uno {self.typed(b)}, {self.plain(b)}")
        return self.emit(f"select {mask} {nan}, {self.typed(b)}, {kind} {larger}")

    def dot_pairs(self, a: Register, b: Register, total: Register) -> str:
        kind, halves = _type(total), _vector("bfloat", 2 * total.lanes)
        name = f"@llvm.x86.avx512bf16.dpbf16ps.{32 * total.lanes}"
        self.declarations.add(f"declare {kind} {name}({kind}, {halves}, {halves})")
        left, right = (self.emit(f"bitcast {self.typed(each)} to {halves}") for each in (a, b))
        return self.emit(
            f"call {kind} {name}({self.typed(total)}, {halves} {left}, {halves} {right})"
        )

    def multiply_high(self, a: Register, b: Register) -> str:
        wide = _vector("i64", a.lanes)
        left, right = (self.emit(f"zext {self.typed(each)} to {wide}") for each in (a, b))
        product = self.emit(f"mul {wide} {left}, {right}")
        upper = self.emit(f"lshr {wide} {product}, {_repeated('i64', 32, a.lanes)}")
        return self.emit(f"trunc {wide} {upper} to {_type(a)}")
