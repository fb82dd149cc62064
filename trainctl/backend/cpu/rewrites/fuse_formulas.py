"""Neighbouring formulas of the same values, such as a layer's gradients, run in one pass and share their parts."""

from trainctl.backend.cpu.lowering.elementwise import call_formulas, located
from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.ir.formula import Formula, argument, with_arguments
from trainctl.ir.graph import Graph, Operation, Saved, Weight
from trainctl.ir.operations.elementwise import Map, Reduce, Term


class Formulas(Operation):
    terms: tuple[Term, ...]  # of all members
    members: tuple[Map | Reduce, ...]

    @property
    def adds_to(self) -> tuple[Weight, ...]:
        return tuple(weight for member in self.members for weight in member.adds_to)


class FormulaResult(Operation):
    """A member's `y`, which is already in place."""

    formulas: Saved


def _can_join(group: list[Map | Reduce], operation: Map | Reduce) -> bool:
    """Sharing a value, they have one shape."""
    read = set(operation.inputs)
    is_independent = read.isdisjoint(member.y for member in group)
    return operation.label == group[0].label and is_independent and not read.isdisjoint(group[0].inputs)


def fuse_formulas(graph: Graph) -> Graph:
    groups: list[list[Map | Reduce]] = [[]]
    for operation in graph.operations:
        if type(operation) is not Map and type(operation) is not Reduce:
            groups.append([])
        elif groups[-1] and _can_join(groups[-1], operation):
            groups[-1].append(operation)
        else:
            groups.append([operation])
    changes: dict[Operation, list[Operation]] = {}
    for group in (group for group in groups if len(group) > 1):
        label, terms = group[0].label, tuple(dict.fromkeys(term for member in group for term in member.terms))
        fused = Formulas(terms, tuple(group), label=label)
        for member in group:
            changes[member] = [FormulaResult(fused.saved, y=member.y, label=label)] if type(member) is Map else []
        changes[group[0]].insert(0, fused)
    return graph.replaced(changes)


@lowers(Formulas, divided=1)
def _formulas(lane: Lane, operation: Formulas) -> None:
    def formula_of(member: Map | Reduce) -> Formula:
        return with_arguments(member.formula, [argument(operation.terms.index(term)) for term in member.terms])

    # A pass that goes on from a Pause may want only some of the members.
    maps = [member for member in operation.members if isinstance(member, Map) and lane.is_read(member.y)]
    sums = [member for member in operation.members if isinstance(member, Reduce) and lane.trains(member.weight)]
    results = [(formula_of(each), lane.result(each, *(lane[value] for value in each.values))) for each in maps]
    terms = [located(lane, term) for term in operation.terms]
    call_formulas(lane, results, terms, [(formula_of(each), each.weight) for each in sums])


@lowers(FormulaResult, divided=1)
def _result(lane: Lane, operation: FormulaResult) -> None:
    pass
