"""Layers that change each training image at random. In eval mode they add no operation."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Natural
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.graph import Graph, Operation, Value
from trainctl.ir.operations import augmentation
from trainctl.nn.layers.base import IMAGE, Arrays, Layer, LayerWeights, Mode, Node, Sample
from trainctl.nn.layers.dropout import example_key

Share = Annotated[float, msgspec.Meta(gt=0, le=1)]
Draw = Callable[[int, int], int]  # from a draw's number and a count of choices, to one of them


class Augmentation(Layer, frozen=True, kw_only=True):
    accepts: ClassVar[tuple[Kind, ...]] = ("image",)

    def operation(self, x: Value, place: str) -> Operation:
        raise NotImplementedError

    def changed(self, image: Array, draw: Draw) -> Array:
        raise NotImplementedError

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(self.operation(inputs[0], node.name)) if graph.train_mode else inputs[0]

    def reference(self, node: Node, batch: Sequence[Sequence[Array]], tensors: Arrays, mode: Mode) -> list[Array]:
        if not mode.train:
            return [image for (image,) in batch]
        place = zlib.crc32(node.name.encode())

        def draws(example: int) -> Draw:
            return lambda number, choices: example_key(mode, place + (number << 32), example) % 2**31 * choices >> 31

        return [self.changed(image, draws(example)) for (image,), example in zip(batch, mode.examples, strict=True)]


def _sides(dims: tuple[int, ...], share: float) -> tuple[int, int]:
    """That share of an image's height and width, to the nearest pixel but never 0."""
    height, width = (max(math.floor(side * share + 0.5), 1) for side in dims[1:])
    return height, width


class RandomFlip(Augmentation, frozen=True, kw_only=True, tag="random_flip"):
    """Mirrors half of the images in training."""

    horizontal: bool = True
    vertical: bool = False

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample(settings, (IMAGE,)) for settings in ({}, {"vertical": True})]

    def operation(self, x: Value, place: str) -> Operation:
        return augmentation.RandomFlip(x, self.horizontal, self.vertical, place)

    def changed(self, image: Array, draw: Draw) -> Array:
        image = image[:, :, ::-1] if self.horizontal and draw(0, 2) else image
        return image[:, ::-1] if self.vertical and draw(1, 2) else image


class RandomCrop(Augmentation, frozen=True, kw_only=True, tag="random_crop"):
    """In training, crops a random region of each zero-padded image, and resizes it to the image's size."""

    padding: Natural = 4
    min_side: Share = 1.0

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample(settings, (IMAGE,)) for settings in ({"padding": 2}, {"padding": 1, "min_side": 0.4})]

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        if self.padding >= min(shapes[0].dims[1:]):
            raise ConfigError(
                f"has padding {self.padding}, which could move all of an {shapes[0]} out of view. "
                "Use about an eighth of its side.",
                ("padding",),
            )
        return shapes[0]

    def operation(self, x: Value, place: str) -> Operation:
        return augmentation.RandomCrop(x, _sides(x.shape.dims, self.min_side), self.padding, place)

    def changed(self, image: Array, draw: Draw) -> Array:
        padded = np.pad(image, [(0, 0), *[(self.padding, self.padding)] * 2])
        for axis, (side, least) in enumerate(zip(image.shape[1:], _sides(image.shape, self.min_side), strict=True)):
            size = least + draw(axis, side - least + 1)
            start = draw(2 + axis, side + 2 * self.padding - size + 1)
            padded = padded.take(start + (2 * np.arange(side) + 1) * size // (2 * side), axis + 1)
        return padded


class RandomErase(Augmentation, frozen=True, kw_only=True, tag="random_erase"):
    """In training, zeroes a rectangle in some of the images."""

    probability: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.5
    max_side: Share = 0.5

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample(settings, (IMAGE,)) for settings in ({}, {"probability": 1.0, "max_side": 0.9})]

    def operation(self, x: Value, place: str) -> Operation:
        return augmentation.RandomErase(x, _sides(x.shape.dims, self.max_side), self.probability, place)

    def changed(self, image: Array, draw: Draw) -> Array:
        if draw(4, 2**24) >= np.float32(self.probability) * 2**24:
            return image
        tall, wide = (1 + draw(axis, most) for axis, most in enumerate(_sides(image.shape, self.max_side)))
        top, left = draw(2, image.shape[1] - tall + 1), draw(3, image.shape[2] - wide + 1)
        erased = np.zeros(image.shape[1:], bool)
        erased[top : top + tall, left : left + wide] = True
        return np.where(erased, 0, image)
