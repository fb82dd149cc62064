"""Self-attention over an example's real steps."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Count, Fraction, Positive, Settings
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations import attention
from trainctl.ir.operations.attention import FARTHEST, Heads
from trainctl.nn.layers.activation import softmax
from trainctl.nn.layers.base import SEQUENCE, Arrays, Layer, LayerWeights, Mode, Node, Sample, by_rows
from trainctl.nn.layers.dense import matrix_spec, project, reference_project
from trainctl.nn.layers.dropout import reference_dropout
from trainctl.nn.layers.tensors import TensorSpec

_SCORES_AT_ONCE = 2**18  # in the reference
Buckets = Annotated[int, msgspec.Meta(ge=4, le=256, multiple_of=4)]


class RotaryScaling(Settings, frozen=True, kw_only=True):
    """Slows the rotation by `factor`. With a `length`, only for the pairs that make few turns in so many steps."""

    factor: Positive
    length: Count | None = None
    turns: tuple[Positive, Positive] = (1.0, 4.0)  # below the first, a pair is slowed fully; above the second, not

    def __post_init__(self) -> None:
        if not self.turns[0] < self.turns[1]:
            raise ConfigError("The first number of turns must be below the second.", ("turns",))


class Attention(Layer, frozen=True, kw_only=True, tag="attention"):
    """Multi-head self-attention. `causal` hides later steps, and `rotary` is the base of rotary positions."""

    heads: Count
    causal: bool = False
    kv_heads: Count | None = None  # None: as many as heads
    rotary: Positive | None = None
    dropout: Fraction = 0.0
    use_bias: bool = True
    out_bias: bool | None = None  # None: as use_bias
    head_size: Count | None = None  # None: features / heads
    scale: Positive | None = None  # of the scores. None: 1 / √head_size
    window: Count | None = None  # a step sees only those that are fewer steps away
    qk_norm: Positive | None = None  # the epsilon of an RMS norm of each query and key
    rotary_scaling: RotaryScaling | None = None
    relative_buckets: Buckets | None = None  # of distances, each with a learned bias for each head

    accepts: ClassVar[tuple[Kind, ...]] = ("sequence",)
    streams: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.heads % (self.kv_heads or 1):
            raise ConfigError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads}).", ("kv_heads",))
        if self.rotary_scaling and not self.rotary:
            raise ConfigError("rotary_scaling needs `rotary`, the base, such as 10000.", ("rotary_scaling",))

    @classmethod
    def samples(cls) -> list[Sample]:
        decoder = {"heads": 4, "kv_heads": 2, "causal": True, "rotary": 100, "use_bias": False}
        scaling = {"factor": 3, "length": 60}
        return [
            Sample({"heads": 3, "dropout": 0.3}, (SEQUENCE.with_features(9),)),
            Sample(decoder, (SEQUENCE.with_features(16),)),
            Sample({"heads": 2, "head_size": 6, "qk_norm": 0.1, "scale": 0.7, "out_bias": False}, (SEQUENCE,)),
            Sample({"heads": 1, "rotary": 50, "rotary_scaling": scaling}, (SEQUENCE.with_features(6),)),
            Sample({"heads": 2, "window": 4, "relative_buckets": 8}, (SEQUENCE.with_features(6),)),
        ]

    @property
    def looks_ahead(self) -> bool:
        return not self.causal

    def _heads(self, features: int) -> Heads:
        return Heads(self.heads, self.kv_heads or self.heads, self.head_size or features // self.heads)

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        size = self._heads(shapes[0].features).size
        if not self.head_size and shapes[0].features % self.heads:
            raise ConfigError(
                f"has {self.heads} heads, which do not divide the {shapes[0].features} features of a {shapes[0]}.",
                ("heads",),
            )
        if self.rotary and size % 2:
            raise ConfigError(
                f"has heads of {size} features, but rotary rotates them in pairs. "
                f"Make {'head_size' if self.head_size else 'features / heads'} even.",
                ("rotary",),
            )
        return shapes[0]

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        features = shapes[0].features
        heads = self._heads(features)
        specs = {"in_proj_weight": matrix_spec(heads.stacked_width, features)}
        if self.use_bias:
            specs["in_proj_bias"] = TensorSpec((heads.stacked_width,), "zeros")
        if self.qk_norm:
            specs["q_norm.weight"] = specs["k_norm.weight"] = TensorSpec((heads.size,), "ones")
        if self.relative_buckets:
            specs["relative_bias"] = TensorSpec((self.relative_buckets, self.heads), "zeros", across_copies=True)
        specs["out_proj.weight"] = matrix_spec(features, heads.width)
        if self.use_bias if self.out_bias is None else self.out_bias:
            specs["out_proj.bias"] = TensorSpec((features,), "zeros")
        return specs

    def _frequencies(self, size: int) -> Array:
        """How fast each pair of a head's features turns, in radians a step."""
        assert self.rotary
        plain, scaling = np.asarray(self.rotary ** (-np.arange(0, size, 2) / size)), self.rotary_scaling
        if scaling is None:
            return plain
        kept = np.interp(plain * scaling.length / math.tau, scaling.turns, (0, 1)) if scaling.length else 0.0
        return plain * (kept + (1 - kept) / scaling.factor)

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        heads, rate = self._heads(node.shape.features), self.dropout if graph.train_mode else 0.0
        stacked = project(graph, inputs[0], weights["in_proj_weight"], weights.get("in_proj_bias"))
        if self.qk_norm:
            norms = weights["q_norm.weight"], weights["k_norm.weight"]
            stacked = graph.add(attention.HeadNorm(stacked, heads, *norms, self.qk_norm))
        if self.rotary:
            stacked = graph.add(attention.Rotary(stacked, heads, tuple(self._frequencies(heads.size).tolist())))
        scoring = self.scale, self.window, weights.get("relative_bias")
        mixed = graph.add(attention.Attention(stacked, heads, self.causal, rate, node.name, *scoring))
        return project(graph, mixed, weights["out_proj.weight"], weights.get("out_proj.bias"))

    def reference(self, node: Node, batch: Sequence[Sequence[Array]], tensors: Arrays, mode: Mode) -> list[Array]:
        stacked = by_rows(
            [x for (x,) in batch], lambda x: reference_project(x, tensors, "in_proj_weight", "in_proj_bias", mode)
        )
        mixed = [self._mixed(node, each, place, tensors, mode) for place, each in enumerate(stacked)]
        return by_rows(mixed, lambda x: reference_project(x, tensors, "out_proj.weight", "out_proj.bias", mode))

    def _mixed(self, node: Node, stacked: Array, place: int, tensors: Arrays, mode: Mode) -> Array:
        """For the example at this `place` in the batch, in blocks of queries."""
        heads, steps = self._heads(node.shape.features), len(stacked)
        by_head = stacked.reshape(steps, -1, heads.size).swapaxes(0, 1)  # (heads, steps, size)
        q, k, v = np.split(by_head, [heads.count, heads.count + heads.kv_count])
        k, v = (np.repeat(part, heads.count // heads.kv_count, axis=0) for part in (k, v))
        if self.qk_norm:
            q, k = (x / np.sqrt(np.square(x).mean(-1, keepdims=True) + self.qk_norm) for x in (q, k))
            q, k = q * tensors["q_norm.weight"], k * tensors["k_norm.weight"]
        if self.rotary:
            q, k = (_turned(x, self._frequencies(heads.size)) for x in (q, k))
        biases = [tensors["relative_bias"]] if self.relative_buckets else []

        def attend(queries: Array, q: Array, k: Array, v: Array, bias: Array | None = None) -> Array:
            scores = k @ (q[:, queries] * (self.scale or heads.size**-0.5)).swapaxes(1, 2)  # (heads, keys, queries)
            ahead = np.arange(steps)[:, None] - queries
            if bias is not None:
                scores = scores + bias[_bucket(ahead, len(bias))].transpose((2, 0, 1))
            if self.causal:
                scores = np.where(ahead > 0, -np.inf, scores)
            if self.window:
                scores = np.where(np.abs(ahead) >= self.window, -np.inf, scores)
            shares = softmax(scores, 1)
            if self.dropout:
                positions = np.arange(heads.count * steps).reshape(-1, steps, 1) * steps + queries
                shares = reference_dropout(shares, self.dropout, node.name, mode.examples[place], mode, positions)
            return shares.swapaxes(1, 2) @ v

        blocks = np.array_split(np.arange(steps), min(steps, -(-heads.count * steps**2 // _SCORES_AT_ONCE)))
        parts = [mode.recomputed(functools.partial(attend, queries), q, k, v, *biases) for queries in blocks]
        return np.concatenate(parts, axis=1).swapaxes(0, 1).reshape(steps, -1)


def _bucket(ahead: Array, buckets: int) -> Array:
    """For a key so many steps after the query. In each direction, half the buckets widen with the distance."""
    distance, exact = np.abs(ahead), buckets // 4
    further = np.log(np.maximum(distance, exact) / exact) / math.log(FARTHEST / exact) * exact + 1e-9
    return np.minimum(distance, exact) + np.minimum(further.astype(int), exact - 1) + 2 * exact * (ahead > 0)


def _turned(x: Array, frequencies: Array) -> Array:
    """(heads, steps, size). Feature i and feature i + size / 2 are a point in a plane."""
    angles = np.arange(x.shape[1])[:, None] * frequencies
    (first, second), cos, sin = np.split(x, 2, axis=-1), np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)
