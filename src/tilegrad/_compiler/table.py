"""The table of operations: how each is selected, laid out, costed and turned into kernels.

An operation that is missing here cannot be compiled.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilegrad import _lang as tl
from tilegrad._compiler.layouts import Layout, Layouts
from tilegrad._compiler.rules import attention, choices, kernels, operands, orders
from tilegrad._compiler.rules.convolution import select_convolution
from tilegrad._compiler.rules.kernels import KernelSpec
from tilegrad._compiler.rules.operands import Arranger
from tilegrad._compiler.rules.scan import select_scan
from tilegrad._graph import ops
from tilegrad._graph.node import Node
from tilegrad._kernels.scan.scanner import TiledScan
from tilegrad._kernels.scatter import SortByRow, SumRows
from tilegrad._kernels.sparse.passes import SparseInputGrad, SparseWeightGrad
from tilegrad._kernels.winograd import InputTransform, OutputTransform


@dataclass(frozen=True, kw_only=True)
class Rule:
    """What the passes need to know of an operation.

    select      its replacement for a target: itself, a cheaper form or its decomposition
    order       its result's layout; with several outputs, that of the `Output` node given
    cost        roughly the instructions for one element, given those of its inputs together
    visits      how often it computes each element of the input given, to give its own once
    stored      whether its result always goes to memory

    Without `kernels`, any element of it can be computed inside another kernel. With them, it heads
    a fusion group, and reads its `operands` in place, which `arrange` makes lie as it needs.
    """

    select: Callable[[Node, choices.Choices], Node | Sequence[Node]] = choices.keep
    order: Callable[[Node, Layouts], Layout] = orders.like_inputs
    cost: Callable[[Node, float], float] = lambda node, inputs: inputs + 1
    visits: Callable[[Node, Node], float] = lambda node, x: 1
    stored: bool = False
    kernels: Callable[[KernelSpec], list[tl.Kernel]] | None = None
    operands: tuple[int, ...] = ()
    arrange: Callable[[Node, Arranger], Node] = choices.keep


def _no_cost(node: Node, inputs: float) -> float:
    return inputs


def _function_cost(node: Node, inputs: float) -> float:
    assert isinstance(node.op, ops.Elementwise)
    return inputs + node.op.cost


def _fold_cost(node: Node, inputs: float) -> float:
    assert isinstance(node.op, ops.Fold)
    return (inputs + 2) * node.op.overlap


def _by_size(node: Node, x: Node) -> float:
    return node.size / x.size


def _tile_overlap(node: Node, x: Node) -> float:
    assert isinstance(node.op, InputTransform)
    return node.op.window.taps * math.prod(node.shape[2:]) / math.prod(x.shape[2:])


_DECOMPOSED = Rule(select=choices.decompose)
_VIEW = Rule(order=orders.of_view, cost=_no_cost)
_GENERATED = Rule(order=orders.indifferent, cost=_no_cost)
_REDUCTION = Rule(stored=True)
_MOMENT = Rule(select=choices.moments_by_parts, stored=True)
_CONVOLUTION = Rule(
    select=select_convolution,
    order=orders.channels_last,
    kernels=kernels.contraction,
    operands=(0, 1),
    arrange=operands.for_convolution,
)
_SPARSE_PASS = Rule(
    order=orders.channels_last,
    kernels=kernels.sparse_pass,
    operands=(0, 1),
    arrange=operands.for_sparse_pass,
)
_TRANSFORM = Rule(order=orders.channels_last, kernels=kernels.winograd_transform)
_ALL_REDUCE = Rule(order=orders.like_first_input, kernels=kernels.all_reduce, operands=(0,))

RULES: dict[type[ops.Op], Rule] = {
    # Whole operations
    ops.Activation: _DECOMPOSED,
    ops.AtWinners: _DECOMPOSED,
    ops.AttentionBiasGrad: _DECOMPOSED,
    ops.AvgPool: _DECOMPOSED,
    ops.BatchNormInference: _DECOMPOSED,
    ops.BiasAdd: _DECOMPOSED,
    ops.CrossEntropy: _DECOMPOSED,
    ops.CrossEntropyBackward: _DECOMPOSED,
    ops.Embedding: _DECOMPOSED,
    ops.IndexedMaxBackward: _DECOMPOSED,
    ops.LogSoftmax: _DECOMPOSED,
    ops.LogSoftmaxBackward: _DECOMPOSED,
    ops.MaxPool: _DECOMPOSED,
    ops.MaxPoolBackward: _DECOMPOSED,
    ops.MaxWithIndex: _DECOMPOSED,
    ops.Mean: _DECOMPOSED,
    ops.MoveSegments: _DECOMPOSED,
    ops.Norm: _DECOMPOSED,
    ops.NormBackward: _DECOMPOSED,
    ops.Recurrence: _DECOMPOSED,
    ops.RecurrenceBackward: _DECOMPOSED,
    ops.SegmentMaxBackward: _DECOMPOSED,
    ops.SharedMaxBackward: _DECOMPOSED,
    ops.Softmax: _DECOMPOSED,
    ops.SoftmaxBackward: _DECOMPOSED,
    ops.Output: Rule(stored=True),
    # Products
    ops.MatMul: Rule(
        select=choices.select_matmul,
        order=orders.row_major,
        kernels=kernels.contraction,
        operands=(0, 1),
        arrange=operands.for_matmul,
    ),
    ops.Conv: _CONVOLUTION,
    ops.ConvInputGrad: _CONVOLUTION,
    ops.ConvWeightGrad: replace(_CONVOLUTION, order=orders.like_state),
    SparseInputGrad: _SPARSE_PASS,
    SparseWeightGrad: _SPARSE_PASS,
    InputTransform: replace(_TRANSFORM, visits=_tile_overlap),
    OutputTransform: _TRANSFORM,
    # Other operations with kernels of their own
    ops.Attention: Rule(
        select=attention.select_attention,
        order=attention.result_order,
        kernels=attention.forward_kernels,
        operands=(0, 1, 2),
        arrange=attention.arrange,
    ),
    ops.AttentionBackward: Rule(select=attention.select_attention),
    attention.FusedAttentionBackward: Rule(
        order=attention.result_order,
        visits=attention.visits,
        kernels=attention.backward_kernels,
        operands=(0, 1, 2, 5),
        arrange=attention.arrange,
    ),
    ops.Scan: Rule(select=select_scan),
    TiledScan: Rule(order=orders.row_major, kernels=kernels.scan, operands=(0,)),
    ops.ScatterAdd: Rule(select=choices.sort_and_gather),
    SortByRow: Rule(order=orders.row_major, kernels=kernels.sort_by_row),
    ops.AllReduceStart: _ALL_REDUCE,
    ops.AllReduceWait: _ALL_REDUCE,
    # Reductions
    ops.Sum: _REDUCTION,
    ops.Max: _REDUCTION,
    ops.ArgMax: _REDUCTION,
    ops.Variance: _MOMENT,
    ops.WelfordMean: _MOMENT,
    ops.SegmentReduce: Rule(order=orders.row_major, stored=True),
    SumRows: Rule(order=orders.row_major, stored=True),
    # Elements that are computed where they are read
    ops.Input: Rule(order=orders.as_given, cost=_no_cost, stored=True),
    ops.Constant: _GENERATED,
    ops.Iota: _GENERATED,
    ops.Random: Rule(
        order=orders.indifferent, cost=lambda *_: 60, visits=lambda node, _: node.size
    ),
    ops.Elementwise: Rule(cost=_function_cost),
    ops.Reshape: _VIEW,
    ops.Permute: _VIEW,
    ops.Slice: _VIEW,
    ops.Expand: Rule(order=orders.indifferent, cost=_no_cost, visits=_by_size),
    ops.Pad: Rule(),
    ops.Concat: Rule(select=choices.concat_in_stages, arrange=operands.for_concat),
    ops.Patches: Rule(order=orders.of_patches, cost=_no_cost, visits=_by_size),
    ops.Fold: Rule(order=orders.of_fold, cost=_fold_cost),
    ops.Take: Rule(order=orders.row_major, visits=_by_size),
    ops.Relayout: Rule(order=orders.as_given),
    ops.AllReduceBuffer: Rule(order=orders.as_given),
    ops.After: Rule(order=orders.like_first_input),
    ops.BlockDiagonal: Rule(order=orders.indifferent, visits=_by_size),
}


def rule_for(node: Node) -> Rule:
    if type(node.op) not in RULES:
        raise NotImplementedError(f"the compiler's table has no rule for {type(node.op).__name__}")
    return RULES[type(node.op)]


def order_of(node: Node, layouts: Layouts) -> Layout:
    if isinstance(node.op, ops.MultiOutput):
        return orders.indifferent(node, layouts)
    owner = node.inputs[0] if isinstance(node.op, ops.Output) else node
    return rule_for(owner).order(node, layouts)
