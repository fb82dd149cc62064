"""Attention, whose threads take turns at the examples' heads; rotary positions; and norms of queries and keys."""

import zlib
from typing import NamedTuple

import numpy as np

from trainctl.backend.cpu.kernels.constants import attention_room
from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.lookup import number_steps
from trainctl.backend.cpu.lowering.matmul import MULTIPLY
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.team import COUNT, FIRST, Along, LaneArgument
from trainctl.backend.cpu.runtime.buffers import Buffer
from trainctl.core.arrays import Array
from trainctl.ir.operations.attention import (
    FARTHEST,
    Attention,
    AttentionGradient,
    HeadNorm,
    HeadNormGradient,
    Heads,
    Rotary,
)


class _Attended(NamedTuple):
    heads: Heads
    moments: tuple[Buffer, int]
    settings: tuple[LaneArgument, ...]  # that both passes' kernels take


def _on_every_thread(lane: Lane, kernel: str, heads: Heads, *arguments: LaneArgument) -> None:
    threads, room = len(lane.threads), lane.own_buffers(attention_room(heads.size))
    lane.divide(threads, kernel, *arguments, FIRST, threads, room, MULTIPLY, *lane.scratch)


@lowers(Attention, divided=1)
def _attention(lane: Lane, operation: Attention) -> None:
    stacked, y, heads, ports = lane[operation.stacked], lane.result(operation), operation.heads, lane.job.ports
    cache = None
    if lane.job.graph.cached_steps:
        cache = ports.caches[operation.place]
        new = stacked.buffer[heads.width :], stacked.width, stacked.rows.count, 2 * heads.kv_width
        lane.call("attention.remember", cache, ports.past, *new)
        if y.rows.most == 1 and not operation.relative_bias:
            reach = operation.score_factor, operation.window or 0
            shares = FIRST, COUNT, lane.own_buffers(lane.job.graph.cached_steps)
            lane.divide(
                heads.count, "one_query.attend", y.buffer, stacked.buffer, cache, ports.past, *heads, *reach, *shares
            )
            return
    moments = lane.buffer(2 * heads.count * y.rows.most), y.rows.most
    dropout = operation.rate, ports.seed, ports.epoch, zlib.crc32(operation.place.encode()), lane.examples
    bias = lane.optional(operation.relative_bias), operation.buckets if operation.relative_bias else None, FARTHEST
    scoring = int(operation.causal), operation.score_factor, operation.window or 0, *bias
    settings = y.rows.starts, lane.count, *heads, *scoring, *dropout
    lane.saved[operation.saved] = _Attended(heads, moments, settings)
    _on_every_thread(lane, "attention.forward", heads, y.buffer, *moments, stacked.buffer, cache, ports.past, *settings)


@lowers(AttentionGradient, divided=1)
def _attention_gradient(lane: Lane, operation: AttentionGradient) -> None:
    (heads, moments, settings), result = lane.saved[operation.forward], lane.result(operation)
    keys_and_values, shared = result.buffer[heads.width :], heads.kv_count < heads.count
    by_query_head = (keys_and_values, result.width)
    if shared:  # so that no two threads add to one head
        by_query_head = lane.buffer(result.rows.most * 2 * heads.width), 2 * heads.width
    forward = lane[operation.mixed].buffer, *moments, lane[operation.stacked].buffer, *settings
    d_bias = lane.own_gradients(operation.relative_bias) if operation.relative_bias else None
    gradients = result.buffer, *by_query_head, d_bias
    _on_every_thread(lane, "attention.backward", heads, *gradients, lane[operation.dy].buffer, *forward)
    if shared:
        operands = Along(keys_and_values, result.width), result.width, Along(*by_query_head)
        lane.divide(result.rows, "attention.sum_shared_heads", *operands, COUNT, *heads)


@lowers(Rotary, divided=1)
def _rotary(lane: Lane, operation: Rotary) -> None:
    x, heads, job = lane[operation.stacked], operation.heads, lane.job
    most_steps = job.graph.cached_steps or x.rows.most

    def cosines_and_sines() -> Array:
        angles = np.outer(np.arange(most_steps), operation.frequencies)
        return np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32)

    table = job.shared((Rotary, operation.frequencies, most_steps), cosines_and_sines)
    steps, y = lane.buffer(x.rows.most, np.int64), lane.result(operation, x)
    number_steps(lane, steps, x.rows)
    turning = heads.count + heads.kv_count, heads.size, table, -1.0 if operation.backwards else 1.0
    lane.divide(y.rows, "positions.rotate", y, x, Along(steps), COUNT, y.width, *turning)


@lowers(HeadNorm, divided=1)
def _head_norm(lane: Lane, operation: HeadNorm) -> None:
    x, y, heads = lane[operation.stacked], lane.result(operation), operation.heads
    normed = heads.count + heads.kv_count
    inverses = lane.saved[operation.saved] = Along(lane.buffer(normed * x.rows.most), normed)
    weights = lane.storage(operation.query_weight), lane.storage(operation.key_weight)
    lane.divide(x.rows, "rms_norm.forward_heads", y, x, inverses, *weights, COUNT, *heads, operation.epsilon)


@lowers(HeadNormGradient, divided=1)
def _head_norm_gradient(lane: Lane, operation: HeadNormGradient) -> None:
    dy, x, weights = lane[operation.dy], lane[operation.stacked], operation.adds_to
    operands = lane.result(operation, dy), dy, x, lane.saved[operation.forward], *map(lane.storage, weights)
    gradients = map(lane.own_gradients, weights)
    lane.divide(x.rows, "rms_norm.backward_heads", *operands, COUNT, *operation.heads, *gradients)
