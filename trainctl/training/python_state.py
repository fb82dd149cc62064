"""Applying a user's rule, and keeping its state. It works on copies, so an update is made whole or not at all."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainctl.backend.interface import MeanGradient
from trainctl.core.arrays import Array
from trainctl.core.errors import DivergenceError, UsageError
from trainctl.nn.parameter import Parameter
from trainctl.training import python_optimizer
from trainctl.training.cluster import Cluster
from trainctl.training.optimizers import Optimizer
from trainctl.training.state import ParameterState, Saved, saved_array


def _mapped(state: Any, function: Callable[[str, Any], Any], path: str) -> Any:
    """The same containers, with `function(path, item)` in place of each item."""
    if isinstance(state, Mapping):
        return {key: _mapped(item, function, f"{path}.{key}") for key, item in state.items()}
    if isinstance(state, tuple | list):
        items = [_mapped(item, function, f"{path}.{index}") for index, item in enumerate(state)]
        return getattr(state, "_make", type(state))(items)  # a named tuple stays one
    return None if state is None else function(path, state)


class Proposal(NamedTuple):
    """What the rule has made of one parameter, or of some of its rows."""

    weight: Array
    state: Any  # as it was before, and whole
    changed: dict[str, Array]  # its arrays now, by path


class PythonState(ParameterState):
    """It is never sharded, since a rule may need a whole tensor, as one that takes norms does."""

    def __init__(self, name: str, parameter: Parameter, settings: Optimizer, rule: python_optimizer.Optimizer) -> None:
        super().__init__(name, parameter, settings, Cluster.alone())
        self._rule, self._owner, self._path = rule, type(rule).__name__, f"{name}.state"
        self._state: Any = None  # made at the first update, from the weight as it is then

    def _new_state(self) -> Any:
        return _mapped(self._rule.create_state(self.name, self.parameter.data.copy()), self._storable, self._path)

    def _storable(self, path: str, item: Any) -> Array:
        array = np.array(item, order="C")
        if array.dtype.kind not in "biuf" or array.itemsize > 8:
            raise UsageError(
                f"{self._owner}'s state must contain real numbers or arrays of them, in dicts, tuples or lists, so "
                f"that it can be saved. {path} is {array.dtype if array is item else type(item).__name__}."
            )
        return array

    def _arrays(self, state: Any) -> dict[str, Array]:
        found: dict[str, Array] = {}
        _mapped(state, lambda path, item: found.setdefault(path, np.asarray(item)), self._path)
        return found

    def _index(self, array: Array, rows: Array | None) -> Any:
        """A lazy update sees the touched rows of whatever has as many as the table."""
        return rows if rows is not None and array.shape[:1] == self.parameter.shape[:1] else ...

    def propose(self, gradient: MeanGradient) -> Proposal:
        def part(array: Array) -> Array:
            return array[self._index(array, gradient.rows)].copy()

        state = self._state if gradient.t > 1 else self._new_state()
        weight, given = part(self.parameter.data), _mapped(state, lambda _, array: part(array), self._path)
        before = self._arrays(given)
        if weight.size:  # a sparse gradient may be empty
            rows = None if gradient.rows is None else gradient.rows.copy()
            step = python_optimizer.Step(gradient.lr, gradient.wd, gradient.t, rows)
            returned = self._rule.update(self.name, weight, gradient.values, given, step)  # type: ignore[func-returns-value]
            if returned is not None and returned is not weight:
                raise UsageError(f"{self._owner}.update must return nothing, and work in place: weight -= change.")
        changed = self._arrays(given)
        for path in before | changed:
            old, new = before.get(path), changed.get(path)
            if (
                old is None
                or new is None
                or old.shape != new.shape
                or not np.can_cast(new.dtype, old.dtype, "same_kind")
            ):
                was, now = ("absent" if a is None else f"{a.dtype} of the shape {a.shape}" for a in (old, new))
                raise UsageError(
                    f"{self._owner}.update must keep the state's structure as create_state returned it: {path} was "
                    f"{was}, and is now {now}."
                )
        return Proposal(weight, state, changed)

    def accept(self, proposal: Proposal, rows: Array | None) -> None:
        self._state, weight = proposal.state, self.parameter.data
        weight[self._index(weight, rows)] = proposal.weight
        for path, array in self._arrays(self._state).items():
            array[self._index(array, rows)] = proposal.changed[path]

    def save(self, cluster: Cluster) -> dict[str, Array]:
        return super().save(cluster) | self._arrays(self._state)

    def checked(self, saved: Mapping[str, Array], cluster: Cluster, compresses: bool) -> Saved:
        def stored(path: str, blank: Array) -> Array:
            return saved_array(saved, path, blank.shape).astype(blank.dtype, order="C")

        own = super().checked(saved, cluster, compresses)
        return own._replace(python_state=_mapped(self._new_state(), stored, self._path) if own.updates else None)

    def load(self, saved: Saved) -> None:
        super().load(saved)
        self._state = saved.python_state


def apply_rule(states: Sequence[PythonState], cluster: Cluster, gradients: Sequence[MeanGradient]) -> None:
    """Every rank applies the rule. Rank 0's weights count, so that one with random numbers keeps the replicas equal."""
    proposals = [state.propose(gradient) for state, gradient in zip(states, gradients, strict=True)]
    for state, proposal, gradient in zip(states, proposals, gradients, strict=True):
        cluster.share_array(proposal.weight)
        if not np.isfinite(proposal.weight).all():
            raise DivergenceError(
                f"Training diverged: the optimizer made {state.name} NaN or infinite in its update {gradient.t}. "
                "That update was not applied. Lower the learning rate, or look for a division by zero in the rule."
            )
    for state, proposal, gradient in zip(states, proposals, gradients, strict=True):
        state.accept(proposal, gradient.rows)
