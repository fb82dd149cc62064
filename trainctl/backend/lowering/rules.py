"""The table of lowering rules. A rule writes one operation's kernel calls for one lane."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from trainctl.backend.lowering.lane import Lane
from trainctl.ir.graph import Operation

Rule = TypeVar("Rule", bound=Callable[[Lane, Any], None])
_RULES: dict[type[Operation], Callable[[Lane, Any], None]] = {}
_DIVIDED: set[Callable[[Lane, Any], None]] = set()


def lowers(*kinds: type[Operation], divided: bool = False) -> Callable[[Rule], Rule]:
    """`divided` tells the planner that the rule spreads its work over a lane's threads, even for one example."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        _DIVIDED.update([rule] if divided else [])
        return rule

    return register


def _rule(operation: Operation) -> Callable[[Lane, Any], None]:
    """A family's rules are imported when a graph first has one of its operations."""
    if type(operation) not in _RULES:
        importlib.import_module(f"{__package__}.{operation.__module__.rpartition('.')[2]}")
    return _RULES[type(operation)]


def is_divided(operation: Operation) -> bool:
    return _rule(operation) in _DIVIDED


def lower(lane: Lane, operation: Operation) -> None:
    lane.label(operation.label)
    _rule(operation)(lane, operation)
    lane.finished_reading(operation)
