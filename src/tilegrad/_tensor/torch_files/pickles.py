"""Builds plain data from a pickle's instructions.

Python's own unpickler is not used even in restricted form: it can be made to allocate without
bound, to overflow the C stack while hashing, and to set attributes of whatever it is allowed to
name. Here a name is never imported. It is only looked up in the caller's tables.
"""

import pickletools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

MOST_KEY_LENGTH, MOST_KEY_PARTS, MOST_COLLISIONS = 4096, 64, 64
ITEM_BYTES = 32
"""About what an item of a container takes in memory."""

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_TUPLE": tuple, "EMPTY_DICT": dict, "EMPTY_SET": set}


class Refused(ValueError):
    """The file may be whole, but is not read. The message follows the file's name."""


class Internal:
    """The base of what only serves to build other objects, and may not be part of a result."""


@dataclass(frozen=True)
class Name(Internal):
    """A class or function, by its dotted name."""

    text: str


@dataclass
class Unbuilt(Internal):
    """An object whose state is still to come. `build` makes its `value` from that."""

    build: Callable[[Any], Any]
    value: Any = None


class Allowance:
    """How many bytes reading a file may take. A pickle can ask for one copy any number of times."""

    def __init__(self, file_bytes: int) -> None:
        self._left = 32 * file_bytes + 2**27

    def spend(self, nbytes: int) -> None:
        self._left -= nbytes
        if self._left < 0:
            raise Refused(
                "would take over 32 times its size in memory; if its tensors are overlapping "
                "views, save a .clone() of each"
            )


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _is_simple(key: object) -> bool:
    if isinstance(key, str | bytes):
        return len(key) <= MOST_KEY_LENGTH
    if isinstance(key, int):
        return key.bit_length() <= MOST_KEY_LENGTH
    return key is None or isinstance(key, float)


def _latin1(text: str, encoding: str) -> bytes:
    require(isinstance(encoding, str) and encoding == "latin1", "bytes are in an unknown encoding")
    return str.encode(text, "latin1")


def _bytes(data: bytes = b"") -> bytes:
    require(isinstance(data, bytes), "bytes are made of something else")
    return data


class Keys:
    """Refuses the keys of dicts and sets that would be slow to hash, or to tell from the others."""

    def __init__(self) -> None:
        self._by_hash: defaultdict[int, set[Any]] = defaultdict(set)

    def checked(self, key: Any) -> Any:
        is_tuple = isinstance(key, tuple) and len(key) <= MOST_KEY_PARTS
        if not all(map(_is_simple, key if is_tuple else [key])):
            raise Refused("has a key that is not a number, a string or a short tuple of those")
        alike = self._by_hash[hash(key)]
        alike.add(key)
        require(len(alike) <= MOST_COLLISIONS, "too many keys have one hash")
        return key

    def listed(self, keys: Any) -> list[Any]:
        require(isinstance(keys, list | tuple), "a set's items are not in a list")
        return [self.checked(key) for key in keys]

    def pairs(self, pairs: Any) -> list[tuple[Any, Any]]:
        is_listed = isinstance(pairs, list | tuple)
        require(is_listed and all(isinstance(x, list | tuple) for x in pairs), "items are no pairs")
        return [(self.checked(key), value) for key, value in pairs]


