"""Attention on the fused kernels: their operands, their layouts and their launches."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilegrad import _lang as tl
from tilegrad._backends.interface import Target
from tilegrad._compiler.layouts import Layout, Layouts, Need
from tilegrad._compiler.rules.choices import Choices
from tilegrad._compiler.rules.kernels import KernelSpec
from tilegrad._compiler.rules.operands import Arranger
from tilegrad._graph import ops
from tilegrad._graph.node import Node, cast, constant, is_constant, reshape
from tilegrad._graph.precision import FLOAT64
from tilegrad._kernels.attention.passes import LOG2_E, AttentionKernels, has_plain_scores, jobs
from tilegrad._kernels.attention.tiles import Heads, TilePlan, TileProblem
from tilegrad._kernels.machine import ceil_div, round_up
from tilegrad._kernels.views import BufferView

BY_TOKEN = (0, 2, 1, 3)
"""[batch, heads, rows, size] lies with each token's heads together, as projections have it."""
MOST_SIZE = 256
FEW_QUERIES = 2
"""So few, as in generation, would leave most lanes of a CPU's tiles empty."""


@dataclass(frozen=True)
class FusedAttentionBackward(ops.AttentionPass):
    """(q, k, v, bias, keep, gradient, shift, offset, delta) to the gradients of q, k and v.

    If they are `packed`, they lie side by side in one [batch, rows, all their heads, size]. That is
    the gradient of a projection that made all three, with no copy. Where several heads of queries
    share one of keys, the gradients of k and v may come in `splits` unrounded parts to a head.
    """

    packed: bool
    splits: int

    def types(self, *inputs: Node) -> ops.Types:
        (q, k, v), dtype = inputs[:3], self.precision.operands
        if self.splits > 1:
            parts = [(x.shape[0], x.shape[1] * self.splits, *x.shape[2:]) for x in (k, v)]
            return [(q.shape, dtype), *((shape, self.precision.accumulator) for shape in parts)]
        if not self.packed:
            return [(x.shape, dtype) for x in (q, k, v)]
        return [((q.shape[0], q.shape[2], q.shape[1] + 2 * k.shape[1], q.shape[3]), dtype)]


def _has_kernels(node: Node, target: Target) -> bool:
    op, (q, _, v, *_) = node.op, node.inputs
    assert isinstance(op, ops.AttentionPass)
    if op.precision is FLOAT64 or max(q.shape[3], v.shape[3]) > MOST_SIZE:
        return False
    if not target.machine.gpu and q.shape[2] <= FEW_QUERIES and isinstance(op, ops.Attention):
        return False
    return all(map(target.tile_plan, jobs(op, q.shape, v.shape, target.most_tile_sums)))


def _resized(x: Node, size: int) -> Node:
    """With zeros after each row, or without them again."""
    if size < x.shape[3]:
        return ops.narrow(x, 3, 0, size)
    return ops.pad(x, (0, 0, 0, 0), (*x.shape[:3], size))


def select_attention(node: Node, options: Choices) -> Node | Sequence[Node]:
    """Kernels take rows of whole vectors, so other sizes are padded with zeros."""
    op, inputs, unit = node.op, list(node.inputs), max(8, options.target.machine.lanes)
    assert isinstance(op, ops.Attention | ops.AttentionBackward)
    for n in (0, 1, 2) if isinstance(op, ops.Attention) else (0, 1, 2, 5):
        inputs[n] = _resized(inputs[n], round_up(inputs[n].shape[3], unit))
    if not _has_kernels(node.over(inputs), options.target):
        return op.decompose(node)
    if isinstance(op, ops.AttentionBackward):
        pairs = zip(_gradients(op, inputs, options.target), node.inputs, strict=False)
        return [cast(_resized(gradient, x.shape[3]), x.dtype) for gradient, x in pairs]
    if all(new is old for new, old in zip(inputs, node.inputs, strict=True)):
        return node
    out, *statistics = op(*inputs)
    return [_resized(out, node.inputs[2].shape[3]), *statistics]


def _splits(op: ops.AttentionPass, q: ops.Shape, v: ops.Shape, target: Target) -> int:
    """The fewest that fill a GPU with tiles of keys: twice over, if causal ones must even out."""
    if not target.machine.gpu:
        return 1
    plan = _tile_plan(target, jobs(op, q, v, target.most_tile_sums)[-1])
    tiles, sharing = v[0] * v[1] * ceil_div(v[2], plan.rows), q[1] // v[1]
    enough = target.machine.units * max(1, plan.residents) * (1.8 if op.causal else 0.9)
    return next((n for n in range(1, sharing) if sharing % n == 0 and n * tiles >= enough), sharing)


