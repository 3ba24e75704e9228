"""What all optimizers share: parameter groups, and state that can be edited, saved and loaded."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilegrad._graph import dtypes
from tilegrad._graph.dtypes import DType
from tilegrad._runtime.tape import needs_python, thread
from tilegrad._tensor import host
from tilegrad._tensor.autograd import set_gradient
from tilegrad._tensor.autograd.hooks import Hooks, RemovableHandle
from tilegrad._tensor.tensor import Tensor, new_state

Parameters = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
Settings = Mapping[str, Any]


class _Required:
    def __repr__(self) -> str:
        return "<required parameter>"


required = _Required()
"""The default of a setting that each group must then give."""


def _with_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a subclass's `step` in the hooks. They run once, even if it calls its base's `step`."""

    @functools.wraps(step)
    def hooked(self: "Optimizer", *args: Any, **kwargs: Any) -> Any:
        before, after = self._step_hooks
        if thread.call is not None and thread.call.watched is not None:
            thread.call.watched.used += self, vars(self).get("_step_hooks")
        if not (before or after) or self._is_stepping:
            return step(self, *args, **kwargs)
        needs_python("an optimizer has hooks")
        given = self, *args
        for hook in list(before.values()):
            given, kwargs = hook(self, given, kwargs) or (given, kwargs)
        self._is_stepping = True
        try:
            result = step(*given, **kwargs)
        finally:
            self._is_stepping = False
        for hook in list(after.values()):
            hook(self, given, kwargs)
        return result

    return hooked


class Optimizer:
    """The base of all optimizers. A subclass defines `step`.

    `_loaded` holds a copy of the groups from `load_state_dict` until the next step. A scheduler
    that is made in between overwrites their rates, and restores them from it when it loads its own
    state.
    """

    _loaded: Sequence[dict[str, Any]] = ()
    _step_hooks: tuple[Hooks, Hooks] = {}, {}
    _is_stepping = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "step" in vars(cls):
            cls.step = _with_hooks(cls.step)  # type: ignore[method-assign]

    def __init__(self, params: Parameters, defaults: Settings) -> None:
        self.defaults = dict(defaults)
        self.param_groups: list[dict[str, Any]] = []
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes a list of tensors, such as model.parameters()")
        given: list[Any] = _in_order(params)
        if not given:
            raise ValueError("the optimizer got no parameters; was their iterator used up?")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} cannot take a step: define its step()")

    def register_step_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(optimizer, args, kwargs)` may return another pair of those."""
        return RemovableHandle(vars(self).setdefault("_step_hooks", ({}, {}))[0], hook)

    def register_step_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """`hook(optimizer, args, kwargs)`"""
        return RemovableHandle(vars(self).setdefault("_step_hooks", ({}, {}))[1], hook)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """After a copy or a load. A subclass may add settings that older states lack."""
        vars(self).update(state)

    def _checked(self, group: dict[str, Any]) -> dict[str, Any]:
        """Check a new group, and return the dict to keep for it."""
        return group

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        needs_python("an optimizer is given parameters")
        given = param_group["params"]
        parameters = [given] if isinstance(given, Tensor) else _in_order(given)
        group = {"params": parameters, **self.defaults, **param_group}
        group["params"] = parameters
        if lacking := [name for name, value in group.items() if value is required]:
            raise ValueError(f"the optimizer needs a value for {lacking[0]!r}")
        if parameters and all(isinstance(each, tuple) for each in parameters):
            group["param_names"], group["params"] = map(list, zip(*parameters, strict=True))
        group, known = self._checked(group), {id(each) for each in self._parameters()}
        for parameter in group["params"]:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"an optimizer takes tensors, not {type(parameter).__name__}")
            if not parameter.is_leaf:
                raise ValueError("only a leaf can be optimized; use .detach().requires_grad_()")
            if id(parameter) in known:
                raise ValueError("a parameter is given to the optimizer twice; list each once")
            known.add(id(parameter))
            host.keep_as_state(parameter)
        self.param_groups.append(group)

    def _watch(self) -> None:
        """Tell a compiled function that is being watched what its replays rely on."""
        if thread.call is not None and thread.call.watched is not None:
            thread.call.watched.used.append(self.param_groups)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._watch()
        for parameter in self._parameters():
            if set_to_none:
                set_gradient(parameter, None)
            elif parameter.grad is not None:
                parameter.grad.detach().zero_()

    def state_dict(self) -> dict[str, Any]:
        """The state, in its own memory, and the groups, with parameters numbered in order."""
        needs_python("an optimizer's state is saved")
        numbers = {id(each): number for number, each in enumerate(self._parameters())}
        state = {
            n: dict(self.state[x]) for n, x in enumerate(self._parameters()) if self.state.get(x)
        }
        groups = [
            copy.deepcopy({**group, "params": [numbers[id(each)] for each in group["params"]]})
            for group in self.param_groups
        ]
        return {"state": state, "param_groups": groups}

    def _check_saved(self, saved: list[dict[str, Any]], state: Mapping[int, Settings]) -> None:
        """Raise unless the saved groups and state, by parameter's position, fit this optimizer."""

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take a copy of the state, as tensors or NumPy arrays, and the settings of each group."""
        needs_python("an optimizer's state is loaded")
        saved = state_dict["param_groups"]
        theirs, ours = ([len(x["params"]) for x in each] for each in (saved, self.param_groups))
        if theirs != ours:
            raise ValueError(
                f"the saved groups hold {theirs} parameters, and this optimizer's hold {ours}; "
                "build it as the saved one was built"
            )
        numbers, given = [n for group in saved for n in group["params"]], state_dict["state"]
        state = {place: given[number] for place, number in enumerate(numbers) if number in given}
        self._check_saved(saved, state)
        parameters = self._parameters()
        self.state = defaultdict(dict)
        for place, held in state.items():
            parameter = parameters[place]
            self.state[parameter] = {name: _copied(name, x, parameter) for name, x in held.items()}
        for group, settings in zip(self.param_groups, saved, strict=True):
            kept = {name: x for name, x in group.items() if name in ("params", "param_names")}
            group.clear()
            group.update({**self.defaults, **kept, **settings, "params": kept["params"]})
        self.__setstate__({"state": self.state, "param_groups": self.param_groups})
        self._loaded = [dict(group) for group in self.param_groups]

    def __repr__(self) -> str:
        groups = [{**group, "params": len(group["params"])} for group in self.param_groups]
        return f"{type(self).__name__}({', '.join(map(str, groups))})"

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]


def state_like(name: str, parameter: Tensor, values: Any) -> Tensor:
    """`values` as a state tensor on the parameter's device.

    `step` is float32, other floats get the parameter's type, and integers keep theirs.
    """
    array = values._values() if isinstance(values, Tensor) else np.asarray(values)
    dtype = DType.float32 if name == "step" else parameter.dtype
    if name != "step" and array.dtype.kind in "biu":
        dtype = dtypes.from_numpy(array.dtype)
    state = new_state(parameter._device, array.shape, dtype)
    state._cell.load(array)
    return state


def _copied(name: str, value: Any, parameter: Tensor) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return state_like(name, parameter, value)
    return copy.deepcopy(value)


def _in_order(things: Iterable[Any]) -> list[Any]:
    if isinstance(things, set):
        raise TypeError("a set's order changes from run to run; give the parameters as a list")
    return list(things)
