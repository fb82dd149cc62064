"""A Map's formula as ONNX operators. A function that ONNX lacks is written out by its definition."""

import math

import numpy as np

from trainctl.interop.onnx.builder import Builder, Padded
from trainctl.interop.onnx.operations import aligned, along_features, exports, feature_axis
from trainctl.ir.formula import Formula, argument, call, parts_of
from trainctl.ir.functions import DEFINITIONS, LEAKY_SLOPE, REDUCTIONS
from trainctl.ir.graph import Value, Weight
from trainctl.ir.operations.elementwise import Map, Term

_OPERATORS = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "power": "Pow", "where": "Where", "prelu": "PRelu"}
_OPERATORS |= {"<": "Less", ">": "Greater", "<=": "LessOrEqual", ">=": "GreaterOrEqual", "==": "Equal"}
_OPERATORS |= {"full_exp": "Exp", "full_maximum": "Max", "full_minimum": "Min"}
_OPERATORS |= {name: name.title() for name in ("sqrt", "erf", "clip", "abs", "log", "sin", "cos")}
_OPERATORS |= {name: name.title() for name in ("relu", "sigmoid", "tanh", "softplus")}
# In the form that runtimes recognise and fuse.
_DEFINITIONS = DEFINITIONS | {"gelu": lambda x: x * (call("erf", x / math.sqrt(2)) + 1) * 0.5}


@exports(Map)
def _map(graph: Builder, operation: Map) -> Padded:
    names, lengths = aligned(graph, operation.values)
    values, axis = dict(zip(operation.values, names, strict=True)), feature_axis(operation.y)
    written = {
        argument(place): values[term] if isinstance(term, Value) else _numbers(graph, term, place, operation.y)
        for place, term in enumerate(operation.terms)
    }
    # ONNX broadcasts weights, numbers and reductions late, so these are the results that have the values' shape.
    whole = set(names)

    def write(formula: Formula) -> str:
        for part in parts_of(formula):
            if part not in written:
                written[part] = name = apply(part.head, part.operands)
                if part.head not in REDUCTIONS and any(written[operand] in whole for operand in part.operands):
                    whole.add(name)
        return written[formula]

    def spread(name: str) -> str:
        return name if name in whole else graph.op("Expand", name, graph.op("Shape", names[0]))

    def apply(head: str | float, operands: tuple[Formula, ...]) -> str:
        if not isinstance(head, str):
            return graph.number(head)
        given = [written[operand] for operand in operands]
        match head:
            case "!=":
                return graph.op("Not", graph.op("Equal", *given))
            case "leaky_relu":
                return graph.op("LeakyRelu", *given, alpha=LEAKY_SLOPE)
            case "softmax":
                return graph.op("Softmax", spread(*given), axis=axis)
            case "sum":
                return graph.op("ReduceSum", spread(*given), graph.integers([axis]))
            case "max":
                return graph.op("ReduceMax", spread(*given), axes=[axis])
        return graph.op(_OPERATORS[head], *given) if head in _OPERATORS else write(_DEFINITIONS[head](*operands))

    return Padded(spread(write(operation.formula)), lengths)


def _numbers(graph: Builder, term: Term, place: int, y: Value) -> str:
    if isinstance(term, Weight):
        return along_features(graph, graph.tensors(term)[0], y)
    if isinstance(term, tuple):
        return along_features(graph, graph.constant(f"{graph.scope}/{place}", np.array(term, np.float32)), y)
    assert not isinstance(term, Value)
    return graph.number(float(term))
