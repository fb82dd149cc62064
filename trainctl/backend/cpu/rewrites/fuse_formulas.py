"""Neighbouring formulas of the same values, such as a layer's gradients, run in one pass and share their parts."""

from trainctl.backend.cpu.lowering.elementwise import call_formulas, located
from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.ir.formula import Formula, argument, with_arguments
from trainctl.ir.graph import Graph, Operation, Saved, Weight
from trainctl.ir.operations.elementwise import Map, Reduce, Term


class Formulas(Operation):
    terms: tuple[Term, ...]  # of all parts
    parts: tuple[Map | Reduce, ...]

    @property
    def adds_to(self) -> tuple[Weight, ...]:
        return tuple(weight for part in self.parts for weight in part.adds_to)


class FormulaResult(Operation):
    """A part's `y`, which is already in place."""

    formulas: Saved


def _can_join(group: list[Map | Reduce], operation: Map | Reduce) -> bool:
    """Sharing a value, they have one shape."""
    read = set(operation.inputs)
    is_independent = read.isdisjoint(part.y for part in group)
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
        label, terms = group[0].label, tuple(dict.fromkeys(term for part in group for term in part.terms))
        fused = Formulas(terms, tuple(group), label=label)
        for part in group:
            changes[part] = [FormulaResult(fused.saved, y=part.y, label=label)] if type(part) is Map else []
        changes[group[0]].insert(0, fused)
    return graph.replaced(changes)


@lowers(Formulas, divided=1)
def _formulas(lane: Lane, operation: Formulas) -> None:
    def formula_of(part: Map | Reduce) -> Formula:
        return with_arguments(part.formula, [argument(operation.terms.index(term)) for term in part.terms])

    # A pass that goes on from a Pause may want only some of the parts.
    maps = [part for part in operation.parts if isinstance(part, Map) and lane.is_read(part.y)]
    sums = [part for part in operation.parts if isinstance(part, Reduce) and lane.trains(part.weight)]
    results = [(formula_of(each), lane.result(each, *(lane[value] for value in each.values))) for each in maps]
    terms = [located(lane, term) for term in operation.terms]
    call_formulas(lane, results, terms, [(formula_of(each), each.weight) for each in sums])


@lowers(FormulaResult, divided=1)
def _result(lane: Lane, operation: FormulaResult) -> None:
    pass
