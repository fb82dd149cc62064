"""The table of lowering rules. A rule writes one operation's launches for one lane."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import msgspec

from trainctl.backend.cuda.limits import lacking
from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.ir.graph import Operation

Lowering = Callable[[Lane, Any], Iterator[None] | None]
Rule = TypeVar("Rule", bound=Lowering)
_RULES: dict[type[Operation], tuple[Lowering, set[str]]] = {}


def lowers(*kinds: type[Operation], fields: str) -> Callable[[Rule], Rule]:
    """`fields` are those that the rule obeys. Any other must have its default, so that none can be overlooked."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, (rule, {*fields.split(), *Operation.__struct_fields__})))
        return rule

    return register


def lower(lanes: Sequence[Lane], operation: Operation) -> None:
    """A rule may yield, to go on only when every lane has come so far."""
    rule, lanes[0].job.program.label = _rule_for(operation), operation.label
    for _ in zip_longest(*(rule(lane, operation) or () for lane in lanes)):
        pass


def _rule_for(operation: Operation) -> Lowering:
    """A family's rules are imported when a graph first has one of its operations."""
    kind, layer = type(operation), operation.label[0]
    if kind not in _RULES and importlib.util.find_spec(family := f"{__package__}.{kind.__module__.rpartition('.')[2]}"):
        importlib.import_module(family)
    if kind not in _RULES:
        raise lacking(layer, kind.__name__)
    rule, obeyed = _RULES[kind]
    for name, default in _defaults(kind).items():
        if name not in obeyed and getattr(operation, name) is not default:
            raise lacking(layer, f"{kind.__name__} with {name}")
    return rule


def _defaults(kind: type[Operation]) -> dict[str, Any]:
    defaults = reversed(kind.__struct_defaults__)
    return {name: next(defaults, msgspec.NODEFAULT) for name in reversed(kind.__struct_fields__)}
