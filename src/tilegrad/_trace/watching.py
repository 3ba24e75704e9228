"""Follows a function line by line while it runs, and tells the guards what each line can touch."""

import collections
import contextlib
import dis
import gc
import re
import sys
import types
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilegrad._runtime import effects
from tilegrad._runtime.calls import Call
from tilegrad._trace import purity
from tilegrad._trace.guards import Guards

_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR"
_GLOBALS = (
    "LOAD_GLOBAL",
    "STORE_GLOBAL",
    "DELETE_GLOBAL",
    "LOAD_NAME",
    "LOAD_FROM_DICT_OR_GLOBALS",
)
_VARIABLES = "LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF", "LOAD_GLOBAL"
_MEMBERS = "_parameters", "_buffers", "_modules"
"""A module finds its members in these, without a line that names them."""
_WRITERS = "tofile", "dump"
_UNFOLLOWED = "it looks up an attribute of an object that cannot be followed"
_BY_NAME = "getattr", "hasattr", "setattr", "delattr"
_INSIDES = "__dict__", "__globals__", "__closure__", "__builtins__", "__subclasses__", "f_globals"


def _is_callee(load: dis.Instruction) -> bool:
    """The lowest bit of LOAD_GLOBAL's argument says that a call follows."""
    return bool((load.arg or 0) & 1)


@dataclass
class _Line:
    """`looked_into` are dotted paths to objects in which it looks up a name that it works out."""

    attributes: list[str] = field(default_factory=list)
    cells: list[str] = field(default_factory=list)
    globals: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    stores: list[str] = field(default_factory=list)
    looked_into: list[list[str]] = field(default_factory=list)
    obstacle: str | None = None

    def add(self, instructions: Sequence[dis.Instruction], position: int) -> None:
        kind, name = instructions[position].opname, instructions[position].argval
        if kind.startswith(("STORE_", "DELETE_")):
            names = name if isinstance(name, tuple) else [name]
            self.stores += [each for each in names if isinstance(each, str)]
        if kind in _ATTRIBUTES or kind == "IMPORT_FROM":
            self.attributes.append(name)
            if name in _INSIDES:
                self.obstacle = f"it reads {name}, through which anything can be reached"
            elif name in _WRITERS:
                self.obstacle = f"it calls {name}, which writes a file"
        elif kind.endswith("DEREF"):
            self.cells.append(f"cell:{name}")
        elif kind == "LOAD_GLOBAL" and name in _BY_NAME and _is_callee(instructions[position]):
            self._add_lookup(instructions[position + 1 : position + 16])
        elif kind in _GLOBALS:
            self.globals.append(name)
        elif kind == "IMPORT_NAME":
            is_relative = instructions[position - 2].argval != 0
            self.imports.append("." if is_relative else name)
        elif kind == "LOAD_CONST" and isinstance(name, str):  # Such as "{0.rate}".format
            self.attributes += re.findall(r"\.(\w+)", "".join(re.findall(r"\{.*?\}", name)))
        elif kind == "MATCH_CLASS":
            self.obstacle = "it matches a class pattern, whose attributes cannot be followed"

    def _add_lookup(self, following: Sequence[dis.Instruction]) -> None:
        """After `getattr`: a dotted name, and then an attribute's name that may be a literal."""
        first, *rest = [each for each in following if each.opname != "PUSH_NULL"]
        if first.opname.count("LOAD_FAST") == 2:  # From Python 3.13 on, two loads may be one.
            self.looked_into.append([first.argval[0]])
            if not (
                rest[0].opname == "CALL" or rest[0].opname.startswith(("LOAD_CONST", "LOAD_FAST"))
            ):
                self.obstacle = _UNFOLLOWED
            return
        path = [first.argval]
        while rest and rest[0].opname == "LOAD_ATTR":
            path.append(rest.pop(0).argval)
        kinds = [each.opname for each in rest[:3]] + [""] * 3
        if first.opname not in _VARIABLES or not kinds[0].startswith("LOAD_"):
            self.obstacle = _UNFOLLOWED
            return
        is_last = "CALL" in kinds[1] or (kinds[1].startswith("LOAD_") and "CALL" in kinds[2])
        if kinds[0] == "LOAD_CONST" and isinstance(rest[0].argval, str) and is_last:
            self.attributes.append(rest[0].argval)
        elif "SUBSCR" in kinds[1]:
            self.obstacle = _UNFOLLOWED
        else:
            self.looked_into.append(path)


_analysed: weakref.WeakKeyDictionary[types.CodeType, dict[int | None, _Line]]
_analysed = weakref.WeakKeyDictionary()


