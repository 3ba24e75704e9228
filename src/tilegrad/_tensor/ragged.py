"""Batches of sequences of different lengths."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import Array, DType
from tilegrad._graph.node import Node
from tilegrad._graph.ops import Segments
from tilegrad._runtime.tape import thread
from tilegrad._tensor.factories import as_tensor, tensor
from tilegrad._tensor.recording import narrowed
from tilegrad._tensor.tensor import Tensor, record, record_many

LEAST_ROWS = 32


def _described(count: int, values: Tensor | Node) -> str:
    shape = ", ".join(["length", *map(str, values.shape[1:])])
    return f"{count} of [{shape}], dtype={values.dtype}"


class Ragged:
    """A batch of sequences, stored one after another. `tg.ragged` makes one."""

    __slots__ = ("_lengths", "_starts", "_steps", "_values")

    def __init__(self, values: Tensor, starts: Tensor, lengths: Tensor, steps: int) -> None:
        self._values, self._starts, self._lengths, self._steps = values, starts, lengths, steps

    @property
    def lengths(self) -> Array:
        return self._lengths._values().astype(np.int64)

    @property
    def dtype(self) -> DType:
        return self._values.dtype

    @property
    def device(self) -> str:
        return self._values.device

    def __len__(self) -> int:
        return len(self._lengths)

    def __repr__(self) -> str:
        return f"ragged({_described(len(self), self._values)}, device='{self.device}')"

    def tolist(self) -> list[Array]:
        """The sequences, as NumPy arrays."""
        values, runs = self._values._values(), zip(self._starts.tolist(), self.lengths, strict=True)
        return [values[start : start + length] for start, length in runs]

    def to(self, device: str) -> "Ragged":
        return self._of(*(part.to(device=device) for part in self._parts))

    def cpu(self) -> "Ragged":
        return self.to("cpu")

    def detach(self) -> "Ragged":
        return self._with(self._values.detach())

    def relu(self) -> "Ragged":
        return self._with(self._values.relu())

    def sigmoid(self) -> "Ragged":
        return self._with(self._values.sigmoid())

    def tanh(self) -> "Ragged":
        return self._with(self._values.tanh())

    def softmax(self, dim: int, dtype: DType | None = None) -> "Ragged":
        return self._with(self._values.softmax(self._feature_axis(dim), dtype))

    def log_softmax(self, dim: int, dtype: DType | None = None) -> "Ragged":
        return self._with(self._values.log_softmax(self._feature_axis(dim), dtype))

    def __add__(self, other: "Ragged") -> "Ragged":
        return self._with(self._values + self._beside(other, "a sum"))

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "Ragged":
        return self._with(self._values.unflatten(self._feature_axis(dim), sizes))

    def flatten(self, start_dim: int) -> "Ragged":
        return self._with(self._values.flatten(self._feature_axis(start_dim)))

    def _beside(self, other: object, what: str) -> Tensor:
        """The rows of another batch, which must line up with these."""
        if not isinstance(other, Ragged):
            raise TypeError(f"{what} cannot mix a ragged batch with a {type(other).__name__}")
        if other._starts is not self._starts or other._lengths is not self._lengths:
            raise ValueError(f"{what} takes ragged batches that come step by step from one batch")
        return other._values

    def _feature_axis(self, dim: int) -> int:
        """Dimensions count as in [batch, length, features]."""
        if dim in (0, 1) or dim <= -self._values.ndim:
            raise ValueError(f"dimension {dim} of {self} is not one of its features; use dim=-1")
        return dim - (dim > 0)

    @property
    def _parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._values, self._starts, self._lengths

    def _of(self, values: Tensor, starts: Tensor, lengths: Tensor) -> "Ragged":
        return Ragged(values, starts, lengths, self._steps)

    def _with(self, values: Tensor) -> "Ragged":
        return self._of(values, self._starts, self._lengths)

    def _ending_in(self, features: tuple[int, ...], what: str) -> Tensor:
        """The rows, for an operation over their last `features`."""
        if self._values.shape[1:][-len(features) :] != features:
            raise ValueError(f"this {what} layer takes {list(features)} features, unlike {self}")
        return self._values


class RaggedNodes(NamedTuple):
    """A ragged batch inside an operation."""

    values: Node
    segments: Segments

    def __repr__(self) -> str:
        return f"ragged({_described(self.segments.count, self.values)})"

    def items(self, what: str, *features: str) -> Node:
        """The rows, for an operation that takes items of shape [length, *features]."""
        if self.values.rank != 1 + len(features):
            wanted = ", ".join(["length", *features])
            raise ValueError(f"{what} takes ragged items of shape [{wanted}], not {self}")
        return self.values


def _on_ragged(
    function: Callable[..., Any],
    steps: int,
    values: Node,
    starts: Node,
    lengths: Node,
    *others: Any,
) -> Any:
    result = function(RaggedNodes(values, Segments(starts, lengths, steps)), *others)
    if not isinstance(result, RaggedNodes):
        return result
    return [result.values, result.segments.starts, result.segments.lengths, result.segments.steps]


def record_on_batch(function: Callable[..., Any], input: Tensor | Ragged, *others: Any) -> Any:
    """As `record`, for a function whose first argument may be RaggedNodes, and then its result."""
    if not isinstance(input, Ragged):
        return record_many(function, input, *others)
    result: Any = record_many(_on_ragged, function, input._steps, *input._parts, *others)
    return Ragged(*result) if isinstance(result, list) and isinstance(result[-1], int) else result


Batch = TypeVar("Batch", Tensor, Ragged)
P = ParamSpec("P")


def stepwise(
    function: Callable[Concatenate[Tensor, P], Tensor],
) -> Callable[Concatenate[Batch, P], Batch]:
    """Let a function that treats every step of a sequence alike take ragged batches too."""

    @functools.wraps(function)
    def either(input: Any, *args: P.args, **kwargs: P.kwargs) -> Any:
        if isinstance(input, Ragged):
            return input._with(function(input._values, *args, **kwargs))
        return function(input, *args, **kwargs)

    return either  # type: ignore[return-value]


def _bucket(steps: int) -> int:
    """`steps` rounded up to one of four sizes per doubling, which pads by a tenth on average."""
    unit = 1 << max(steps.bit_length() - 3, 0)
    return max(LEAST_ROWS, -(-steps // unit) * unit)


def _common_features(items: list[Any]) -> tuple[int, ...]:
    """An empty list has no features of its own, and goes with any."""
    features = {item.shape[1:] for item in items if item.shape != (0,)} or {()}
    if len(features) > 1 or any(not item.shape for item in items):
        found = ", ".join(str(list(each)) for each in list({x.shape: 0 for x in items})[:6])
        raise ValueError(
            "the sequences of a ragged batch have shape [length] or [length, features], and may "
            f"differ only in length; these include {found}"
        )
    common: tuple[int, ...] = features.pop()
    return common


def _packed(rows: int, *parts: Node) -> Node:
    joined = ops.concat(parts, 0)
    return ops.pad(joined, [0] * joined.rank, (rows, *joined.shape[1:]))


def ragged(
    sequences: Iterable[Any], device: str | None = None, *, dtype: DType | None = None
) -> Ragged:
    """A batch of lists, arrays or tensors of shape [length] or [length, features].

    Gradients flow back to tensors that require them.
    """
    items = [each if isinstance(each, Tensor) else np.asarray(each) for each in sequences]
    if not items:
        raise ValueError("a ragged batch needs at least one sequence")
    features = _common_features(items)
    lengths = np.array([len(item) for item in items], np.int32)
    rows = _bucket(int(np.maximum(lengths, 1).sum()))
    tensors = [item for item in items if isinstance(item, Tensor)]
    device = device or (tensors[0].device if tensors else None)
    filled = [item for item in items if len(item)]
    if filled and tensors and (thread.call or any(x.requires_grad for x in tensors)):
        values = record(_packed, rows, *(as_tensor(item, dtype, device) for item in filled))
    else:
        arrays = [x._values() if isinstance(x, Tensor) else x for x in filled or items]
        blank = arrays[0].dtype if filled or features or tensors else np.int64
        filler = np.zeros((rows - lengths.sum(), *features), blank)
        packed = np.concatenate([*arrays[: len(filled)], filler])
        values = tensor(
            packed if dtype or tensors else narrowed(packed), dtype=dtype, device=device
        )
    starts = np.cumsum(lengths, dtype=np.int32) - lengths
    return Ragged(values, tensor(starts, device=device), tensor(lengths, device=device), rows)
