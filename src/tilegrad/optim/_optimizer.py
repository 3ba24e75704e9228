"""What all optimizers share: groups, state, and a step that a trace can replay."""

import copy
import inspect
import operator
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NoReturn, Self

from tilegrad._graph.node import Node, constant, widen
from tilegrad._runtime import effects
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.context import Context
from tilegrad._runtime.trace import active_trace, refuse_while_tracing
from tilegrad._tensor.grad_mode import enable_grad
from tilegrad._tensor.tensor import Tensor
from tilegrad._trace.surroundings import Opaque
from tilegrad.optim._groups import Coefficients, Group
from tilegrad.optim._state import State, Update, loaded

Parameters = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
Settings = Mapping[str, Any]
Numbers = Mapping[str, Node]

_HINTS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}


class Optimizer(Opaque, ABC):
    """The base of all optimizers.

    Numbers in `param_groups` may change between the calls of a compiled step at no cost.
    PyTorch's `foreach`, `fused` and `capturable` are accepted: every step is all three.
    """

    _switches: ClassVar[tuple[str, ...]] = ("maximize",)
    _hints: ClassVar[tuple[str, ...]] = tuple(_HINTS)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if inspect.isabstract(cls):
            raise NotImplementedError(
                "Optimizer cannot be the base of your own; under tg.no_grad(), "
                "update each parameter in place from its grad"
            )
        return super().__new__(cls)

    def __init__(self, params: Parameters, defaults: Settings, hints: Settings) -> None:
        if unknown := hints.keys() - self._hints:
            raise TypeError(f"{type(self).__name__} has no argument {min(unknown)!r}")
        self.defaults = {**defaults, **{name: _HINTS[name] for name in self._hints}, **hints}
        self.param_groups: list[dict[str, Any]] = []
        self._state: dict[Tensor, State] = {}
        self._coefficients: defaultdict[Hashable, Coefficients] = defaultdict(Coefficients)
        self._current: list[Coefficients] = []
        self._seen: list[object] = []
        self._structure: Hashable = None

        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes a list of tensors, such as model.parameters()")
        given: list[Any] = _in_order(params)
        if not given:
            raise ValueError("the optimizer got no parameters; was their iterator used up?")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def __getstate__(self) -> NoReturn:
        raise TypeError("an optimizer cannot be copied or pickled; use its state_dict()")

    @abstractmethod
    def _numbers(self, group: Settings) -> dict[str, float]:
        """What `_updated` computes with. A term that is switched off has no entry."""

    @abstractmethod
    def _updated(
        self, value: Node, gradient: Node, state: Update, numbers: Numbers, group: Settings
    ) -> Node:
        """A parameter's next value. Of `group`, only the `_switches` may shape the graph."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        refuse_while_tracing("an optimizer is given parameters", "Build it before the first call.")
        given = param_group["params"]
        parameters = [given] if isinstance(given, Tensor) else _in_order(given)
        group = Group(params=parameters)
        group.update({**self.defaults, **param_group, "params": parameters})
        if parameters and all(isinstance(each, tuple) for each in parameters):
            group["param_names"], group["params"] = map(list, zip(*parameters, strict=True))
        if group["differentiable"]:
            raise NotImplementedError("an optimizer's step has no gradient: drop differentiable")
        known = {id(each) for each in self._parameters()}
        for parameter in group["params"]:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"an optimizer takes tensors, not {type(parameter).__name__}")
            if isinstance(parameter._value, Node) and parameter._value.tracked:
                raise ValueError("only a leaf can be optimized; use .detach().requires_grad_()")
            if id(parameter) in known:
                raise ValueError("a parameter is given to the optimizer twice; list each once")
            known.add(id(parameter))
            parameter._cell()
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._watch()
        if set_to_none:
            for parameter in self._parameters():
                parameter.grad = None
        else:
            cells = [parameter._gradient_cell() for parameter in self._parameters()]
            effects.write({cell: constant(0) for cell in cells if effects.is_present(cell)})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Returns what `closure` does."""
        with enable_grad():
            loss = closure() if closure else None
        self._watch()
        writes: dict[Cell, Node] = {}
        for group, coefficients in zip(self.param_groups, self._current, strict=True):
            settings = group.copy()
            for parameter in settings["params"]:
                if (gradient := parameter._read_gradient()) is None:
                    continue
                cell = parameter._cell()
                value, numbers = widen(effects.read(cell)), coefficients.read(cell.device)
                gradient = -widen(gradient) if settings["maximize"] else widen(gradient)
                if "weight_decay" in numbers:
                    gradient = gradient + value * numbers["weight_decay"]
                state = Update(cell, self._state.setdefault(parameter, {}), writes)
                writes[cell] = self._updated(value, gradient, state, numbers, settings)
        effects.write(writes)
        return loss

    @property
    def state(self) -> Mapping[Tensor, Mapping[str, Tensor]]:
        """Each parameter's state. The tensors can be written in place; the mappings cannot."""
        state: defaultdict[Tensor, Mapping[str, Tensor]] = defaultdict(lambda: MappingProxyType({}))
        for parameter, cells in self._state.items():
            if held := {name: Tensor._holding(x) for name, x in cells.items() if x.present}:
                state[parameter] = MappingProxyType(held)
        return MappingProxyType(state)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the state and the groups, with parameters numbered in order."""
        refuse_while_tracing("an optimizer's state is saved", "Save it between calls.")
        numbers = {id(each): number for number, each in enumerate(self._parameters())}
        state = {}
        for number, parameter in enumerate(self._parameters()):
            Context.of(parameter._device).raise_failed_check()
            cells = self._state.get(parameter, {})
            if held := {n: Tensor._holding(x.snapshot()) for n, x in cells.items() if x.present}:
                state[number] = held
        groups = [
            copy.deepcopy({**group, "params": [numbers[id(each)] for each in group["params"]]})
            for group in self.param_groups
        ]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state, as tensors or NumPy arrays, and the settings of each group."""
        refuse_while_tracing("an optimizer's state is loaded", "Load it between calls.")
        saved = state_dict["param_groups"]
        theirs, ours = ([len(x["params"]) for x in each] for each in (saved, self.param_groups))
        if theirs != ours:
            raise ValueError(
                f"the saved groups hold {theirs} parameters, and this optimizer's hold {ours}; "
                "build it as the saved one was built"
            )
        needed = self.defaults.keys() - {*self._hints, *self._switches}
        if missing := {name for group in saved for name in needed - group.keys()}:
            raise ValueError(
                f"the saved groups lack {sorted(missing)}: they are not {type(self).__name__}'s"
            )
        numbers = [number for group in saved for number in group["params"]]
        self._state = {
            parameter: loaded(state_dict["state"][number], parameter._cell(), number)
            for number, parameter in zip(numbers, self._parameters(), strict=True)
            if number in state_dict["state"]
        }
        for group, settings in zip(self.param_groups, saved, strict=True):
            kept = {name: x for name, x in group.items() if name in ("params", "param_names")}
            group.clear()
            group.update({**self.defaults, **kept, **settings, "params": kept["params"]})

    def __repr__(self) -> str:
        groups = [{**group, "params": len(group["params"])} for group in self.param_groups]
        return f"{type(self).__name__}({', '.join(map(str, groups))})"

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _watch(self) -> None:
        """Bring the devices' numbers up to date: now, and before each replay of this trace."""
        structure, state, parameters = self._refresh(), self._state, self._parameters()
        if trace := active_trace.get():
            # The hook holds the parameters, since the structure knows them only by their ids.
            trace.hooks[id(self)] = lambda _=parameters: (  # type: ignore[misc]
                self._state is state and self._refresh() == structure
            )

    def _refresh(self) -> Hashable:
        """Upload the numbers that changed, and return all else that shapes a step's graph."""
        now: list[Any] = []
        for group in self.param_groups:
            now += group.values()
            now += group.get("params", ())
        if len(now) == len(self._seen) and all(map(operator.is_, now, self._seen)):
            return self._structure
        structure, self._current = [], []
        for position, group in enumerate(map(dict.copy, self.param_groups)):
            numbers = self._numbers(group)
            self._current.append(self._coefficients[position, *numbers])
            self._current[-1].set(numbers)
            switches = [bool(group[name]) for name in self._switches]
            structure.append((*numbers, *switches, *map(id, group["params"])))
        self._seen, self._structure = now, tuple(structure)
        return self._structure


def unless_zero(**numbers: float) -> dict[str, float]:
    return {name: value for name, value in numbers.items() if value}


def _in_order(things: Iterable[Any]) -> list[Any]:
    if isinstance(things, set):
        raise TypeError("a set's order changes from run to run; give the parameters as a list")
    return list(things)
