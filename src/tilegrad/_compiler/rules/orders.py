"""The order in which each kind of operation would store its result."""

from tilegrad._compiler.frozen import state_order
from tilegrad._compiler.layouts import CHANNELS_LAST, Layout, Layouts, Need, through_view
from tilegrad._graph import ops
from tilegrad._graph.node import Node

_COLUMNS = (0, 1, 4, 2, 3)  # Windows as `F.fold` takes them, with the positions innermost.


def row_major(node: Node, _: Layouts) -> Layout:
    return Layout(tuple(range(node.rank)), Need.WEAK)


def indifferent(node: Node, _: Layouts) -> Layout:
    return Layout(tuple(range(node.rank)), Need.ANY)


def channels_last(node: Node, _: Layouts) -> Layout:
    return Layout(CHANNELS_LAST, Need.FIRM)


def like_state(node: Node, _: Layouts) -> Layout:
    return Layout(state_order(node.rank), Need.FIRM)


def like_inputs(node: Node, layouts: Layouts) -> Layout:
    """The neediest's. On a tie, a `where` that updates a given tensor lies like that one."""
    keeps = node.op == ops.WHERE and isinstance(node.inputs[2].op, ops.Input)
    inputs = node.inputs[::-1] if keeps else node.inputs
    return max((layouts[each] for each in inputs), key=lambda layout: layout.need)


def like_first_input(node: Node, layouts: Layouts) -> Layout:
    return layouts[node.inputs[0]]


def as_given(node: Node, _: Layouts) -> Layout:
    assert isinstance(node.op, ops.Input | ops.Relayout)
    is_plain_input = isinstance(node.op, ops.Input) and node.op.order == tuple(range(node.rank))
    return Layout(node.op.order, Need.WEAK if is_plain_input else Need.FIRM)


def of_view(node: Node, layouts: Layouts) -> Layout:
    """The order in which its elements would lie in its input, if they have one."""
    view = through_view(node, layouts.dense(node.inputs[0]))
    if view is None:
        return row_major(node, layouts)
    long = [axis for axis, size in enumerate(node.shape) if size > 1] or [0]

    def depth(axis: int) -> int:
        """An axis of one goes with the next long one. That matters if it is later padded."""
        return -abs(view.strides[next((each for each in long if each >= axis), long[-1])])

    return Layout(tuple(sorted(range(node.rank), key=depth)), layouts[node.inputs[0]].need)


def of_patches(node: Node, _: Layouts) -> Layout:
    return Layout((0, 2, 3, 4, 1), Need.FIRM)


def of_fold(node: Node, layouts: Layouts) -> Layout:
    from_columns = layouts[node.inputs[0]] == (_COLUMNS, Need.WEAK)
    return row_major(node, layouts) if from_columns else channels_last(node, layouts)
