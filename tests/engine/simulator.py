"""Runs CUDA kernels in NumPy, so that those on `mma.sync` can be checked without a GPU.

A value is an array over (lane, thread), for all of a launch at once. The threads run in lockstep,
so this finds wrong addresses and wrong arithmetic, but no races.
"""

import operator
import re
from dataclasses import replace

import numpy as np

from tilegrad._backends.cuda.target import CudaTarget
from tilegrad._backends.interface import Device, Replay
from tilegrad._graph.dtypes import DType, to_numpy
from tilegrad._lang import ir
from tilegrad._lang.ir import Type

TYPES = {Type.BOOL: bool, Type.I32: "i4", Type.U32: "u4", Type.I64: "i8", Type.INDEX: "i4"}
TYPES |= {Type.F32: "f4", Type.F64: "f8"}
OPERANDS = {"bf16": DType.bfloat16, "f16": DType.float16, "tf32": DType.float32}
FUNCTIONS = {
    **{
        x: getattr(operator, x) for x in ("add", "sub", "mul", "neg", "xor", "lt", "le", "eq", "ne")
    },
    **{x: getattr(np, x) for x in ("abs", "exp2", "floor", "sqrt", "maximum")},
    **{"and": operator.and_, "or": operator.or_, "shl": operator.lshift, "shr": operator.rshift},
    **{"div": operator.truediv, "quotient": operator.floordiv, "remainder": operator.mod},
    **{"select": np.where, "read": np.copy, "convert": np.copy},
    "fma": lambda a, b, c: a.astype(float) * b + c,
    "bfloat16": lambda x: x.astype(to_numpy(DType.bfloat16)),
    "float16": lambda x: x.astype(np.float16),
}


