"""The PTX instructions that the tensor-core kernels use, each wrapped once."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilegrad import _lang as tl
from tilegrad._backends.cuda.tensor_maps import Im2colMap, TiledMap
from tilegrad._graph.dtypes import HALVES, DType

Address = tuple[tl.Buffer, tl.Integer]
_OPERANDS = {DType.bfloat16: "bf16", DType.float16: "f16", DType.float32: "tf32"}

# On every card: groups of a cooperative launch that wait for each other.


def count_arrival(counter: Address) -> None:
    """Whoever sees the new count also sees what the group stored before its last barrier."""
    tl.assembly("red.release.gpu.global.add.s32 [{0}], 1;", counter, writes=counter[0])


def wait_for_arrivals(counter: Address, count: tl.Index) -> None:
    tl.assembly(
        "{{ .reg .pred done; .reg .s32 seen; AGAIN: ld.acquire.gpu.global.s32 seen, [{0}];"
        " setp.ge.s32 done, seen, {1}; @!done bra AGAIN; }}",
        counter,
        count,
    )


def load_from_l2(source: Address) -> tl.Value:
    """16 bytes that another group has stored, as four words."""
    words = tl.Value(tl.Type.U32, 4, "words")
    tl.assembly("ld.global.cg.v4.u32 {0}, [{1}];", source, results=[words])
    return words


def load_words(source: Address) -> tl.Value:
    """16 bytes of shared memory, as four words."""
    words = tl.Value(tl.Type.U32, 4, "words")
    tl.assembly("ld.shared.v4.u32 {0}, [{1}];", source, results=[words])
    return words


def store_words(target: Address, words: tl.Value) -> None:
    """16 bytes of global memory."""
    tl.assembly("st.global.v4.u32 [{0}], {1};", target, words, writes=target[0])


def load_piece(source: Address, nbytes: int, present: tl.Condition) -> tl.Value:
    """4, 8 or 16 bytes of global memory, as words; zeros, unless `present`."""
    words = tl.zeros(nbytes // 4, "words", tl.Type.U32)
    text = "{{ .reg .pred there; setp.ne.b32 there, {2}, 0; "
    text += f"@there ld.global.nc{_vector(nbytes // 4)}.u32 {{0}}, [{{1}}]; " + "}}"
    tl.assembly(text, source, tl.literal(present, tl.Type.BOOL), updates=[words.register])
    return words.get()


def store_piece(target: Address, words: tl.Value) -> None:
    tl.assembly(f"st.shared{_vector(words.lanes)}.u32 [{{0}}], {{1}};", target, words)


def _vector(words: int) -> str:
    return f".v{words}" if words > 1 else ""


# Matrix products by one warp, and the copies that feed them.


def load_matrices(row: Address, *, transposed: bool) -> tl.Value:
    """Four 8x8 matrices. Lanes 8i to 8i + 7 name the rows of matrix i."""
    fragments = tl.Value(tl.Type.U32, 4, "fragment")
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{0}}, [{{1}}];"
    tl.assembly(text, row, results=[fragments])
    return fragments


@dataclass(frozen=True)
class Mma:
    """A warp's product of 16 rows by 8 columns, 32 bytes deep. float32 operands are tf32.

    Turing (sm_75) takes that in two halves, and has no asynchronous copies.
    """

    dtype: DType
    capability: int

    @property
    def turing(self) -> bool:
        return self.capability < 80

    @property
    def depth(self) -> int:
        return 32 // self.dtype.itemsize

    def multiply(self, sums: tl.Variable, a: tl.Value, b: tl.Value) -> None:
        parts = [(a, b)]
        if self.turing:
            parts = [(tl.shuffle([a], [2 * n, 2 * n + 1]), b[n]) for n in range(2)]
        kind, right = _OPERANDS[self.dtype], "{{{2}}}" if self.turing else "{2}"
        text = f"mma.sync.aligned.m16n8k{self.depth // len(parts)}.row.col.f32.{kind}.{kind}.f32"
        for part in parts:
            operands = f" {{0}}, {{1}}, {right}, {{0}};"
            tl.assembly(text + operands, *part, updates=[sums.register], orders_memory=False)

    def add_product(
        self,
        sums: Mapping[tuple[int, int], tl.Variable],
        lefts: Sequence[tl.Value],
        right: Callable[[int], tl.Value],
    ) -> None:
        """One step of k, into `sums` by (slab of 16 rows, first of 8 columns).

        There is a left fragment for each slab, and `right` gives those of 16 columns at a time.
        """
        right = functools.cache(right)
        for column in sorted({column for _, column in sums}):
            first = column % 16 // 4
            own = tl.shuffle([right(column // 16 * 16)], [first, first + 1])
            for slab, left in enumerate(lefts):
                self.multiply(sums[slab, column], left, own)

    def copy(self, target: Address, source: Address, nbytes: int, present: tl.Condition) -> None:
        """Start a copy of 4, 8 or 16 bytes to shared memory; of zeros, unless `present`."""
        count = tl.literal(present, tl.Type.BOOL).to(tl.Type.I32) * nbytes
        cache = "cg" if nbytes == 16 else "ca"
        text = f"cp.async.{cache}.shared.global [{{0}}], [{{1}}], {nbytes}, {{2}};"
        tl.assembly(text, target, source, count)

    def commit_copies(self) -> None:
        if not self.turing:
            tl.assembly("cp.async.commit_group;")

    def wait_for_copies(self, unfinished: int) -> None:
        if not self.turing:
            tl.assembly(f"cp.async.wait_group {unfinished};")

    def to_tf32(self, words: tl.Value) -> tl.Value:
        """The tensor cores would only cut the low bits off, which shrinks every product.

        Since sm_90 there is a rounding that takes one instruction rather than three.
        """
        text = f"cvt.{'rn' if self.capability >= 90 else 'rna'}.tf32.f32 {{0}}, {{1}};"
        rounded = [tl.Value(tl.Type.U32, name="tf32") for _ in range(words.lanes)]
        for lane, result in enumerate(rounded):
            tl.assembly(text, words[lane], results=[result], orders_memory=False)
        return tl.pack(rounded)


def uniform(index: tl.Index) -> tl.Index:
    """An index that is equal across the warp, in a form that lets the compiler know it."""
    result = tl.Value(tl.Type.INDEX, name="uniform")
    text = "shfl.sync.idx.b32 {0}, {1}, 0, 31, -1;"
    tl.assembly(text, index, results=[result], orders_memory=False)
    return tl.symbol(result, index.high + 1)


def rounded_pairs(half: DType, values: Sequence[tl.Value]) -> tl.Value:
    """Floats in 16 bits, two to a register."""
    pairs = zip(values[::2], values[1::2], strict=True)
    return tl.pack([tl.compute("rounded_pair", *x, detail=half, kind=tl.Type.U32) for x in pairs])


def warp_barrier() -> None:
    tl.assembly("bar.warp.sync 0xffffffff;")


def named_barrier(number: int, threads: int) -> None:
    tl.assembly(f"bar.sync {number}, {threads};")


# Since sm_90: barriers in memory, the tensor copy engine, and products by four warps.


class Barriers:
    """Barriers in shared memory. A phase ends after `arrivals`, and any bytes that are expected."""

    def __init__(self, count: int, arrivals: int, name: str) -> None:
        self.buffer = tl.local(DType.int64, count, name, align=8)
        with tl.when(tl.thread_index() < count):
            own = self.buffer, tl.thread_index()
            tl.assembly(f"mbarrier.init.shared::cta.b64 [{{0}}], {arrivals};", own)

    def arrive(self, number: tl.Integer = 0) -> None:
        tl.assembly("mbarrier.arrive.shared::cta.b64 _, [{0}];", (self.buffer, number))

    def arrive_expecting(self, number: tl.Integer, nbytes: int) -> None:
        text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [{{0}}], {nbytes};"
        tl.assembly(text, (self.buffer, number))

    def wait(self, number: tl.Integer, parity: tl.Index) -> None:
        """Wait for the phase of this parity to end. On a new barrier, phase 1 counts as ended."""
        tl.assembly(
            "{{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [{0}], {1};"
            " @!done bra AGAIN; }}",
            (self.buffer, number),
            parity,
        )


def publish_barriers() -> None:
    tl.assembly("fence.proxy.async.shared::cta;")
    tl.barrier()


_BULK = "cp.async.bulk.tensor.{}.shared::cluster.global{}.mbarrier::complete_tx::bytes"


def copy_tile(
    target: Address,
    source: TiledMap,
    batch: Sequence[tl.Index],
    row: tl.Index,
    column: tl.Index,
    done: Address,
) -> None:
    """Start the copy of one box. What lies outside its matrix is zero."""
    at = column, row, *source.distinct(batch)
    coordinates = ", ".join(f"{{{3 + n}}}" for n in range(len(at)))
    text = _BULK.format(f"{len(at)}d", "") + " [{0}], [{1}, {{" + coordinates + "}}], [{2}];"
    tl.assembly(text, target, source, done, *at)


def copy_windows(
    target: Address,
    source: Im2colMap,
    first: Sequence[tl.Index],
    tap: Sequence[tl.Index],
    done: Address,
) -> None:
    """Start the copy of one tap, at (w, h), of the windows from (channel, w, h, image) onwards."""
    text = "{{ .reg .b16 s, r; cvt.u16.u32 s, {7}; cvt.u16.u32 r, {8}; "
    text += _BULK.format("4d", ".im2col")
    text += " [{0}], [{1}, {{{2}, {3}, {4}, {5}}}], [{6}], {{s, r}}; }}"
    tl.assembly(text, target, source, *first, done, *tap)


def elected() -> tl.Condition:
    """True in one thread of a warp, all of which must ask.

    After a test of the lane, the compiler would wrap each copy in a loop over the active threads.
    """
    chosen = tl.Value(tl.Type.I32, name="elected")
    text = "{{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 {0}, 1, 0, one; }}"
    tl.assembly(text, results=[chosen], orders_memory=False)
    return chosen.equals(1)


def set_registers(count: int, *, grow: bool) -> None:
    tl.assembly(f"setmaxnreg.{'inc' if grow else 'dec'}.sync.aligned.u32 {count};")


def matrix_descriptor(start: Address, *, along_k: bool, box_size: int = 64 * 64) -> tl.Value:
    """Describes boxes 128 bytes wide, with their swizzle. Its low bits count 16 bytes."""
    leading = 1 if along_k else box_size // 8
    descriptor = tl.Value(tl.Type.I64, name="descriptor")
    tl.assembly(
        "{{ .reg .b32 low; bfe.u32 low, {1}, 4, 14; or.b32 low, low, {2}; "
        "mov.b64 {0}, {{low, {3}}}; }}",
        start,
        leading << 16,
        1024 // 16 | 1 << 30,
        results=[descriptor],
        orders_memory=False,
    )
    return descriptor


def moved(descriptor: tl.Value, chunks: tl.Index) -> tl.Value:
    """The descriptor of what lies so many times 16 bytes further on."""
    return descriptor + chunks.value().to(tl.Type.U32).to(tl.Type.I64)


def unset_sums(count: int) -> tl.Variable:
    """Registers with no value yet. If they were zeroed, ptxas would serialise the products."""
    anything = tl.Value(tl.Type.F32, count, "unset")
    tl.assembly("", results=[anything], orders_memory=False)
    return tl.Variable(anything, "sum")


def begin_products(changed: Sequence[tl.Variable] = ()) -> None:
    """Ordinary instructions that have `changed` accumulators stay before this."""
    tl.assembly("wgmma.fence.sync.aligned;", updates=[each.register for each in changed])


def wgmma(
    dtype: DType,
    sums: tl.Variable,
    a: tl.Value,
    b: tl.Value,
    *,
    add: tl.Condition,
    along_k: tuple[bool, bool],
) -> None:
    """Start sums = a b for 64 rows and 32 bytes of k, plus the old sums if `add`.

    `a` is a descriptor, or four registers. Only 16-bit operands may lie other than `along_k`.
    """
    shape, kind = f"m64n{2 * sums.register.lanes}k{32 // dtype.itemsize}", _OPERANDS[dtype]
    text = "{{ .reg .pred add; setp.ne.b32 add, {3}, 0; "
    text += f"wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind} {{0}}, {{1}}, {{2}}, add, 1, 1"
    if dtype in HALVES:
        text += "".join(f", {int(not each)}" for each in (along_k if a.lanes == 1 else along_k[1:]))
    tl.assembly(text + "; }}", a, b, tl.literal(add, tl.Type.BOOL), updates=[sums.register])


def commit_products() -> None:
    tl.assembly("wgmma.commit_group.sync.aligned;")


def wait_for_products(unfinished: int, results: Sequence[tl.Variable] = ()) -> None:
    updates = [each.register for each in results]
    tl.assembly(f"wgmma.wait_group.sync.aligned {unfinished};", updates=updates)


def store_matrices(row: Address, sums: tl.Value) -> None:
    """A warp's 16x16 sums, eight to a lane, in 16 bits. Lanes name rows as in `load_matrices`."""
    pairs = rounded_pairs(row[0].dtype, [sums[lane] for lane in range(8)])
    tl.assembly("stmatrix.sync.aligned.m8n8.x4.shared.b16 [{0}], {1};", row, pairs)
