"""The table of lowering rules. A rule writes one operation's kernel calls for one lane."""

from collections.abc import Callable
from typing import Any, TypeVar

from trainctl.backend.lowering.lane import Lane
from trainctl.ir.graph import Operation

Rule = TypeVar("Rule", bound=Callable[[Lane, Any], None])
_RULES: dict[type[Operation], Callable[[Lane, Any], None]] = {}
_DIVIDED: set[type[Operation]] = set()


def lowers(*kinds: type[Operation], divided: bool = False) -> Callable[[Rule], Rule]:
    """`divided` tells the planner that the rule spreads its work over a lane's threads, even for one example."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        _DIVIDED.update(kinds if divided else ())
        return rule

    return register


def is_divided(operation: Operation) -> bool:
    return type(operation) in _DIVIDED


def lower(lane: Lane, operation: Operation) -> None:
    lane.label(operation.label)
    _RULES[type(operation)](lane, operation)
    lane.finished_reading(operation)
