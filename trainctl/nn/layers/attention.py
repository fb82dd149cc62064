"""Self-attention over an example's real steps."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Count, Fraction, Positive
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations import attention
from trainctl.ir.operations.attention import Heads
from trainctl.nn.layers.activation import softmax
from trainctl.nn.layers.base import SEQUENCE, Arrays, Layer, LayerWeights, Mode, Node, Sample, by_rows
from trainctl.nn.layers.dense import matrix_spec, project, reference_project
from trainctl.nn.layers.dropout import reference_dropout
from trainctl.nn.layers.tensors import TensorSpec

_SCORES_AT_ONCE = 2**18  # in the reference


class Attention(Layer, frozen=True, kw_only=True, tag="attention"):
    """Multi-head self-attention. `causal` hides later steps, and `rotary` is the base of rotary positions."""

    heads: Count
    causal: bool = False
    kv_heads: Count | None = None  # None: as many as heads
    rotary: Positive | None = None
    dropout: Fraction = 0.0
    use_bias: bool = True

    accepts: ClassVar[tuple[Kind, ...]] = ("sequence",)
    streams: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.heads % (self.kv_heads or 1):
            raise ConfigError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads}).", ("kv_heads",))

    @classmethod
    def samples(cls) -> list[Sample]:
        decoder = {"heads": 4, "kv_heads": 2, "causal": True, "rotary": 100, "use_bias": False}
        return [
            Sample({"heads": 3, "dropout": 0.3}, (SEQUENCE.with_features(9),)),
            Sample(decoder, (SEQUENCE.with_features(16),)),
        ]

    @property
    def looks_ahead(self) -> bool:
        return not self.causal

    def _heads(self, features: int) -> Heads:
        return Heads(self.heads, self.kv_heads or self.heads, features // self.heads)

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        size, rest = divmod(shapes[0].features, self.heads)
        if rest:
            raise ConfigError(
                f"has {self.heads} heads, which do not divide the {shapes[0].features} features of a {shapes[0]}.",
                ("heads",),
            )
        if self.rotary and size % 2:
            raise ConfigError(
                f"has heads of {size} features, but rotary rotates them in pairs. Make features / heads even.",
                ("rotary",),
            )
        return shapes[0]

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        features = shapes[0].features
        stacked = self._heads(features).stacked_width
        specs = {
            "in_proj_weight": matrix_spec(stacked, features),
            "in_proj_bias": TensorSpec((stacked,), "zeros"),
            "out_proj.weight": matrix_spec(features, features),
            "out_proj.bias": TensorSpec((features,), "zeros"),
        }
        return {name: spec for name, spec in specs.items() if self.use_bias or not name.endswith("bias")}

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        heads, rate = self._heads(node.shape.features), self.dropout if graph.train_mode else 0.0
        stacked = project(graph, inputs[0], weights["in_proj_weight"], weights.get("in_proj_bias"))
        if self.rotary:
            stacked = graph.add(attention.Rotary(stacked, heads, self.rotary))
        mixed = graph.add(attention.Attention(stacked, heads, self.causal, rate, node.name))
        return project(graph, mixed, weights["out_proj.weight"], weights.get("out_proj.bias"))

    def reference(self, node: Node, batch: Sequence[Sequence[Array]], tensors: Arrays, mode: Mode) -> list[Array]:
        stacked = by_rows(
            [x for (x,) in batch], lambda x: reference_project(x, tensors, "in_proj_weight", "in_proj_bias", mode)
        )
        mixed = [self._mixed(node, each, place, mode) for place, each in enumerate(stacked)]
        return by_rows(mixed, lambda x: reference_project(x, tensors, "out_proj.weight", "out_proj.bias", mode))

    def _mixed(self, node: Node, stacked: Array, place: int, mode: Mode) -> Array:
        """For the example at this `place` in the batch, in blocks of queries."""
        heads, steps = self._heads(node.shape.features), len(stacked)
        by_head = stacked.reshape(steps, -1, heads.size).swapaxes(0, 1)  # (heads, steps, size)
        q, k, v = np.split(by_head, [heads.count, heads.count + heads.kv_count])
        k, v = (np.repeat(part, heads.count // heads.kv_count, axis=0) for part in (k, v))
        if self.rotary:
            q, k = _turned(q, self.rotary), _turned(k, self.rotary)

        def attend(queries: Array, q: Array, k: Array, v: Array) -> Array:
            scores = k @ (q[:, queries] / math.sqrt(heads.size)).swapaxes(1, 2)  # (heads, keys, queries)
            if self.causal:
                scores = np.where(np.arange(steps)[:, None] > queries, -np.inf, scores)
            shares = softmax(scores, 1)
            if self.dropout:
                positions = np.arange(heads.count * steps).reshape(-1, steps, 1) * steps + queries
                shares = reference_dropout(shares, self.dropout, node.name, mode.examples[place], mode, positions)
            return shares.swapaxes(1, 2) @ v

        blocks = np.array_split(np.arange(steps), min(steps, -(-heads.count * steps**2 // _SCORES_AT_ONCE)))
        parts = [mode.recomputed(functools.partial(attend, queries), q, k, v) for queries in blocks]
        return np.concatenate(parts, axis=1).swapaxes(0, 1).reshape(steps, -1)


def _turned(x: Array, base: float) -> Array:
    """(heads, steps, size). Feature i and feature i + size / 2 are a point in a plane."""
    _, steps, size = x.shape
    angles = np.arange(steps)[:, None] * base ** (-np.arange(0, size, 2) / size)
    (first, second), cos, sin = np.split(x, 2, axis=-1), np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)
