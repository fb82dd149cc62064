"""Scaled dot-product attention within each example, and what prepares its queries and keys."""

import math
from typing import NamedTuple

import numpy as np

from trainctl.core.arrays import Array
from trainctl.ir.graph import Gradients, Graph, Operation, Saved, Value, Weight

FARTHEST = 128  # relative positions tell no longer distances apart


class Heads(NamedTuple):
    """A *stacked* row holds `count` queries, then `kv_count` keys and as many values, each of `size` features."""

    count: int  # type: ignore[assignment]
    kv_count: int
    size: int

    @property
    def width(self) -> int:
        return self.count * self.size

    @property
    def kv_width(self) -> int:
        return self.kv_count * self.size

    @property
    def stacked_width(self) -> int:
        return self.width + 2 * self.kv_width


class Attention(Operation):
    """softmax(scale · q·kᵀ + bias) · v for each head. Dropout's positions run over (head, key, query)."""

    stacked: Value
    heads: Heads
    causal: bool
    rate: float
    place: str  # names it within the network
    scale: float | None = None  # None: 1 / √size
    window: int | None = None  # a query sees only the keys that are fewer steps away
    relative_bias: Weight | None = None  # (buckets, heads)

    def result(self) -> Value:
        return self.stacked.with_width(self.heads.width)

    @property
    def multiply_adds(self) -> int:
        steps = self.y.rows_per_example
        reach = min(self.window or steps, steps)
        earlier = reach * (2 * steps - reach + 1) // 2  # pairs of a query and a key that is not after it
        return 2 * (earlier if self.causal else 2 * earlier - steps) * self.heads.width

    @property
    def score_factor(self) -> float:
        return self.scale or 1 / math.sqrt(self.heads.size)

    @property
    def buckets(self) -> Array:
        """The bias's row for a query that is -FARTHEST… FARTHEST steps after the key."""
        assert self.relative_bias
        each_way, distances = self.relative_bias.shape[0] // 2, np.arange(-FARTHEST, FARTHEST + 1)
        exact = each_way // 2
        starts = np.concatenate([np.arange(exact), np.geomspace(exact, FARTHEST, each_way - exact, endpoint=False)])
        return np.searchsorted(starts, np.abs(distances) + 1e-9) - 1 + each_way * (distances < 0)

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        forward = self.stacked, self.y, self.saved, self.multiply_adds, self.relative_bias
        yield self.stacked, graph.add(AttentionGradient(dy, *forward, y=self.stacked.like()))


class AttentionGradient(Operation):
    dy: Value
    stacked: Value
    mixed: Value  # the forward pass's result
    forward: Saved
    forward_multiply_adds: int
    relative_bias: Weight | None = None

    @property
    def adds_to(self) -> tuple[Weight, ...]:
        return (self.relative_bias,) if self.relative_bias else ()

    @property
    def multiply_adds(self) -> int:
        """Four products, and the scores again, where the forward pass has two."""
        return self.forward_multiply_adds * 5 // 2


class Rotary(Operation):
    """Turns features i and i + size/2 of each query and key by the step's number times the pair's frequency."""

    stacked: Value
    heads: Heads
    frequencies: tuple[float, ...]  # in radians a step, for each pair
    backwards: bool = False

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.stacked, graph.add(Rotary(dy, self.heads, self.frequencies, not self.backwards))


class HeadNorm(Operation):
    """An RMS norm of each query and each key. The values pass unchanged."""

    stacked: Value
    heads: Heads
    query_weight: Weight  # (size)
    key_weight: Weight
    epsilon: float

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        gradient = HeadNormGradient(dy, self.stacked, self.heads, self.query_weight, self.key_weight, self.saved)
        yield self.stacked, graph.add(gradient)


class HeadNormGradient(Operation):
    """Of the input and both weights, in one pass."""

    dy: Value
    stacked: Value
    heads: Heads
    query_weight: Weight
    key_weight: Weight
    forward: Saved

    @property
    def adds_to(self) -> tuple[Weight, ...]:
        return self.query_weight, self.key_weight
