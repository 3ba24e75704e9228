"""Which code and objects can be relied on without being seen into.

Whatever is not named here and is not plain Python keeps a function's Python running.
"""

import collections
import contextlib
import functools
import operator
import re
import types
from typing import Any

import numpy as np

_ENGINE = ("_backends", "_compiler", "_graph", "_kernels", "_lang", "_runtime", "_tensor", "_trace")
_OPTIMIZERS = ("_adam", "_adaptive", "_fused", "_groups", "_muon", "_optimizer", "_sgd")
_UNWATCHED = ("abc", "enum", "typing", "weakref", "_weakrefset")

VALUES = (
    *(bool, int, float, complex, str, bytes, range, slice, types.NoneType, types.EllipsisType),
    *(types.NotImplementedType, np.number, np.bool_, np.str_),
)
"""Types whose equal instances cannot be told apart."""
_CONSTANTS = (
    *(np.dtype, np.ufunc, type(np.sum), re.Pattern, types.CodeType),
    *(types.GenericAlias, types.UnionType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(type(collections.namedtuple("Pair", "first").first), operator.itemgetter),  # type: ignore[attr-defined]
)
GENERATOR_CONTEXT = type(contextlib.contextmanager(lambda: iter(()))())
CONTAINERS = list, tuple, dict, set, frozenset, collections.deque
_PLAIN_BASES = {
    *(object, type, types.SimpleNamespace, collections.OrderedDict, collections.defaultdict),
    *CONTAINERS,
    *VALUES,
}
_BUILTINS = (
    "abs all any ascii bin callable chr divmod format hex isinstance issubclass iter len max min "
    "next oct ord pow repr round sorted sum __build_class__"
)
_NUMPY = "arange array asarray ascontiguousarray fromiter zeros"
_FUNCTIONS = {"builtins": _BUILTINS.split(), "numpy": _NUMPY.split(), "_functools": ["reduce"]}
_PURE_MODULES = "math", "cmath", "itertools", "_operator", "_abc", "_bisect", "_heapq"


class Immutable:
    """The base of our own classes whose objects never change once they are in use."""


def is_ours(module: str) -> bool:
    return module.partition(".")[0] == "tilegrad"


@functools.cache
def is_engine(module: str) -> bool:
    return is_ours(module) and module.partition(".")[2].partition(".")[0] in _ENGINE


@functools.cache
def reports_itself(module: str) -> bool:
    """Whether a module's code need not be watched, since it says what a replay relies on."""
    is_optimizer = module.removeprefix("tilegrad.optim.") in _OPTIMIZERS and is_ours(module)
    return is_engine(module) or is_optimizer or module in _UNWATCHED


def is_constant(kind: type) -> bool:
    """Whether its objects have nothing in them that could change a result."""
    is_number = kind in VALUES or issubclass(kind, np.number)
    return is_number or issubclass(kind, (*_CONSTANTS, Immutable)) or kind.__module__ == "typing"


def is_native(kind: type) -> bool:
    """Whether it was not written in Python."""
    methods = types.WrapperDescriptorType, types.MethodDescriptorType
    own = vars(kind)
    if getattr(own.get("__new__"), "__self__", None) is kind:
        return True
    return any(isinstance(x, methods) and x.__objclass__ is kind for x in own.values())


def is_plain(kind: type) -> bool:
    """Whether all that its objects hold are attributes and items."""
    if kind.__module__ in ("weakref", "_weakrefset"):
        return False
    bases = (each for each in kind.__mro__ if each.__module__ != "typing")
    return all(each in _PLAIN_BASES or not is_native(each) for each in bases)


def is_pure_class(kind: type) -> bool:
    """For a native class: whether making one of its objects touches nothing else."""
    others = (
        *_PLAIN_BASES,
        functools.partial,
        operator.itemgetter,
        np.ndarray,
        np.dtype,
        types.GenericAlias,
    )
    is_listed = kind in others or issubclass(kind, np.number)
    return is_listed or kind.__module__ in ("builtins", "itertools")


def is_pure_function(function: Any) -> bool:
    """For a built-in function: whether it touches nothing but its arguments."""
    module = function.__module__
    return module in _PURE_MODULES or function.__name__ in _FUNCTIONS.get(module, ())