class Launch:
    def __init__(self, kernel, memories):
        self.kernel, self.memories, self.count = kernel, memories, kernel.groups * kernel.threads
        self.group, thread = np.divmod(np.arange(self.count, dtype="i4"), kernel.threads)
        self.values = {kernel.group: self.group[None], kernel.thread: thread[None]}
        self.stride = -(-kernel.local_bytes // 16) * 16
        self.shared = np.full(kernel.groups * self.stride, 255, np.uint8)

    def get(self, register):
        if register.constant is None:
            return self.values[register]
        return np.full((1, self.count), np.array(register.constant).astype(TYPES[register.type]))

    def put(self, register, value, active=None):
        value = np.broadcast_to(value, (register.lanes, self.count)).astype(TYPES[register.type])
        self.values[register] = (
            value if active is None else np.where(active, value, self.get(register))
        )

    def run(self, body, active):
        for statement in body if active.any() else ():
            match statement:
                case ir.Compute(result):
                    self.put(result, self.compute(statement))
                case ir.Load(result, buffer, offset, _, guard):
                    wanted = active & (guard is None or self.get(guard)[0])
                    nbytes = result.lanes * buffer.dtype.itemsize
                    data = self.read((buffer, offset), nbytes, wanted, statement.alignment)
                    self.put(result, data.view(to_numpy(buffer.dtype)).T)
                case ir.Store(value, buffer, offset, alignment):
                    data = self.get(value).T.astype(to_numpy(buffer.dtype), order="C")
                    self.write((buffer, offset), data.view(np.uint8), active, alignment)
                case ir.Assign(variable, value, declares):
                    self.put(variable, self.get(value), None if declares else active)
                case ir.Loop(counter, start, stop, step, _, inner):
                    self.put(counter, self.get(start))
                    while (running := active & (self.get(counter) < self.get(stop))[0]).any():
                        self.run(inner, running)
                        self.put(counter, self.get(counter) + step)
                case ir.Branch(condition, inner, otherwise):
                    taken = self.get(condition)[0]
                    self.run(inner, active & taken)
                    self.run(otherwise, active & ~taken)
                case ir.Barrier():
                    by_group = active.reshape(self.kernel.groups, -1)
                    assert (by_group == by_group[:, :1]).all(), "only some threads reach a barrier"
                case ir.Assembly():
                    self.assembly(statement, active)

    def compute(self, statement):
        operands = [self.get(each) for each in statement.operands]
        match statement.op:
            case "splat" | "pack" | "shuffle":
                return np.concatenate(operands)[list(statement.detail or []) or slice(None)]
            case "reinterpret":
                return operands[0].view(TYPES[statement.result.type])
            case "from_lane":
                return operands[0][:, np.arange(self.count) // 32 * 32 + operands[1][0]]
            case "rounded_pair":
                pair = np.concatenate(operands).T.astype(to_numpy(statement.detail), order="C")
                return pair.view("u4").T
        return FUNCTIONS[statement.op](*operands)

    def places(self, address, nbytes, active, alignment):
        """Without an `alignment`, the access is one instruction, aligned to its size."""
        buffer, start = address[0], self.get(address[1])[0].astype(int) * address[0].dtype.itemsize
        unit = alignment * buffer.dtype.itemsize if alignment else nbytes
        fits = (start >= 0) & (start + nbytes <= buffer.nbytes) & (start % unit == 0)
        assert fits[active].all(), f"{self.kernel.name} has a bad address in {buffer.name}"
        if buffer.local_at is None:
            return self.memories[buffer], start[active, None] + np.arange(nbytes)
        start += self.group * self.stride + buffer.local_at
        return self.shared, start[active, None] + np.arange(nbytes)

    def read(self, address, nbytes, active, alignment=None):
        memory, places = self.places(address, nbytes, active, alignment)
        data = np.zeros((self.count, nbytes), np.uint8)
        data[active] = memory[places]
        return data

    def write(self, address, data, active, alignment=None):
        memory, places = self.places(address, data.shape[1], active, alignment)
        memory[places] = data[active]

    def words(self, register):
        return np.ascontiguousarray(self.get(register).T)

    def assembly(self, statement, active):
        text, inputs = statement.text, statement.inputs
        (result,) = statement.results + statement.updates or [None]
        if text.startswith(("cp.async.ca", "cp.async.cg")):
            nbytes, present = int(text.split(", ")[2]), self.get(inputs[2])[0] > 0
            self.write(inputs[0], self.read(inputs[1], nbytes, active & present), active)
        elif "ld.global.nc" in text:
            wanted = active & self.get(inputs[1])[0]
            self.put(result, self.read(inputs[0], 4 * result.lanes, wanted).view("u4").T, wanted)
        elif text.startswith("st."):
            self.write(inputs[0], self.words(inputs[1]).view(np.uint8), active)
        elif text.startswith("ldmatrix"):
            squares = self.read(inputs[0], 16, active).view("u2").reshape(-1, 4, 8, 8)
            squares = squares.swapaxes(2, 3).copy() if ".trans" in text else squares
            self.put(result, squares.view("u4").reshape(-1, 4, 32).swapaxes(0, 1).reshape(4, -1))
        elif text.startswith("mma.sync"):
            self.multiply(result, *inputs, OPERANDS[re.search(r"col\.f32\.(\w+)", text)[1]], active)
        elif text.startswith("cvt.rna.tf32"):
            self.put(result, self.get(inputs[0]) + 0x1000 & 0xFFFFE000)
        elif text.startswith("shfl"):
            self.put(result, self.get(inputs[0]))
        else:
            assert text.startswith(("cp.async.commit", "cp.async.wait", "bar.warp")), text

    def multiply(self, sums, a, b, dtype, active):
        """A register holds, for 8 rows or columns, 16 bytes of k: 4 in each of four lanes."""

        def squares(register):
            values = self.get(register).copy().view(to_numpy(dtype)).astype(float)
            return values.reshape(register.lanes, self.count // 32, 8, -1)

        left, right = squares(a), np.concatenate(squares(b), axis=2)
        halves = [np.concatenate(left[n::2], axis=2) @ right.swapaxes(1, 2) for n in range(2)]
        added = np.concatenate([each.reshape(self.count, 2).T for each in halves])
        self.put(sums, self.get(sums) + added, active)


class SimulatedTarget(CudaTarget):
    """A kernel's source is its number in `kernels`."""

    def __init__(self, capability, units=3, shared_bytes=101376):
        super().__init__(capability, units, shared_bytes)
        self.kernels = []

    def source(self, kernel, places):
        self.kernels.append(replace(kernel, body=list(kernel.body)))
        return str(len(self.kernels) - 1)


class SimulatedReplay(Replay):
    def __init__(self, steps, target):
        self.steps, self.target, self.bound = steps, target, {}

    def bind(self, slot, memory):
        self.bound[slot] = memory

    def run(self):
        for step in self.steps:
            code, places = self.target.kernels[int(step.source)], step.places
            assert code.local_bytes <= self.target.machine.local_bytes
            memories = [self.bound[places[x].slot][places[x].offset :] for x in step.kernel.buffers]
            launch = Launch(code, dict(zip(code.buffers, memories, strict=True)))
            with np.errstate(all="ignore"):
                launch.run(code.body, np.ones(launch.count, bool))

    def profile(self):
        raise NotImplementedError


class Simulator(Device):
    def __init__(self, *card):
        super().__init__("simulator", SimulatedTarget(*card))

    def driver(self):
        return "NumPy"

    def reserve(self, nbytes):
        return np.zeros(nbytes, np.uint8)

    def upload(self, memory, data):
        memory[: data.size] = data

    def download(self, memory, data):
        data[:] = memory[: data.size]

    def copy(self, target, source, nbytes, offset=0):
        target[:nbytes] = source[offset : offset + nbytes]

    def record(self, steps):
        return SimulatedReplay(steps, self.target)

    def synchronize(self):
        pass
