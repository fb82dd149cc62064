"""Attention and rotary positions in ONNX's plain operators, which every runtime has."""

import math
from dataclasses import replace

import numpy as np

from trainctl.interop.onnx.builder import Builder, Padded
from trainctl.interop.onnx.operations import exports
from trainctl.ir.operations.attention import Attention, Heads, Rotary


def _by_head(graph: Builder, stacked: str, heads: Heads) -> str:
    """(N, T, heads, size)."""
    return graph.op("Reshape", stacked, graph.integers([0, 0, heads.stacked_width // heads.size, heads.size]))


@exports(Attention)
def _attention(graph: Builder, operation: Attention) -> Padded:
    x, heads = graph[operation.stacked], operation.heads
    by_head = _by_head(graph, graph.masked(x, graph.number(0.0)), heads)
    own = np.arange(heads.count)
    shared = heads.count + own * heads.kv_count // heads.count

    def part(chosen: list[int], order: list[int]) -> str:
        return graph.op("Transpose", graph.op("Gather", by_head, graph.integers(chosen), axis=2), perm=order)

    q, v = (part(chosen.tolist(), [0, 2, 1, 3]) for chosen in (own, shared + heads.kv_count))
    scores = graph.op("MatMul", q, part(shared.tolist(), [0, 2, 3, 1]))  # (N, heads, queries, keys)
    scores, keys = graph.op("Mul", scores, graph.number(heads.size**-0.5)), graph.steps(x.name)
    if operation.causal:  # which also hides the padding from every real step
        seen = graph.op("LessOrEqual", keys, graph.op("Unsqueeze", keys, graph.integers([1])))
        scores = graph.op("Where", seen, scores, graph.number(-math.inf))
    elif x.lengths is not None:
        seen = graph.op("Less", keys, graph.op("Unsqueeze", x.lengths, graph.integers([1, 2, 3])))
        scores = graph.op("Where", seen, scores, graph.number(-math.inf))
    mixed = graph.op("Transpose", graph.op("MatMul", graph.op("Softmax", scores, axis=-1), v), perm=[0, 2, 1, 3])
    return replace(x, name=graph.op("Reshape", mixed, graph.integers([0, 0, heads.width])))


@exports(Rotary)
def _rotary(graph: Builder, operation: Rotary) -> Padded:
    x, heads = graph[operation.stacked], operation.heads
    by_head, turned = _by_head(graph, x.name, heads), heads.count + heads.kv_count

    def piece(value: str, axis: int, start: int, end: int) -> str:
        return graph.op("Slice", value, *(graph.integers([number]) for number in (start, end, axis)))

    frequencies = graph.constant(f"rotary/{operation.base}/{heads.size}", operation.frequencies.astype(np.float32))
    steps = graph.op("Unsqueeze", graph.cast(graph.steps(x.name), np.float32), graph.integers([1, 2]))
    angles = graph.op("Mul", steps, frequencies)  # (T, 1, size / 2)
    cosine, sine, pairs = graph.op("Cos", angles), graph.op("Sin", angles), piece(by_head, 2, 0, turned)
    a, b = piece(pairs, 3, 0, heads.size // 2), piece(pairs, 3, heads.size // 2, heads.size)
    first = graph.op("Sub", graph.op("Mul", a, cosine), graph.op("Mul", b, sine))
    second = graph.op("Add", graph.op("Mul", b, cosine), graph.op("Mul", a, sine))
    values = piece(by_head, 2, turned, turned + heads.kv_count)
    joined = graph.op("Concat", graph.op("Concat", first, second, axis=3), values, axis=2)
    return replace(x, name=graph.op("Reshape", joined, graph.integers([0, 0, heads.stacked_width])))
