"""Attention and rotary positions in ONNX's plain operators, which every runtime has."""

import math
from dataclasses import replace

import numpy as np

from trainctl.interop.onnx.builder import Builder, Padded
from trainctl.interop.onnx.operations import exports, rms_normalised
from trainctl.ir.operations.attention import FARTHEST, Attention, HeadNorm, Heads, Rotary


def _by_head(graph: Builder, stacked: str, heads: Heads) -> str:
    """(N, T, heads, size)."""
    return graph.op("Reshape", stacked, graph.integers([0, 0, heads.stacked_width // heads.size, heads.size]))


def _slice(graph: Builder, value: str, axis: int, start: int, end: int) -> str:
    return graph.op("Slice", value, *(graph.integers([number]) for number in (start, end, axis)))


def _with_values(graph: Builder, queries_and_keys: str, by_head: str, heads: Heads) -> str:
    """Stacked rows again, from new queries and keys and the values of `by_head`."""
    values = _slice(graph, by_head, 2, heads.count + heads.kv_count, heads.count + 2 * heads.kv_count)
    joined = graph.op("Concat", queries_and_keys, values, axis=2)
    return graph.op("Reshape", joined, graph.integers([0, 0, heads.stacked_width]))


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
    scores, keys = graph.op("Mul", scores, graph.number(operation.score_factor)), graph.steps(x.name)
    queries = graph.op("Unsqueeze", keys, graph.integers([1]))
    if table := operation.relative_bias:
        buckets = graph.constant(f"buckets/{table.shape[0]}", operation.buckets)
        near = graph.op("Clip", graph.op("Sub", queries, keys), graph.integers(-FARTHEST), graph.integers(FARTHEST))
        rows = graph.op("Gather", buckets, graph.op("Add", near, graph.integers(FARTHEST)))
        bias = graph.op("Transpose", graph.op("Gather", *graph.tensors(table), rows), perm=[2, 0, 1])
        scores = graph.op("Add", scores, bias)
    if operation.window:
        seen = graph.op("Less", graph.op("Abs", graph.op("Sub", queries, keys)), graph.integers(operation.window))
        scores = graph.op("Where", seen, scores, graph.number(-math.inf))
    if operation.causal:  # which also hides the padding from every real step
        scores = graph.op("Where", graph.op("LessOrEqual", keys, queries), scores, graph.number(-math.inf))
    elif x.lengths is not None:
        seen = graph.op("Less", keys, graph.op("Unsqueeze", x.lengths, graph.integers([1, 2, 3])))
        # Finite, since a window may hold only padding.
        scores = graph.op("Where", seen, scores, graph.number(float(np.finfo(np.float32).min)))
    mixed = graph.op("Transpose", graph.op("MatMul", graph.op("Softmax", scores, axis=-1), v), perm=[0, 2, 1, 3])
    return replace(x, name=graph.op("Reshape", mixed, graph.integers([0, 0, heads.width])))


@exports(Rotary)
def _rotary(graph: Builder, operation: Rotary) -> Padded:
    x, heads = graph[operation.stacked], operation.heads
    by_head, turned = _by_head(graph, x.name, heads), heads.count + heads.kv_count
    frequencies = graph.constant(f"{graph.scope}/frequencies", np.array(operation.frequencies, np.float32))
    steps = graph.op("Unsqueeze", graph.cast(graph.steps(x.name), np.float32), graph.integers([1, 2]))
    angles = graph.op("Mul", steps, frequencies)  # (T, 1, size / 2)
    cosine, sine, pairs = graph.op("Cos", angles), graph.op("Sin", angles), _slice(graph, by_head, 2, 0, turned)
    a, b = _slice(graph, pairs, 3, 0, heads.size // 2), _slice(graph, pairs, 3, heads.size // 2, heads.size)
    first = graph.op("Sub", graph.op("Mul", a, cosine), graph.op("Mul", b, sine))
    second = graph.op("Add", graph.op("Mul", b, cosine), graph.op("Mul", a, sine))
    return replace(x, name=_with_values(graph, graph.op("Concat", first, second, axis=3), by_head, heads))


@exports(HeadNorm)
def _head_norm(graph: Builder, operation: HeadNorm) -> Padded:
    x, heads = graph[operation.stacked], operation.heads
    by_head, parts = _by_head(graph, x.name, heads), []
    for weight, first, count in (
        (operation.query_weight, 0, heads.count),
        (operation.key_weight, heads.count, heads.kv_count),
    ):
        part = _slice(graph, by_head, 2, first, first + count)
        parts.append(rms_normalised(graph, part, graph.tensors(weight)[0], -1, operation.epsilon))
    return replace(x, name=_with_values(graph, graph.op("Concat", *parts, axis=2), by_head, heads))
