"""The built-in optimizers' step: one recorded operation for each batch of like parameters.

Their numeric settings are inputs of the program, so changing a learning rate compiles nothing.
"""

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tilegrad._graph import ops
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, cast, reshape, where, widen
from tilegrad._runtime.cell import Cell
from tilegrad._runtime.tape import flush, lock, thread
from tilegrad._tensor import host
from tilegrad._tensor.autograd import gradient_of
from tilegrad._tensor.modes import enable_grad, no_grad
from tilegrad._tensor.recording import update
from tilegrad._tensor.tensor import Tensor, assign, new_state, record_many
from tilegrad.optim._groups import Coefficients, ParameterGroup
from tilegrad.optim._optimizer import Optimizer, Parameters, Settings, state_like

Numbers = Mapping[str, Node]
_HINTS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}


class State(dict[str, Node]):
    """One parameter's state, widened. What is put into it is the state after the step."""

    def count_step(self) -> Node:
        """This step's number, from one."""
        return self.store("step", self["step"] + 1)

    def store(self, name: str, value: Node) -> Node:
        self[name] = value
        return value

    def average(self, name: str, value: Node, weight: Node) -> Node:
        """Update the running average `name`: old + (value - old) * weight."""
        return self.store(name, self[name] + (value - self[name]) * weight)

    def square_average(self, name: str, value: Node, decay: Node, weight: Node) -> Node:
        """Update the running mean square `name`: old * decay + value ** 2 * weight.

        `decay` and `weight` add up to one. Unlike in `average`, an overflow leaves no NaN.
        """
        return self.store(name, self[name] * decay + value * weight * value)


class Rule(NamedTuple):
    """Everything that decides the graph of a group's updates.

    `updated` is the optimizer's formula. `numbers` names the entries of the vector of settings,
    `flags` holds the boolean settings, and `state` names each parameter's state tensors.
    """

    updated: Callable[[Node, Node, State, Numbers, Settings], Node]
    numbers: tuple[str, ...]
    flags: tuple[tuple[str, bool], ...]
    state: tuple[str, ...]


def _step(rule: Rule, value: Node, *operands: Node) -> list[Node]:
    """(parameter, *its state, its gradient, the numbers) to the new [parameter, *its state]."""
    *held, gradient, vector = operands
    numbers = {
        name: reshape(ops.narrow(vector, 0, n, 1), ()) for n, name in enumerate(rule.numbers)
    }
    flags, wide = dict(rule.flags), widen(value)
    gradient = -widen(gradient) if flags.get("maximize") else widen(gradient)
    if "weight_decay" in numbers:
        gradient = gradient + wide * numbers["weight_decay"]
    state = State((name, cast(x, wide.dtype)) for name, x in zip(rule.state, held, strict=True))
    results = rule.updated(wide, gradient, state, numbers, flags), *state.values()
    return [cast(new, old.dtype) for new, old in zip(results, (value, *held), strict=True)]


def _steps(setting: tuple[Rule, int], *operands: Node) -> list[Node]:
    """`_step` for several parameters. `setting` is their rule and their number.

    The operands are each parameter followed by its state, then all gradients, then the vector of
    numbers and, optionally, a flag. If that is set, parameters and state keep their values.
    """
    rule, count = setting
    size = 1 + len(rule.state)
    held, others = operands[: count * size], operands[count * size :]
    gradients, (vector, *skip) = others[:count], others[count:]
    results = []
    for n, gradient in enumerate(gradients):
        results += _step(rule, *held[n * size : (n + 1) * size], gradient, vector)
    if not skip:
        return results
    return [where(skip[0], old, new) for old, new in zip(held, results, strict=True)]


