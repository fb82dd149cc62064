"""Attention, without a T × T matrix. A warp has one step and head, and meets 32 others at a time, one to a thread.

`moments` keeps each query's largest score, and the inverse of its sum of exponentials.
"""

from trainctl.backend.cpu.jit.pointers import given
from trainctl.backend.cuda.arguments import WARP, Attending, Count, Floats, Operand, Single
from trainctl.backend.cuda.jit import inline
from trainctl.backend.cuda.kernels.singles import LOWEST, ONE, ZERO, exp, fma, is_dropped, key_of
from trainctl.backend.cuda.kernels.threads import (
    divide,
    example_of,
    from_lane,
    lane,
    position,
    warp,
    warp_max,
    warp_sum,
)


def remember(cache: Floats, past: Count, stacked: Operand, width: int) -> None:
    """Appends the keys and values, which are each row's last `width` features."""
    row, j = divide(position(), width)
    if row < stacked.rows.total:
        cache[past * width + position()] = stacked.buffer[(row + 1) * stacked.width - width + j]


@inline
def _dot(left: Floats, right: Floats, size: int) -> Single:
    total = ZERO
    for j in range(size):
        total = fma(left[j], right[j], total)
    return total


@inline
def _fill(out: Floats, size: int) -> None:
    """With zeros. Here and below, a thread touches only the features that have its lane's number."""
    for j in range(lane(), size, WARP):
        out[j] = ZERO


@inline
def _add_rows(out: Floats, kept: Single, share: Single, rows: Floats, pitch: int, count: int, size: int) -> None:
    """out = kept · out + Σ row i · the `share` of thread i."""
    for first in range(0, size, WARP):
        j, total = min(first + lane(), size - 1), ZERO
        for i in range(min(count, WARP)):
            total = fma(from_lane(share, i), rows[i * pitch + j], total)
        if first + lane() < size:
            out[j] = fma(out[j], kept, total)


@inline
def _layout(a: Attending) -> tuple[int, int, int]:
    """The features of a row's queries, of its keys, and of all of it."""
    return a.heads * a.size, a.kv_heads * a.size, (a.heads + 2 * a.kv_heads) * a.size


@inline
def _reach(a: Attending, step: int, steps: int, is_key: bool) -> tuple[int, int]:
    """The keys that a query sees, or the queries that see a key."""
    first, end = (max(step - a.window + 1, 0), min(step + a.window, steps)) if a.window else (0, steps)
    return (first, end) if not a.causal else (step, end) if is_key else (first, step + 1)


@inline
def _gain(a: Attending, mask: int, head: int, key: int, query: int, steps: int) -> Single:
    """Dropout's."""
    return ZERO if a.rate > ZERO and is_dropped(mask, (head * steps + key) * steps + query, a.rate) else a.gain


@inline
def _bucket(a: Attending, key: int, query: int) -> int:
    return a.buckets[a.farthest + max(min(query - key, a.farthest), -a.farthest)]


@inline
def _score(a: Attending, q: Floats, k: Floats, head: int, key: int, query: int) -> Single:
    score = _dot(q, k, a.size) * a.scale
    return score + a.bias[_bucket(a, key, query) * a.heads + head] if given(a.bias) else score


def forward(y: Floats, a: Attending, moments: Floats, cache: Floats, past: Count) -> None:
    row, head = divide(warp(), a.heads)
    if row >= a.rows.total:
        return
    (example, origin, steps), (width, kv_width, pitch) = example_of(a.rows, row), _layout(a)
    q, out, query = a.stacked + (row * pitch + head * a.size), y + warp() * a.size, row - origin
    keys = a.stacked + (origin * pitch + width)
    if given(cache):
        keys, pitch, query, steps = cache, 2 * kv_width, past + query, past + steps
    keys = keys + divide(head * a.kv_heads, a.heads)[0] * a.size
    (start, end), mask, best, total = _reach(a, query, steps, False), key_of(a.draws, example), LOWEST, ZERO
    _fill(out, a.size)
    for first in range(start, end, WARP):
        key = first + lane()
        score = _score(a, q, keys + key * pitch, head, key, query) if key < end else LOWEST
        before, best = best, warp_max(best if best > score else score)
        share, kept = exp(score - best), exp(before - best)
        total = fma(total, kept, warp_sum(share))
        share *= _gain(a, mask, head, key, query, steps)
        _add_rows(out, kept, share, keys + (first * pitch + kv_width), pitch, end - first, a.size)
    for j in range(lane(), a.size, WARP):
        out[j] /= total
    if lane() == 0:
        moments[2 * warp()], moments[2 * warp() + 1] = best, ONE / total


