"""Scaled dot-product attention within each example, and rotary positions."""

from typing import NamedTuple

import numpy as np

from trainctl.core.arrays import Array
from trainctl.ir.graph import Gradients, Graph, Operation, Saved, Value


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
    """softmax(q·kᵀ / √size) · v for each head. Dropout's positions run over (head, key, query)."""

    stacked: Value
    heads: Heads
    causal: bool
    rate: float
    place: str  # names it within the network

    def result(self) -> Value:
        return self.stacked.with_width(self.heads.width)

    @property
    def multiply_adds(self) -> int:
        steps = self.y.rows_per_example
        return steps * (steps + 1 if self.causal else 2 * steps) * self.heads.width

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        gradient = AttentionGradient(dy, self.stacked, self.y, self.saved, self.multiply_adds, y=self.stacked.like())
        yield self.stacked, graph.add(gradient)


class AttentionGradient(Operation):
    dy: Value
    stacked: Value
    mixed: Value  # the forward pass's result
    forward: Saved
    forward_multiply_adds: int

    @property
    def multiply_adds(self) -> int:
        """Four products, and the scores again, where the forward pass has two."""
        return self.forward_multiply_adds * 5 // 2


class Rotary(Operation):
    """Turns features i and i + size/2 of each query and key by the step's number times the pair's frequency."""

    stacked: Value
    heads: Heads
    base: float
    backwards: bool = False

    @property
    def frequencies(self) -> Array:
        return np.asarray(self.base ** (-2 * np.arange(self.heads.size // 2) / self.heads.size))

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.stacked, graph.add(Rotary(dy, self.heads, self.base, not self.backwards))