class FusedOptimizer(Optimizer):
    """The base of the built-in optimizers. A subclass gives its formula, on graph nodes.

    It defines `_numbers`, `_state_names` and `_updated`, and lists its boolean settings in
    `_flags`. PyTorch's hints `foreach`, `fused` and `capturable` are accepted, and change nothing.
    """

    _flags: ClassVar[tuple[str, ...]] = ("maximize",)
    _hints: ClassVar[tuple[str, ...]] = tuple(_HINTS)

    def __init__(self, params: Parameters, defaults: Settings, hints: Settings) -> None:
        if unknown := hints.keys() - self._hints:
            raise TypeError(f"{type(self).__name__} has no argument {min(unknown)!r}")
        self._coefficients: dict[Hashable, Coefficients] = {}
        self._current: list[tuple[Rule, Coefficients]] = []
        self._seen: list[object] = []
        self._structure: Hashable = None
        super().__init__(params, {**defaults, **{x: _HINTS[x] for x in self._hints}, **hints})

    def __getstate__(self) -> dict[str, Any]:
        """A copy uploads its numbers again."""
        return {**vars(self), "_coefficients": {}, "_current": [], "_seen": [], "_structure": None}

    def _numbers(self, group: Settings) -> dict[str, float]:
        """The scalars that `_updated` gets, by name. A term that is switched off has no entry."""
        raise NotImplementedError

    def _state_names(self, group: Settings) -> tuple[str, ...]:
        raise NotImplementedError

    def _initial(self, name: str) -> float:
        """The value that new state of this name is filled with."""
        return 0

    def _first_rule(self, rule: Rule) -> Rule:
        """The rule for a parameter that has no state yet."""
        return rule

    @staticmethod
    def _updated(
        value: Node, gradient: Node, state: State, numbers: Numbers, flags: Settings
    ) -> Node:
        """A parameter's next value."""
        raise NotImplementedError

    def _checked(self, group: dict[str, Any]) -> dict[str, Any]:
        if "differentiable" in self._hints and group["differentiable"]:
            raise NotImplementedError("an optimizer's step has no gradient: drop differentiable")
        checked = ParameterGroup()
        checked.update(group)
        return checked

    def _check_saved(self, saved: list[dict[str, Any]], state: Mapping[int, Settings]) -> None:
        needed = self.defaults.keys() - {*self._hints, *self._flags}
        if missing := {name for group in saved for name in needed - group.keys()}:
            raise ValueError(
                f"the saved groups lack {sorted(missing)}: they are not {type(self).__name__}'s"
            )
        parameters = self._parameters()
        for number, held in state.items():
            for name, value in held.items():
                wanted = () if name == "step" else parameters[number].shape
                if value is not None and (shape := tuple(np.shape(value))) != wanted:
                    raise ValueError(
                        f"the saved {name!r} of parameter {number} has shape {list(shape)}, "
                        f"not {list(wanted)}; build the optimizer for the model that was saved"
                    )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Returns what `closure` does."""
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        self._step_unless(thread.loss_scale and thread.loss_scale.overflowed)
        return loss

    def _step_unless(self, skip: Tensor | None) -> None:
        """Take a step unless `skip`, a flag on the device, is set.

        The host reads the flag only if skipping would change the rule of the next step.
        """
        self._watch()
        if skip is not None and self._needs_first_rule() and skip.item():
            return
        if self._loaded:
            self._loaded = ()
        with lock, no_grad():
            self._record_updates(skip)
        if thread.call is None:
            flush()
        elif (watched := thread.call.watched) is not None:
            watched.used += (
                self.state,
                *(x for _, each in self._current for x in each.tensors.values()),
            )

    def _needs_first_rule(self) -> bool:
        return any(
            gradient_of(parameter) is not None and not self.state.get(parameter)
            for group, (rule, _) in zip(self.param_groups, self._current, strict=True)
            if self._first_rule(rule) != rule
            for parameter in group["params"]
        )

    def _record_updates(self, skip: Tensor | None) -> None:
        rest: list[tuple[Tensor, Tensor]] = []
        for group, (rule, coefficients) in zip(self.param_groups, self._current, strict=True):
            for own, targets, gradients in self._batches(group["params"], rule):
                others = [*gradients, coefficients.tensor_for(targets[0])]
                others += [] if skip is None else [skip.to(targets[0].device)]
                setting = own, len(gradients)
                if not update(_steps, setting, targets, others):
                    results = record_many(_steps, setting, *targets, *others)
                    rest += zip(targets, results, strict=True)
        assign(*rest)  # Together, since a write that NumPy can see runs at once.

    def _batches(
        self, parameters: list[Tensor], rule: Rule
    ) -> list[tuple[Rule, list[Tensor], list[Tensor]]]:
        """Consecutive parameters of one rule, device and type, as (rule, targets, gradients).

        The targets are each parameter followed by its state. Parameters that share memory go into
        different batches, so that the second sees the first's step.
        """
        batches: list[tuple[Rule, list[Tensor], list[Tensor]]] = []
        earlier, cells = None, set[Cell]()
        for parameter in parameters:
            if (gradient := gradient_of(parameter)) is None:
                continue
            (own, state), cell = self._prepare_state(parameter, rule), parameter._cell
            if (kind := (own, cell.device, cell.type.dtype)) != earlier or cell in cells:
                batches.append((own, [], []))
            earlier, (_, targets, gradients) = kind, batches[-1]
            cells.add(cell)
            targets += parameter, *state
            gradients.append(gradient)
        return batches

    def _prepare_state(self, parameter: Tensor, rule: Rule) -> tuple[Rule, list[Tensor]]:
        """The parameter's rule, and its state, created or moved to its device as needed."""
        if not rule.state:
            return rule, []
        held, device, call = self.state[parameter], parameter._cell.device, thread.call
        state = [held.get(name) for name in rule.state]
        for each in state:
            if not isinstance(each, Tensor) or each._cell.device is not device:
                break
        else:
            return rule, state  # type: ignore[return-value]
        if call is not None and call.undo is not None:
            before = dict(held)
            call.undo.append(lambda: self._restore(parameter, before))
        own = self._first_rule(rule) if any(each is None for each in state) else rule
        if own != rule and call is not None and call.watched is not None:
            call.watched.hooks[id(parameter)] = lambda: False  # The next step is another program.
        for name, value in zip(rule.state, state, strict=True):
            if isinstance(value, Tensor):
                host.move_in_place(Tensor, value, device, value.dtype)
            elif value is not None:
                held[name] = state_like(name, parameter, value)
            elif name == "step":
                held[name] = new_state(device, (), DType.float32)
            else:
                held[name] = new_state(device, parameter.shape, parameter.dtype)
                if initial := self._initial(name):
                    held[name]._cell.load(np.full(parameter.shape, initial))
        return own, [held[name] for name in rule.state]

    def _restore(self, parameter: Tensor, held: dict[str, Any]) -> None:
        del self.state[parameter]
        if held:
            self.state[parameter] = held

    def _watch(self) -> None:
        """Bring the devices' numbers up to date: now, and before each replay of this call."""
        structure, call = self._refresh(), thread.call
        if call is None or call.watched is None:
            return
        settings = self._settings()
        unchanged = "it changes an optimizer's settings", lambda: self._settings() == settings
        call.watched.conditions.append(unchanged)
        if id(self) in call.watched.hooks:
            return
        state = self.state
        call.watched.used.append(tuple(self._parameters()))
        call.watched.hooks[id(self)] = lambda: self.state is state and self._refresh() == structure

    def _settings(self) -> Hashable:
        """All groups' settings, to detect a compiled function that changes them."""
        return self._refresh(), *(tuple(self._numbers(x).values()) for x in self.param_groups)

    def _refresh(self) -> Hashable:
        """Upload the numbers that changed, and return all else that shapes a step's graph."""
        now: list[Any] = []
        for group in self.param_groups:
            now += group.values()
            now += group.get("params", ())
        if len(now) == len(self._seen) and all(map(operator.is_, now, self._seen)):
            return self._structure
        structure, self._current = [], []
        for position, group in enumerate(self.param_groups):
            numbers = self._numbers(group)
            flags = tuple((name, bool(group[name])) for name in self._flags)
            rule = Rule(self._updated, tuple(numbers), flags, self._state_names(group))
            coefficients = self._coefficients.setdefault((position, *numbers), Coefficients())
            coefficients.set(numbers)
            self._current.append((rule, coefficients))
            structure.append((rule, *map(id, group["params"])))
        self._seen, self._structure = now, tuple(structure)
        return self._structure


def unless_zero(**numbers: float) -> dict[str, float]:
    return {name: value for name, value in numbers.items() if value}
