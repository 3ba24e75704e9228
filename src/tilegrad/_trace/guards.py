"""The Python state that a function can reach, and a quick check that it is as it was.

Code gets at state by name, or through containers. So starting from the function, its arguments and
the globals that it loads, we follow every item, and those attributes and closure cells whose names
occur in the lines that run. Each place is noted before a line can touch it. If all are unchanged
when the function returns, it has changed nothing, and while they stay so it would repeat itself.
"""

import collections
import enum
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tilegrad._tensor.base import TensorBase
from tilegrad._tensor.ragged import Ragged
from tilegrad._trace import purity

MOST_ITEMS, MOST_PLACES, LARGEST_ARRAY = 4096, 200_000, 4096
"""Beyond these, checking would take about as long as running the Python."""
MOST_UNPACKED = 16
"""So few items are checked fastest one by one."""

_MISSING = object()


class Wrapper:
    """An object of ours that only calls `_wrapped`."""

    _wrapped: Any


def _same(now: object, before: object) -> bool:
    if now is before:
        return True
    is_value = type(now) is type(before) and type(now) in purity.VALUES
    return (is_value or isinstance(now, np.number)) and repr(now) == repr(before)


def _same_items(now: Any, before: list[object]) -> bool:
    return len(now) == len(before) and all(map(_same, now, before))


def _attribute(owner: object, name: str) -> object:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # An empty slot, or an empty cell.
        return _MISSING


def _fingerprint(array: np.ndarray[Any, Any]) -> object:
    return array.shape, array.dtype, array.tobytes()


class _Places:
    """Places of one kind, with what they held and who first touched each."""

    def __init__(self) -> None:
        self.owners: list[Any] = []
        self.names: list[str] = []
        self.held: list[Any] = []
        self.notes: list[tuple[str, str]] = []

    def add(self, owner: object, name: str, held: object, note: tuple[str, str]) -> None:
        self.owners.append(owner)
        self.names.append(name)
        self.held.append(held)
        self.notes.append(note)

    def __iter__(self) -> Iterator[tuple[Any, str, Any]]:
        return zip(self.owners, self.names, self.held, strict=True)


