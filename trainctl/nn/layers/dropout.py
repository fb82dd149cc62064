"""Dropout. A mask is a function of (seed, epoch, example, layer, position), so it is computed again, never stored."""

import zlib
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.settings.base import Fraction
from trainctl.ir.constants import KEY_MIXERS, POSITION_MIXERS
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations import elementwise
from trainctl.ir.operations.shapes import CHANNELS_FIRST, CHANNELS_LAST
from trainctl.nn.layers.base import IMAGE, SEQUENCE, VECTOR, Arrays, Layer, LayerWeights, Mode, Node, Sample


def drop(graph: Graph, x: Value, rate: float, place: str) -> Value:
    """`place` names this use of dropout within the network."""
    return graph.add(elementwise.Dropout(x, rate, place)) if graph.train_mode else x


def example_key(mode: Mode, place: int, example: int) -> int:
    """The 64 bits from which an example's random choices at one place follow."""
    key = 0
    for part in (mode.seed, mode.epoch, place, int(example)):
        key = (key + part + KEY_MIXERS[0]) % 2**64
        key = (key ^ key >> 30) * KEY_MIXERS[1] % 2**64
        key = (key ^ key >> 27) * KEY_MIXERS[2] % 2**64
        key ^= key >> 31
    return key


def reference_dropout(
    x: Array, rate: float, place: str, example: int, mode: Mode, positions: Array | None = None
) -> Array:
    """For an example whose features come last. `positions` are those of its values, if it is only a part."""
    if not mode.train:
        return x
    key = example_key(mode, zlib.crc32(place.encode()), example)
    first, second, third = np.array(POSITION_MIXERS, np.uint32)
    bits = (np.arange(x.size) if positions is None else positions).astype(np.uint32) * first + np.uint32(key % 2**32)
    bits = (bits ^ bits >> 16) * second ^ np.uint32(key >> 32)
    bits = (bits ^ bits >> 15) * third
    dropped = (bits >> 8).reshape(x.shape) * 2.0**-24 < np.float32(rate)
    return np.where(dropped, 0, x / (1 - rate))


class Dropout(Layer, frozen=True, kw_only=True, tag="dropout"):
    """Zeroes a fraction of the values in training, and scales the rest up to match."""

    rate: Fraction

    streams: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({"rate": 0.4}, (shape,)) for shape in (VECTOR, IMAGE, SEQUENCE)]

    def gives_both_directions(self, after_bidirectional: bool) -> bool:
        return after_bidirectional

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return drop(graph, inputs[0], self.rate, node.name)

    def reference(self, node: Node, batch: Sequence[Sequence[Array]], tensors: Arrays, mode: Mode) -> list[Array]:
        there, back = (
            (CHANNELS_LAST, CHANNELS_FIRST) if node.shape.kind == "image" else [range(len(node.shape.dims))] * 2
        )
        return [
            reference_dropout(x.transpose(there), self.rate, node.name, example, mode).transpose(back)
            for (x,), example in zip(batch, mode.examples, strict=True)
        ]
