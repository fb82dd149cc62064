"""PReLU, clipping and affine maps as ONNX operators."""

import math
from dataclasses import replace

import numpy as np

from trainctl.interop.onnx.builder import Builder, Padded
from trainctl.interop.onnx.operations import along_features, exports
from trainctl.ir.graph import Weight
from trainctl.ir.operations.piecewise import Affine, Clip, PReLU


@exports(PReLU)
def _prelu(graph: Builder, operation: PReLU) -> Padded:
    x, slopes = graph[operation.x], operation.slopes
    if not isinstance(slopes, Weight):
        return replace(x, name=graph.op("LeakyRelu", x.name, alpha=float(slopes)))
    return replace(x, name=graph.op("PRelu", x.name, along_features(graph, graph.tensors(slopes)[0], operation.x)))


@exports(Clip)
def _clip(graph: Builder, operation: Clip) -> Padded:
    x = graph[operation.x]
    bounds = (graph.number(bound) if math.isfinite(bound) else "" for bound in (operation.low, operation.high))
    return replace(x, name=graph.op("Clip", x.name, *bounds))


@exports(Affine)
def _affine(graph: Builder, operation: Affine) -> Padded:
    y = graph[operation.x].name
    for operator, numbers, neutral in (("Mul", operation.factors, 1), ("Add", operation.offsets, 0)):
        if numbers != (neutral,):
            constant = graph.constant(f"{graph.scope}/{operator}", np.array(numbers, np.float32))
            y = graph.op(operator, y, along_features(graph, constant, operation.x))
    return replace(graph[operation.x], name=y)
