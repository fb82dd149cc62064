"""The table of lowering rules. A rule writes one operation's kernel calls for one lane."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.ir.graph import Operation

Rule = TypeVar("Rule", bound=Callable[[Lane, Any], None])
_RULES: dict[type[Operation], Callable[[Lane, Any], None]] = {}
_DIVIDED: dict[Callable[[Lane, Any], None], float] = {}


def lowers(*kinds: type[Operation], divided: float = 0) -> Callable[[Rule], Rule]:
    """`divided` tells the planner what share of the work the rule spreads over a lane's threads, given one example."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        _DIVIDED[rule] = divided
        return rule

    return register


def _rule(operation: Operation) -> Callable[[Lane, Any], None]:
    """A family's rules are imported when a graph first has one of its operations."""
    if type(operation) not in _RULES:
        importlib.import_module(f"{__package__}.{operation.__module__.rpartition('.')[2]}")
    return _RULES[type(operation)]


def divided_share(operation: Operation) -> float:
    return _DIVIDED[_rule(operation)]


def lower(lane: Lane, operation: Operation) -> None:
    lane.label(operation.label)
    _rule(operation)(lane, operation)
    lane.finished_reading(operation)
