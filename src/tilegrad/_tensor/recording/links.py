"""Makes views, and links each tracked one to its base, so that it can have a gradient and hooks."""

from typing import TypeVar

from tilegrad._runtime.history import Tap
from tilegrad._runtime.tape import thread
from tilegrad._tensor import views
from tilegrad._tensor.base import TensorBase, ViewLink
from tilegrad._tensor.views import SliceView, ViewStep

T = TypeVar("T", bound=TensorBase)


def view(kind: type[T], tensor: TensorBase, step: ViewStep) -> T:
    """The tensor seen through one more view. Nothing is recorded until that is used."""
    steps, base, own = tensor._views, tensor._base, step
    if base is None:
        base = tensor, len(steps)
    may_merge = len(steps) > base[1] or (steps and not thread.grad_enabled)
    if may_merge and type(last := steps[-1].view) is views.ReshapeView:
        if type(step.view) is views.ReshapeView:
            steps, step = steps[:-1], views.reshaping(last.source, step.view.type.shape)
        elif type(step.view) is SliceView and len(steps) == 1 and not _has_strides(tensor):
            steps, step = (), ViewStep(views.after_reshape(last.source, step.view), step.starts)
    changes_nothing = type(step.view) is views.ReshapeView and step.view.type is step.view.source
    seen = kind._over(tensor._cell, steps if changes_nothing else (*steps, step))
    seen._is_data = tensor._is_data
    if thread.grad_enabled:
        seen._base = base
        if (origin := base[0]._origin) is not None:
            seen._link = ViewLink(origin, tensor._base and link_of(tensor), (own,))
    return seen


def _has_strides(tensor: TensorBase) -> bool:
    emulated = tensor._cell.emulated
    return emulated is not None and emulated.strides is not None


def link_of(view: TensorBase) -> ViewLink:
    """After a write to its base, a view starts a new history, straight from there."""
    assert view._base is not None
    link, (root, count) = view._link, view._base
    if link is None or link.origin is not root._origin:
        if root._cell is view._cell and root._views != view._views[:count]:
            raise RuntimeError("this view's base has changed shape in place; take the view again")
        steps = view._views[count:] or (views.reshaping(view._type, view._type.shape),)
        link = view._link = ViewLink(root._origin, None, steps)
        keep_retaining(view)
    return link


def tap_of(tensor: TensorBase) -> Tap | None:
    """The tap of a tracked tensor which is no leaf, or None if its history has been freed."""
    if tensor._base is not None:
        return link_of(tensor).tap
    history = tensor._origin
    graph = history.tape or history.subgraph
    return None if graph is None else graph.taps.setdefault(history.slot, Tap())


def keep_retaining(tensor: TensorBase) -> None:
    """A retained gradient is that of the tensor's latest values. Its hooks stay behind."""
    if (earlier := tensor._tap) is not None and earlier.retained is not None:
        tensor._tap = tap = tap_of(tensor) or Tap()
        earlier.retained, tap.retained = None, earlier.retained