class Reader:
    """`functions` are those that a pickle may call by name, and `constants` what other names mean.

    `persistent` gives the object for an id that refers to something outside the pickle.
    """

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Any]],
        constants: Mapping[str, Any],
        persistent: Callable[[Any], Any],
        allowance: Allowance,
    ) -> None:
        self._keys = keys = Keys()
        self._functions: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": lambda pairs=(): OrderedDict(keys.pairs(pairs)),
            "collections.Counter": lambda counts: Counter(dict.copy(counts)),
            "builtins.set": lambda items=(): set(keys.listed(items)),
            "builtins.frozenset": lambda items=(): frozenset(keys.listed(items)),
            "builtins.bytes": _bytes,
            "builtins.bytearray": lambda data=b"": bytearray(_bytes(data)),
            "_codecs.encode": _latin1,
            **functions,
        }
        self._constants, self._persistent, self._allowance = constants, persistent, allowance
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def read(self, file: Any) -> Any:
        """The next pickle in a file whose `read` allocates no more than there is to read."""
        self._stack, self._below_marks, self._memo = [], [], {}
        for opcode, argument, _ in pickletools.genops(file):
            self._follow(opcode.name, argument)
        require(len(self._stack) == 1 and not self._below_marks, "a pickle is incomplete")
        return self._stack.pop()

    def _marked(self) -> list[Any]:
        items, self._stack = self._stack, self._below_marks.pop()
        return items

    def _popped(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _top(self, kind: type) -> Any:
        require(isinstance(self._stack[-1], kind), f"a {kind.__name__} is missing")
        return self._stack[-1]

    def _named(self, module: str, name: str) -> Any:
        require(isinstance(module, str) and isinstance(name, str), "a name is not a string")
        text = f"{'builtins' if module == '__builtin__' else module[:100]}.{name[:100]}"
        if text in self._constants:
            return self._constants[text]
        if text not in self._functions:
            raise Refused(
                f"holds {text!r}, and only dense tensors of tilegrad's types and plain data are "
                "read; for a model or optimizer, save its .state_dict()"
            )
        return Name(text)

    def _called(self, function: Any, arguments: Any) -> Any:
        require(isinstance(function, Name) and type(arguments) is tuple, "a call is malformed")
        require(len(arguments) <= 8, "a call has too many arguments")
        for each in arguments:
            if isinstance(each, str | bytes | bytearray):
                self._allowance.spend(len(each))
            elif isinstance(each, list | tuple | dict | set | frozenset):
                self._allowance.spend(len(each) * ITEM_BYTES)
        return self._functions[function.text](*arguments)

    def _build(self, state: Any) -> None:
        """An OrderedDict's state is the versions of a model's layers, which nothing here needs."""
        if not isinstance(self._stack[-1], OrderedDict):
            unbuilt = self._top(Unbuilt)
            self._stack[-1] = unbuilt.value = unbuilt.build(state)

    def _follow(self, code: str, argument: Any) -> None:
        """Carry out one instruction."""
        match code:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._below_marks.append(self._stack)
                self._stack = []
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                place = len(self._memo) if argument is None else self._keys.checked(argument)
                self._memo[place] = self._stack[-1]
            case "APPEND" | "APPENDS":
                items = self._popped(1) if code == "APPEND" else self._marked()
                self._top(list).extend(items)
            case "ADDITEMS":
                items = self._marked()
                self._top(set).update(self._keys.listed(items))
            case "SETITEM" | "SETITEMS":
                items = self._popped(2) if code == "SETITEM" else self._marked()
                for key, value in self._keys.pairs([*zip(items[::2], items[1::2], strict=True)]):
                    self._top(dict)[key] = value
            case "BUILD":
                self._build(self._stack.pop())
            case _:
                made = self._made(code, argument)
                self._stack.append(made)

    def _made(self, code: str, argument: Any) -> Any:
        """What an instruction puts on the stack."""
        if code in _LITERALS:
            return argument
        if code in _EMPTY:
            return _EMPTY[code]()
        match code:
            case "NEWTRUE" | "NEWFALSE":
                return code == "NEWTRUE"
            case "TUPLE":
                return tuple(self._marked())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._popped(int(code[-1])))
            case "FROZENSET":
                return frozenset(self._keys.listed(self._marked()))
            case "GET" | "BINGET" | "LONG_BINGET":
                kept = self._memo[argument]
                return kept.value if isinstance(kept, Unbuilt) else kept
            case "GLOBAL":
                module, _, name = argument.partition(" ")
                return self._named(module, name)
            case "STACK_GLOBAL":
                return self._named(*self._popped(2))
            case "REDUCE":
                return self._called(*self._popped(2))
            case "BINPERSID":
                return self._persistent(self._stack.pop())
        raise ValueError(f"plain data needs no instruction {code}")


def check_plain(result: Any) -> None:
    """Raise if a class, a function or a half-built object is anywhere in the result."""
    waiting, seen = [result], set()
    while waiting:
        thing = waiting.pop()
        if isinstance(thing, Internal):
            raise Refused("holds a class, a function or a bare storage; save only plain data")
        if isinstance(thing, list | tuple | dict) and id(thing) not in seen:
            seen.add(id(thing))
            waiting.extend(thing.values() if isinstance(thing, dict) else thing)
