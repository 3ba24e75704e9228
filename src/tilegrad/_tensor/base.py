"""What a tensor is made of. `Tensor` adds the methods that users call."""

from typing import Any, Final, Self

from tilegrad._runtime.cell import Cell
from tilegrad._runtime.history import History, Tap
from tilegrad._runtime.operations import TensorType
from tilegrad._runtime.storage import undisturbed
from tilegrad._tensor.views import ViewStep

LEAF: Final = "leaf"
"""The origin of a tensor that collects its gradient."""


class ViewLink:
    """How a tracked view was made: by `steps`, from its `parent` view or else from its base.

    That holds for as long as the base has this `origin`. The `tap` marks the view's slot on each
    tape that uses it. Once it has hooks, all uses go through one `history` instead.
    """

    __slots__ = ("history", "origin", "parent", "steps", "tap")

    def __init__(self, origin: Any, parent: "ViewLink | None", steps: tuple[ViewStep, ...]) -> None:
        self.origin, self.parent, self.steps, self.tap = origin, parent, steps, Tap()
        self.history: History | None = None


class TensorBase:
    """A `_cell`, seen through `_views`. Tensors alias if they have one cell.

    `_origin` is where its gradient goes: nowhere (None), to itself (LEAF) or into a History. A view
    that shares its base's gradient has none of its own. Its `_base` is that tensor, and how many
    of the views are that tensor's. `_spare` is a gradient that was cleared, kept for its memory.
    It has a `_tap` once it was given a hook, or told to retain its gradient. It `_is_data` if
    it came from `.data`, so that backward passes see what is written to it.
    """

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_base",
        "_cell",
        "_grad",
        "_is_data",
        "_link",
        "_origin",
        "_spare",
        "_tap",
        "_type",
        "_views",
    )

    _cell: Cell
    _type: TensorType
    _views: tuple[ViewStep, ...]
    _base: tuple["TensorBase", int] | None
    _link: ViewLink | None
    _tap: Tap | None
    _is_data: bool
    _origin: Any
    _grad: Any
    _spare: Any

    @classmethod
    def _over(cls, cell: Cell, views: tuple[ViewStep, ...] = ()) -> Self:
        """A tensor that no gradient flows through."""
        tensor = object.__new__(cls)
        tensor._cell, tensor._views = cell, views
        tensor._type = views[-1].view.type if views else cell.type
        tensor._base = tensor._link = tensor._origin = None
        tensor._grad = tensor._spare = tensor._tap = None
        tensor._is_data = False
        return tensor

    def _start_over(self, other: "TensorBase") -> None:
        """For `__init__`: show the other tensor's memory, with no gradient."""
        self._base = self._link = self._origin = self._grad = self._tap = None
        self._is_data = False
        self._become(other)

    @property
    def _root(self) -> "TensorBase":
        """The tensor whose origin this one has."""
        return self if self._base is None else self._base[0]

    def _become(self, other: "TensorBase") -> None:
        """Show the other tensor's memory from now on, and keep the origin."""
        self._cell, self._views, self._type = other._cell, other._views, other._type
        self._spare = undisturbed.replay = None

    def _set_origin(self, origin: Any) -> None:
        """Its gradient goes there from now on, and no longer to a base."""
        self._base = self._link = undisturbed.replay = None
        self._origin = origin