def _gradients(op: ops.AttentionBackward, inputs: Sequence[Node], target: Target) -> list[Node]:
    q, k, v, bias, keep, g, largest, total, delta = inputs
    shift, logs = largest, ops.apply("log", total)
    if has_plain_scores(op, bias):
        shift, logs = constant(0, largest.shape), largest + logs
    splits = _splits(op, q.shape, v.shape, target)
    packed = splits == 1 and q.shape[2:] == k.shape[2:] == v.shape[2:]
    fused = FusedAttentionBackward(op.precision, op.scale, op.causal, packed, splits)
    results = fused(q, k, v, bias, keep, g, shift, logs * -LOG2_E, delta)
    if splits > 1:
        return [results[0], *(_sum_of_parts(each, splits) for each in results[1:])]
    if not packed:
        return results
    parts = zip(_first_heads(q.shape, k.shape), (q, k, v), strict=True)
    return [ops.permute(ops.narrow(results[0], 2, n, x.shape[1]), BY_TOKEN) for n, x in parts]


def _sum_of_parts(x: Node, splits: int) -> Node:
    """Elementwise, so that it needs no kernel of its own."""
    batch, heads, *matrix = x.shape
    parts = reshape(x, (batch, heads // splits, splits, *matrix))
    total = functools.reduce(operator.add, (ops.narrow(parts, 2, n, 1) for n in range(splits)))
    return reshape(total, (batch, heads // splits, *matrix))


def _first_heads(q: ops.Shape, k: ops.Shape) -> tuple[int, int, int]:
    """Where the gradients of q, k and v begin among the packed heads."""
    return 0, q[1], q[1] + k[1]


def result_order(output: Node, _: Layouts) -> Layout:
    is_packed = getattr(output.inputs[0].op, "packed", False)
    if is_packed or output.shape[3] == 1:
        return Layout((0, 1, 2, 3), Need.WEAK)
    return Layout(BY_TOKEN, Need.FIRM)


def visits(node: Node, x: Node) -> float:
    """A query's statistics are read by every tile of keys."""
    return node.inputs[1].shape[2] if x in node.inputs[6:] else 1


def arrange(node: Node, arranger: Arranger) -> Node:
    """Rows must be contiguous and aligned. Anything else may have any stride but zero."""

    def arranged(x: Node) -> Node:
        if view := arranger.layouts.strided(x):
            strides = [
                each for each, size in zip(view.strides, x.shape[:3], strict=False) if size > 1
            ]
            aligned = math.gcd(view.offset, *strides, 8) == 8
            if view.strides[3] == 1 and aligned and min(strides, default=1) > 0:
                return x
        return arranger.copied(x, BY_TOKEN)

    return node.over([arranged(x) if n in (0, 1, 2, 5) else x for n, x in enumerate(node.inputs)])


def _tile_plan(target: Target, job: TileProblem) -> TilePlan:
    plan = target.tile_plan(job)
    assert plan is not None
    return plan


def _attention(spec: KernelSpec) -> AttentionKernels:
    op, inputs = spec.head.op, spec.head.inputs
    assert isinstance(op, ops.AttentionPass)
    q, k, v = (Heads(view, x.shape) for view, x in zip(spec.operands, inputs[:3], strict=False))
    plan_for = functools.partial(_tile_plan, spec.target)
    bias, keep = inputs[3:5]
    is_heavy = not (is_constant(bias, 0) and is_constant(keep, 1))
    own_jobs = jobs(op, q.shape, v.shape, spec.target.most_tile_sums)
    own_jobs = [replace(job, is_heavy=is_heavy) for job in own_jobs]
    return AttentionKernels(op, q, k, v, bias, keep, spec.evaluator, own_jobs, plan_for)


def forward_kernels(spec: KernelSpec) -> list[tl.Kernel]:
    attention, (out, largest, total) = _attention(spec), spec.results
    shape = *attention.q.shape[:3], attention.v.size
    return [attention.forward(Heads(out, shape), largest, total)]


def backward_kernels(spec: KernelSpec) -> list[tl.Kernel]:
    attention, inputs, views = _attention(spec), spec.head.inputs, spec.results
    shapes = [each.shape for each in ops.outputs_of(spec.head)]
    if len(views) == 1:
        shapes = [each.shape for each in inputs[:3]]
        buffer, strides = views[0].buffer, tuple(views[0].strides[axis] for axis in BY_TOKEN)
        firsts = _first_heads(attention.q.shape, attention.k.shape)
        views = [BufferView(buffer, strides, first * strides[1]) for first in firsts]
    gradients = list(map(Heads, views, shapes))
    return attention.backward(Heads(spec.operands[3], inputs[5].shape), inputs[6:], gradients)