@inline
def _pair(
    a: Attending, moments: Floats, dy: Floats, mean: Single, example: int, head: int, key: int, query: int
) -> tuple[Single, Single]:
    """The share of a key's value in a query's result, and the gradient of their score. `mean` is dy · y."""
    (width, kv_width, pitch), origin = _layout(a), a.rows.starts[example]
    unit, steps = (origin + query) * a.heads + head, a.rows.starts[example + 1] - origin
    k = a.stacked + ((origin + key) * pitch + width + divide(head * a.kv_heads, a.heads)[0] * a.size)
    score = _score(a, a.stacked + ((origin + query) * pitch + head * a.size), k, head, key, query)
    share = exp(score - moments[2 * unit]) * moments[2 * unit + 1]
    gain = _gain(a, key_of(a.draws, example), head, key, query, steps)
    return share * gain, share * (_dot(dy + unit * a.size, k + kv_width, a.size) * gain - mean)


def backward_queries(
    result: Floats, a: Attending, moments: Floats, dy: Floats, means: Floats, y: Floats, d_bias: Floats, buckets: int
) -> None:
    """Also writes the `means` and, if there are `buckets`, each row's part of the bias's gradient."""
    row, head = divide(warp(), a.heads)
    if row >= a.rows.total:
        return
    (example, origin, steps), (width, _, pitch) = example_of(a.rows, row), _layout(a)
    mean, out = _dot(dy + warp() * a.size, y + warp() * a.size, a.size), result + (row * pitch + head * a.size)
    if lane() == 0:
        means[warp()] = mean
    keys = a.stacked + (origin * pitch + width + divide(head * a.kv_heads, a.heads)[0] * a.size)
    start, end = _reach(a, row - origin, steps, False)
    _fill(out, a.size)
    for first in range(start, end, WARP):
        key = min(first + lane(), end - 1)
        slope = _pair(a, moments, dy, mean, example, head, key, row - origin)[1]
        _add_rows(out, ONE, slope * a.scale, keys + first * pitch, pitch, end - first, a.size)
        for bucket in range(buckets):
            total = warp_sum(slope if first + lane() < end and _bucket(a, key, row - origin) == bucket else ZERO)
            if lane() == 0:
                at = (row * buckets + bucket) * a.heads + head
                d_bias[at] = d_bias[at] + total if first > start else total


def backward_keys(result: Floats, a: Attending, moments: Floats, dy: Floats, means: Floats) -> None:
    """And the values, summed over the heads that share them."""
    row, kv_head = divide(warp(), a.kv_heads)
    if row >= a.rows.total:
        return
    (example, origin, steps), (width, kv_width, pitch) = example_of(a.rows, row), _layout(a)
    out, sharing = result + (row * pitch + width + kv_head * a.size), divide(a.heads, a.kv_heads)[0]
    start, end = _reach(a, row - origin, steps, True)
    _fill(out, a.size)
    _fill(out + kv_width, a.size)
    for head in range(kv_head * sharing, (kv_head + 1) * sharing):
        for first in range(start, end, WARP):
            query, at, count = min(first + lane(), end - 1), origin + first, end - first
            mean = means[(origin + query) * a.heads + head]
            share, slope = _pair(a, moments, dy, mean, example, head, row - origin, query)
            _add_rows(out, ONE, slope * a.scale, a.stacked + (at * pitch + head * a.size), pitch, count, a.size)
            _add_rows(out + kv_width, ONE, share, dy + (at * width + head * a.size), width, count, a.size)