def _lines_of(code: types.CodeType) -> dict[int | None, _Line]:
    if code not in _analysed:
        lines: dict[int | None, _Line] = collections.defaultdict(_Line)
        instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
        for position, each in enumerate(instructions):
            lines[each.positions and each.positions.lineno].add(instructions, position)
        _analysed[code] = lines
    return _analysed[code]


class Watcher:
    """The user's code and any library's are watched in full. Of tilegrad's modules and models only
    the attributes are, since their globals never change.
    """

    def __init__(self, call: Call, function: Any) -> None:
        code = getattr(function, "__code__", None)
        start = f"{code.co_filename}, line {code.co_firstlineno}" if code else repr(type(function))
        self._call, self.guards = call, Guards(self._refuse, start)
        self._seen: set[tuple[int, int]] = set()
        self._stores: dict[str, str] = {}
        self.guards.mention(_MEMBERS)
        self.guards.reach(function, "the function")

    def _refuse(self, reason: str) -> None:
        self._call.needs_python(reason, self.guards.line)

    def refuse_changes(self) -> None:
        """After the function has returned."""
        if change := self.guards.first_change():
            line, name = change
            self._call.needs_python(f"it changes {name!r}", self._stores.get(name, line))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Finalizers are held back meanwhile, so that they do not count as the function's."""
        earlier, collects, own = sys.gettrace(), gc.isenabled(), self._enter
        gc.disable()
        sys.settrace(own)
        try:
            yield
        finally:
            if sys.gettrace() in (own, None):  # A debugger that was started inside goes on.
                sys.settrace(earlier)
            else:
                self._refuse("a debugger is running")
            if collects:
                gc.enable()

    def _enter(self, frame: types.FrameType, event: str, argument: object) -> Any:
        if self._call.watched is None:
            sys.settrace(None)
            return None
        module = frame.f_globals.get("__name__") or ""
        if purity.reports_itself(module) or effects.are_collected():
            return None
        if purity.is_ours(module):
            return self._our_line
        if (caller := frame.f_back) is None or caller.f_trace == self._users_line:
            return self._users_line
        is_standard = module.partition(".")[0] in sys.stdlib_module_names
        if is_standard and purity.is_engine(caller.f_globals.get("__name__") or ""):
            return None
        # Our code calls the user's back, but it also calls NumPy's, which was not reached.
        return self._users_line if id(frame.f_code) in self.guards.codes else None

    def _new_line(self, frame: types.FrameType, event: str) -> _Line | None:
        if event != "line" or self._call.watched is None:
            return None
        return _lines_of(frame.f_code)[frame.f_lineno]

    def _is_first_visit(self, frame: types.FrameType) -> bool:
        place = id(frame.f_code), frame.f_lineno
        is_first = place not in self._seen
        self._seen.add(place)
        self.guards.codes.setdefault(id(frame.f_code), frame.f_code)  # So its id stays its own.
        return is_first

    def _our_line(self, frame: types.FrameType, event: str, argument: object) -> Any:
        if (
            event == "line"
            and self._is_first_visit(frame)
            and (line := self._new_line(frame, event))
        ):
            self.guards.mention(line.attributes)
        return self._our_line

    def _users_line(self, frame: types.FrameType, event: str, argument: object) -> Any:
        if line := self._new_line(frame, event):
            guards = self.guards
            guards.line = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
            if self._is_first_visit(frame):
                self._stores |= dict.fromkeys(line.stores, guards.line)
                guards.mention([*line.cells, *line.attributes])
                guards.mention([f"module:{name}" for name in line.attributes])
                for name in line.imports:
                    self._imported(name)
                if line.obstacle:
                    self._refuse(line.obstacle)
            for name in line.globals:  # One code object may run with several sets of globals.
                guards.load_global(frame, name)
            for path in line.looked_into:
                if path[0] in line.stores:  # It may be another object by the time of the look-up.
                    self._refuse(_UNFOLLOWED)
                self._looked_into(frame, path)
        return self._users_line

    def _imported(self, name: str) -> None:
        if name not in sys.modules:
            self._refuse("it imports a module")
            return
        self.guards.mention([f"module:{part}" for part in name.split(".")])
        self.guards.reach(sys.modules[name.partition(".")[0]], name)

    def _looked_into(self, frame: types.FrameType, path: Sequence[str]) -> None:
        first, *others = path
        missing = object()
        thing = frame.f_locals.get(first, frame.f_globals.get(first, missing))
        for name in others:
            own = getattr(thing, "__dict__", {})
            thing = own.get(name, own.get("_modules", {}).get(name, missing))
        if thing is missing:
            self._refuse(_UNFOLLOWED)
        else:
            self.guards.mention_all(thing)
