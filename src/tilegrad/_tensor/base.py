"""What a tensor is made of. `Tensor` adds the methods that users call."""

from typing import Any, Final, Self

from tilegrad._runtime.cell import Cell
from tilegrad._runtime.operations import TensorType
from tilegrad._runtime.storage import undisturbed
from tilegrad._tensor.views import ViewStep

LEAF: Final = "leaf"
"""The origin of a tensor that collects its gradient."""


class TensorBase:
    """A `_cell`, seen through `_views`. Tensors alias if they have one cell.

    `_origin` is where its gradient goes: nowhere (None), to itself (LEAF) or into a History. A view
    that shares its base's gradient has none of its own. Its `_base` is that tensor, and how many
    of the views are that tensor's. `_spare` is a gradient that was cleared, kept for its memory.
    """

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_base",
        "_cell",
        "_grad",
        "_origin",
        "_spare",
        "_type",
        "_views",
    )

    _cell: Cell
    _type: TensorType
    _views: tuple[ViewStep, ...]
    _base: tuple["TensorBase", int] | None
    _origin: Any
    _grad: Any
    _spare: Any

    @classmethod
    def _over(cls, cell: Cell, views: tuple[ViewStep, ...] = ()) -> Self:
        """A tensor that no gradient flows through."""
        tensor = object.__new__(cls)
        tensor._cell, tensor._views = cell, views
        tensor._type = views[-1].view.type if views else cell.type
        tensor._base = tensor._origin = tensor._grad = tensor._spare = None
        return tensor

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
        self._base, self._origin, undisturbed.replay = None, origin, None