class Guards:
    """`refuse(reason)` is told of anything that could change unseen. `line` is the one that runs.

    `tensors` are those that were reached, and `codes` the functions' code objects, by their ids.
    """

    def __init__(self, refuse: Callable[[str], None], line: str) -> None:
        self._refuse, self.line = refuse, line
        self.tensors: dict[int, TensorBase] = {}
        self.codes: dict[int, types.CodeType] = {}
        self._reached: dict[int, object] = {}
        self._names: set[str] = set()
        self._unnamed: collections.defaultdict[str, list[Callable[[], None]]]
        self._unnamed = collections.defaultdict(list)
        self._waiting: list[tuple[object, str]] = []
        self._noted: set[tuple[int, str]] = set()
        self._entries, self._classes, self._optional = _Places(), _Places(), _Places()
        self._items, self._keys, self._sizes = _Places(), _Places(), _Places()
        self._arrays, self._insides = _Places(), _Places()

    # Growing

    def has_reached(self, thing: object) -> bool:
        return id(thing) in self._reached

    def reach(self, thing: object, name: str) -> None:
        self._waiting.append((thing, name))
        self._explore()

    def mention(self, names: Iterable[str]) -> None:
        """Attributes go by their names, closure cells by `cell:` and theirs, and those of Python
        modules by `module:` and theirs.
        """
        for name in names:
            if name not in self._names:
                self._names.add(name)
                for follow in self._unnamed.pop(name, ()):
                    follow()
        self._explore()

    def mention_all(self, thing: Any) -> None:
        """For code that works out an attribute's name."""
        kind = type(thing)
        if isinstance(thing, types.ModuleType):
            if not purity.is_ours(thing.__name__):
                self._refuse(f"it looks up a name in the module {thing.__name__}")
            return
        classes = (thing if isinstance(thing, type) else kind).__mro__
        own = [vars(each) for each in classes if not purity.is_ours(each.__module__)]
        for namespace in [_attribute(thing, "__dict__"), *own]:
            if isinstance(namespace, Mapping):
                self.mention([name for name in namespace if not name.startswith(("__", "_abc"))])

    def load_global(self, frame: types.FrameType, name: str, *, follow: bool = True) -> None:
        self._entry(frame.f_globals, frame.f_globals, name, follow=follow)
        if follow and name not in frame.f_globals and name in frame.f_builtins:
            self._waiting.append((frame.f_builtins[name], name))
        self._explore()

    def _entry(
        self, owner: object, namespace: Mapping[str, Any], name: str, *, follow: bool = True
    ) -> None:
        if (id(owner), name) not in self._noted:
            self._noted.add((id(owner), name))
            held = namespace.get(name, _MISSING)
            self._entries.add(namespace, name, held, (self.line, name))
            if follow and held is not _MISSING:
                self._waiting.append((held, name))

    def _slot(self, owner: object, attribute: str, name: str) -> None:
        held = _attribute(owner, attribute)
        self._optional.add(owner, attribute, held, (self.line, name))
        if held is not _MISSING:
            self._waiting.append((held, name))

    def _when_named(self, name: str, follow: Callable[..., None], *arguments: Any) -> None:
        if name in self._names:
            follow(*arguments)
        else:
            self._unnamed[name].append(functools.partial(follow, *arguments))

    def _namespace(self, owner: object, namespace: Mapping[str, Any], prefix: str = "") -> None:
        for name in [each for each in namespace if each != "__dict__"]:
            self._when_named(f"{prefix}{name}", self._entry, owner, namespace, name)

    def _explore(self) -> None:
        while self._waiting:
            thing, name = self._waiting.pop()
            if id(thing) not in self._reached and not purity.is_constant(type(thing)):
                self._reached[id(thing)] = thing
                self._look_into(thing, name)
            if len(self._reached) + len(self._entries.held) > MOST_PLACES:
                self._refuse("it reaches too much state to check at each call")
                self._waiting.clear()

    def _follow(self, name: str, *things: object) -> None:
        self._waiting += [(each, name) for each in things]

    def _look_into(self, thing: Any, name: str) -> None:
        kind = type(thing)
        if kind is types.FunctionType:
            self._function(thing, name)
        elif kind is types.MethodType:
            self._follow(name, thing.__func__, thing.__self__)
        elif kind is types.BuiltinFunctionType:
            if not (thing.__self__ is None or isinstance(thing.__self__, types.ModuleType)):
                self._follow(thing.__name__, thing.__self__)
            elif not purity.is_pure_function(thing):
                self._refuse(f"it calls {thing.__name__}, which may do anything")
        elif kind in (staticmethod, classmethod):
            self._follow(name, thing.__func__)
        elif kind is property:
            self._follow(name, thing.fget, thing.fset, thing.fdel)
        elif kind is functools.partial:
            self._follow(name, thing.func, thing.args, thing.keywords)
        elif kind is np.ndarray and thing.nbytes <= LARGEST_ARRAY and not thing.dtype.hasobject:
            self._arrays.add(thing, name, _fingerprint(thing), (self.line, name))
        elif issubclass(kind, types.ModuleType):
            self._sizes.add(vars(thing), name, len(vars(thing)), (self.line, name))
            self._namespace(vars(thing), vars(thing), "module:")
        elif issubclass(kind, type):
            self._class(thing)
        elif issubclass(kind, Wrapper):
            self._follow(name, thing._wrapped)
        elif kind is Ragged:
            self._follow(name, *thing._parts)
        elif issubclass(kind, TensorBase):
            self.tensors[id(thing)] = thing
            self.follow_tensor(thing, name)
        elif purity.is_engine(kind.__module__) and not issubclass(kind, tuple):
            pass  # Such as a device or `no_grad()`.
        elif issubclass(kind, enum.Enum):
            self._instance_dict(thing, name)
            self._follow(name, thing._value_)
        elif kind is purity.GENERATOR_CONTEXT and hasattr(thing, "func"):
            # As a decorator it makes a new generator for each call, and never starts its own.
            self._slot(thing, "func", name)
            self._follow(name, kind, thing.args, thing.kwds)
        elif purity.is_plain(kind):
            self._object(thing, name)
        else:
            self._refuse(f"it uses {name!r}, a {kind.__name__}, which can change unseen")

    def follow_tensor(self, tensor: TensorBase, name: str) -> None:
        """Its values are inputs of the program, and may change."""
        for attribute in "_cell", "_views", "_origin", "_tap":
            self._insides.add(tensor, attribute, getattr(tensor, attribute), (self.line, name))
        self._instance_dict(tensor, name)
        self._follow(name, type(tensor))
        if tensor._tap is not None:
            self._follow("a hook", tensor._tap.hooks, tensor._tap.post_accumulate_hooks)
        if tensor._base is not None:
            self._follow(name, tensor._base[0])

    def _function(self, function: types.FunctionType, name: str) -> None:
        codes, is_ours = (
            [function.__code__],
            purity.is_ours(function.__globals__.get("__name__", "")),
        )
        for code in codes:
            self.codes[id(code)] = code
            codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for variable, cell in cells:
            if not is_ours:
                self._when_named(f"cell:{variable}", self._slot, cell, "cell_contents", variable)
            elif variable != "__class__":
                self._slot(cell, "cell_contents", variable)
        if not is_ours:
            for attribute in "__code__", "__defaults__", "__kwdefaults__":  # Reloading sets these.
                self._slot(function, attribute, name)
            self._instance_dict(function, name)

    def _class(self, kind: type) -> None:
        if purity.is_native(kind):
            if not purity.is_pure_class(kind):
                self._refuse(f"it uses {kind.__name__}, which may do anything")
            return
        namespace = vars(kind)
        if kind.__module__ in ("abc", "typing", "enum"):
            return
        self._follow(kind.__name__, *kind.__bases__, type(kind))
        self._namespace(kind, namespace)
        if not purity.is_ours(kind.__module__):
            self._keys.add(namespace, kind.__name__, list(namespace), (self.line, kind.__name__))
            methods = types.FunctionType, staticmethod, classmethod, Wrapper
            for name, held in list(namespace.items()):  # Python calls these without naming them.
                if name.startswith("__") and isinstance(held, methods):
                    self._entry(kind, namespace, name)

    def _instance_dict(self, thing: object, name: str) -> None:
        if isinstance(namespace := _attribute(thing, "__dict__"), dict):
            if namespace:
                self._keys.add(namespace, name, list(namespace), (self.line, name))
                self._namespace(thing, namespace)
            else:
                self._sizes.add(namespace, name, 0, (self.line, name))

    def _object(self, thing: Any, name: str) -> None:
        kind = type(thing)
        if isinstance(thing, purity.CONTAINERS):
            self._container(thing, name)
        if kind not in purity.CONTAINERS:
            self._classes.add(thing, name, kind, (self.line, name))
            self._follow(name, kind)
            self._instance_dict(thing, name)
            for base in kind.__mro__:
                for slot, held in vars(base).items():
                    if type(held) is types.MemberDescriptorType and not slot.startswith("__"):
                        self._when_named(slot, self._slot, thing, slot, slot)
        if isinstance(thing, collections.defaultdict):
            self._follow(name, thing.default_factory)

    def _container(self, thing: Any, name: str) -> None:
        if isinstance(thing, dict):
            kind: Any = (
                collections.OrderedDict if isinstance(thing, collections.OrderedDict) else dict
            )
            parts = [kind.keys(thing), kind.values(thing)]
        else:
            parts = [thing]
        if len(parts[0]) > MOST_ITEMS:
            self._refuse(f"it uses {name!r}, which has too many items to check at each call")
            return
        if not isinstance(thing, tuple | frozenset):
            if not len(parts[0]):
                sized = thing if type(thing) in purity.CONTAINERS else parts[0]
                self._sizes.add(sized, name, 0, (self.line, name))
            for part in parts if len(parts[0]) else ():
                self._items.add(part, name, list(part), (self.line, name))
        self._follow(name, *itertools.chain(*parts))

    # Checking

    def first_change(self) -> tuple[str, str] | None:
        """The line that first touched something that has changed since, and its name."""
        readers: list[tuple[_Places, Callable[[Any, str, Any], bool]]] = [
            (self._entries, lambda owner, name, held: _same(owner.get(name, _MISSING), held)),
            (self._classes, lambda owner, _, held: type(owner) is held),
            (self._insides, lambda owner, name, held: getattr(owner, name) is held),
            (self._optional, lambda owner, name, held: _same(_attribute(owner, name), held)),
            (self._sizes, lambda owner, _, held: len(owner) == held),
            (self._items, lambda owner, _, held: _same_items(owner, held)),
            (self._keys, lambda owner, _, held: list(owner) == held),
            (self._arrays, lambda owner, _, held: _fingerprint(owner) == held),
        ]
        for places, is_unchanged in readers:
            for place, note in zip(places, places.notes, strict=True):
                if not is_unchanged(*place):
                    return note
        return None

    def tensors_check(self) -> Callable[[], bool]:
        """A function that says whether the tensors are made of what they were."""
        owners, names, held = self._insides.owners, self._insides.names, self._insides.held
        return lambda: all(map(operator.is_, map(getattr, owners, names), held))

    def check(self) -> Callable[[], bool]:
        """A function that says whether all else is as it was.

        It runs before every replay, so it is generated: one short test for each place.
        """
        known: dict[str, Any] = {"same": _same, "attribute": _attribute, "print_of": _fingerprint}
        known["is_"] = operator.is_

        def named(thing: object) -> str:
            known[name := f"x{len(known)}"] = thing
            return name

        def holds(place: str, held: object) -> str:
            if not (type(held) in purity.VALUES or isinstance(held, np.number)):
                return f"{place} is {named(held)}"
            return f"({place} is {(name := named(held))} or same({place}, {name}))"

        tests = [f"not any({named([owner for owner, _, size in self._sizes if not size])})"]
        tests += [f"len({named(owner)}) == {size}" for owner, _, size in self._sizes if size]
        tests += [f"[*{named(owner)}] == {named(keys)}" for owner, _, keys in self._keys]
        for owner, key, held in self._entries:
            if held is _MISSING:
                tests.append(f"{named(key)} not in {named(owner)}")
            else:
                tests.append(holds(f"{named(owner)}[{named(key)}]", held))
        tests += [holds(f"type({named(owner)})", held) for owner, _, held in self._classes]
        for owner, name, held in self._optional:
            if type(owner) in (types.CellType, types.FunctionType) and held is not _MISSING:
                tests.append(holds(f"{named(owner)}.{name}", held))
            else:
                tests.append(holds(f"attribute({named(owner)}, {named(name)})", held))
        tests += [f"print_of({named(x)}) == {named(held)}" for x, _, held in self._arrays]
        body = []
        for owner, _, held in self._items:
            if len(held) <= MOST_UNPACKED:
                items = [f"item{n}" for n in range(len(held))]
                body.append(f"[{', '.join(items)}] = {named(owner)}")
                body.append(f"if not ({' and '.join(map(holds, items, held))}): return False")
            else:
                pairs = f"{named(owner)}, {named(held)}"
                tests.append(f"len({named(owner)}) == {len(held)}")
                tests.append(f"all(map(is_, {pairs})) or all(map(same, {pairs}))")
        body += [f"if not ({test}): return False" for test in tests]
        lines = [
            "def check():",
            "    try:",
            *(f"        {line}" for line in body),
            "        return True",
            "    except (KeyError, ValueError):",  # A name is gone, or a length has changed.
            "        return False",
        ]
        exec("\n".join(lines), known)
        check: Callable[[], bool] = known.pop("check")
        return check
