"""Names the state that the functions share, as a checkpoint written in Python would name it."""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilegrad._errors import InputError, listed
from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import Array
from tilegrad._runtime.cell import Cell
from tilegrad._tensor.factories import tensor
from tilegrad._tensor.files import save
from tilegrad._tensor.tensor import Tensor
from tilegrad.native._capture import Capture, StaticBuffer
from tilegrad.nn import Module
from tilegrad.optim import Optimizer
from tilegrad.optim._fused import FusedOptimizer

Owner = Module | Optimizer | Tensor
RANDOM = "random"


@dataclass(frozen=True)
class StateTensor:
    """A tensor of the state file. Where a file leaves out its `part`, it repeats `initial`."""

    name: str
    buffer: StaticBuffer
    part: str
    initial: bytes


@dataclass(frozen=True)
class RateTerm:
    """An element of an optimizer's numbers that is `base + slope * lr`, for one group's lr."""

    group: int
    vector: StaticBuffer
    position: int
    base: float
    slope: float


@dataclass(frozen=True)
class State:
    """`variables` are in the order of their data in a file with this `header`.

    `parts` says of each whether a file may leave it out. `constants` have the values of tensors
    that no file holds, and `groups` describe the optimizers' parameter groups.
    """

    header: bytes
    variables: list[StateTensor]
    parts: dict[str, bool]
    implied_prefix: str
    constants: dict[StaticBuffer, Array]
    random: StaticBuffer | None
    groups: list[str]
    rate_terms: list[RateTerm]


def check_owners(named: Mapping[str, Owner]) -> None:
    for name, owner in named.items():
        if not isinstance(name, str) or not isinstance(owner, Owner):
            raise TypeError(
                f"state maps names to modules, optimizers or tensors, not {name!r} to a "
                f"{type(owner).__name__}"
            )
    if RANDOM in named:
        raise InputError(f"the state file has its own {RANDOM!r}; give that part another name")


def owners_of(capture: Capture, named: Mapping[str, Owner]) -> dict[str, Owner]:
    """The `named` parts of the state, and all others under names that say what they are."""
    owners = dict(named)
    covered = {cell for owner in owners.values() for cell in _cells_of(owner)}

    def add(kind: str, owner: Owner) -> None:
        names = itertools.chain([kind], (f"{kind}_{n}" for n in itertools.count(2)))
        owners[next(name for name in names if name not in owners)] = owner
        covered.update(_cells_of(owner))

    modules = [each for each in capture.reached.values() if isinstance(each, Module)]
    children = {id(child) for module in modules for child in module.children()}
    for module in modules:
        if id(module) not in children and not covered.issuperset(_cells_of(module)):
            add("model", module)
    for each in capture.reached.values():
        if isinstance(each, Optimizer) and not any(each is owner for owner in owners.values()):
            add("optimizer", each)
    covered.update(buffer._cell for module in modules for buffer in module.buffers())
    for cell in capture.cells:
        if cell in capture.written and cell not in covered:
            add("tensor", Tensor._over(cell))
    return owners


def _contents(owner: Owner) -> Any:
    return owner if isinstance(owner, Tensor) else owner.state_dict()


def _tensors(name: str, thing: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(thing, Tensor):
        yield name, thing
    elif isinstance(thing, Mapping | list | tuple):
        for key, item in thing.items() if isinstance(thing, Mapping) else enumerate(thing):
            yield from _tensors(f"{name}.{key}", item)


def _cells_of(owner: Owner) -> list[Cell]:
    return [each._cell for _, each in _tensors("", _contents(owner))]


def are_optimizers_new(owners: Mapping[str, Owner]) -> bool:
    """Whether there are optimizers, and none has any state yet."""
    optimizers = [each for each in owners.values() if isinstance(each, Optimizer)]
    return bool(optimizers) and not any(map(_cells_of, optimizers))


def write_state(path: Path, owners: Mapping[str, Owner], random: StaticBuffer | None) -> None:
    contents = {name: _contents(owner) for name, owner in owners.items()}
    save(contents | ({RANDOM: tensor(random.values)} if random else {}), path)


def describe(capture: Capture, owners: Mapping[str, Owner], written: Path) -> State:
    """The state's tables. `written` is the file that `write_state` made of these owners."""
    variables = list(_variables(capture, owners))
    with written.open("rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
    entries = json.loads(header)
    del entries["__metadata__"]
    known = {each.name for each in variables}
    if odd := [name for name in entries if name not in known or "\0" in name]:
        raise InputError(
            f"the state holds {listed(sorted(odd))}, and C can keep only tensors with distinct "
            "names that have no NUL in them; rename or remove that"
        )
    variables.sort(key=lambda each: entries[each.name]["data_offsets"])

    saved = {each.buffer for each in variables}
    unsaved = {cell: buffer for cell, buffer in capture.cells.items() if buffer not in saved}
    models = [name for name, owner in owners.items() if isinstance(owner, Module)]
    parts = {name: isinstance(owner, FusedOptimizer) for name, owner in owners.items()}
    groups, terms = _learning_rates(capture, owners)
    return State(
        header=header,
        variables=variables,
        parts=parts | {RANDOM: True},
        implied_prefix=f"{models[0]}." if len(models) == 1 else "",
        constants={buffer: cell.current().download() for cell, buffer in unsaved.items()},
        random=capture.random,
        groups=groups,
        rate_terms=terms,
    )


def _variables(capture: Capture, owners: Mapping[str, Owner]) -> Iterator[StateTensor]:
    for part, owner in owners.items():
        for name, each in _tensors(part, _contents(owner)):
            if each._views:
                raise InputError(
                    f"{name!r} is a view of another tensor, and C saves only whole ones; give it "
                    "memory of its own with .clone()"
                )
            kind, start = name.rpartition(".")[2], 0.0
            if isinstance(owner, FusedOptimizer) and kind != "step":
                start = owner._initial(kind)
            initial = np.full(8 // each.dtype.itemsize, start, dtypes.to_numpy(each.dtype))
            yield StateTensor(name, capture.buffer_of(each._cell), part, initial.tobytes())
    if (random := capture.random) and random.values is not None:
        yield StateTensor(RANDOM, random, RANDOM, random.values.tobytes())


def _learning_rates(
    capture: Capture, owners: Mapping[str, Owner]
) -> tuple[list[str], list[RateTerm]]:
    """The optimizers' parameter groups, and how their numbers follow from each group's rate.

    Every number is linear in the rate, so two rates give its line. One is a power of two so large
    that the slope loses no digit to the base.
    """
    groups: list[str] = []
    terms, large = [], 2.0**200
    for name, optimizer in owners.items():
        if not isinstance(optimizer, FusedOptimizer):
            continue
        optimizer._refresh()
        pairs = zip(optimizer.param_groups, optimizer._current, strict=True)
        for number, (group, (_, coefficients)) in enumerate(pairs):
            low, high = (optimizer._numbers({**group, "lr": lr}).values() for lr in (0, large))
            cells = [each._cell for each in coefficients.tensors.values()]
            terms += [
                RateTerm(len(groups), capture.cells[cell], position, base, (top - base) / large)
                for position, (base, top) in enumerate(zip(low, high, strict=True))
                for cell in cells
                if top != base and cell in capture.cells
            ]
            groups.append(f"{name}.param_groups[{number}], at {group['lr']:g}")
    return (groups, terms) if terms else ([], [])
