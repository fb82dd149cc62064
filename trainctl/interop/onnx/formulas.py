"""A Map's formula as ONNX operators. A function that ONNX lacks is written out by its definition."""

import math

import numpy as np

from trainctl.interop.onnx.builder import Builder, Padded
from trainctl.interop.onnx.operations import aligned, along_features, exports, feature_axis
from trainctl.ir.formula import Formula, argument, call
from trainctl.ir.functions import DEFINITIONS, LEAKY_SLOPE
from trainctl.ir.graph import Value, Weight
from trainctl.ir.operations.elementwise import Map, Term

_OPERATORS = {"+": "Add", "*": "Mul", "/": "Div", "sqrt": "Sqrt", "erf": "Erf", "clip": "Clip", "prelu": "PRelu"}
_OPERATORS |= {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "softplus": "Softplus"}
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

    def write(formula: Formula) -> str:
        if formula not in written:
            written[formula] = apply(formula.head, formula.operands)
        return written[formula]

    def apply(head: str | float, operands: tuple[Formula, ...]) -> str:
        if not isinstance(head, str):
            return graph.number(head)
        match head:
            case "leaky_relu":
                return graph.op("LeakyRelu", write(operands[0]), alpha=LEAKY_SLOPE)
            case "softmax":
                return graph.op("Softmax", write(operands[0]), axis=axis)
            case "sum":
                return graph.op("ReduceSum", write(operands[0]), graph.integers([axis]))
        if head in _OPERATORS:
            return graph.op(_OPERATORS[head], *map(write, operands))
        return write(_DEFINITIONS[head](*operands))

    return Padded(write(operation.formula), lengths)


def _numbers(graph: Builder, term: Term, place: int, y: Value) -> str:
    if isinstance(term, Weight):
        return along_features(graph, graph.tensors(term)[0], y)
    if isinstance(term, tuple):
        return along_features(graph, graph.constant(f"{graph.scope}/{place}", np.array(term, np.float32)), y)
    assert not isinstance(term, Value)
    return graph.number(float(term))
