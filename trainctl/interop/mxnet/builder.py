"""The network under construction: its layers, as a config lists them, and where their tensors come from."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from trainctl.config.yaml_reader import MAX_VALUES
from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.annotations import fields_of
from trainctl.core.settings.convert import convert
from trainctl.core.shapes import Shape
from trainctl.core.wording import quoted
from trainctl.interop.mxnet.params import Params
from trainctl.interop.mxnet.values import Constant, Flow, Refusal, Settings, moves, own_axes
from trainctl.nn.layers import Layer
from trainctl.nn.layers.wiring import DEFAULT_INPUT
from trainctl.nn.network import MOST_NODES
from trainctl.nn.renaming import Dims, Source

MOST_VALUES = 2**31 - 1  # of one example, in any layer

Tensors = Mapping[str, Constant | Sequence[Constant]]  # by a layer's own names for them. Several are stacked


class Builder:
    def __init__(self, params: Params) -> None:
        self.params = params
        self.stored = {name: Constant(name, array) for name, array in params.arrays.items()}
        self.implied: set[str] = set()  # the stored arrays that were read without a node
        self.layers: dict[str, Settings] = {}  # by name, in order
        self.frozen: list[tuple[str, str]] = []  # (layer, a glob on its tensors) that MXNet does not train
        self.notices: dict[str, None] = {}
        self.loss: str | None = None  # that the graph's last operator stands for
        self.scope = ""  # the node being translated, after which its layers are named
        self._sources: dict[str, tuple[Source, dict[str, Array]]] = {}
        self._owners: dict[Constant, tuple[str, Tensors]] = {}  # by weight: the first layer that has it
        self._moved: dict[tuple[str, str], tuple[str, Shape]] = {}
        self._bidirectional: set[str] = set()
        self._last_numbers: dict[str, int] = {}
        self._listed = 0
        self._room = 2 * sum(array.size for array in params.arrays.values())  # for values that `joined` makes

    def tell(self, notice: str) -> None:
        self.notices[notice] = None

    def count(self, values: int) -> None:
        """Before work that grows with a list, which the config or the model file would have to spell out."""
        self._listed += values
        if self._listed > MAX_VALUES:
            raise Refusal(f"makes the config exceed its limit of {MAX_VALUES:,} values.")

    def named(self, name: str) -> Constant:
        """A stored array that the graph implies, and has no node for."""
        if name not in self.stored:
            raise Refusal(
                f"needs {quoted(name)}, which is missing from {self.params.path}. Are the two files from the same "
                "model?"
            )
        self.implied.add(name)
        return self.stored[name]

    def joined(self, name: str, parts: Sequence[Constant]) -> Constant:
        """End to end. Parts that were joined before could otherwise double at each node."""
        self._room -= sum(part.array.size for part in parts)
        if self._room < 0:
            raise Refusal("joins more values than the parameter file contains. The file is damaged.")
        return Constant(name, np.concatenate([part.array for part in parts]))

    def read(self, tensor: str, shape: Dims) -> Array:
        source, arrays = self._sources[tensor]
        with np.errstate(all="ignore"):
            source.read(arrays.__getitem__, values := np.empty(shape, np.float32))
        return values

    @staticmethod
    def checked(settings: Settings) -> Layer:
        try:
            return convert(settings, Layer)
        except ConfigError as problem:
            raise Refusal(f"has settings that the layer {settings['type']} cannot take: {problem}") from None

    def gives_both_directions(self, layer: str) -> bool:
        """Whether `last_step` would take half of this layer's features from the first step."""
        return layer in self._bidirectional

    def apply(self, settings: Settings, x: Flow, tensors: Tensors | None = None) -> Flow:
        """A layer that treats each element alike, wherever it lies."""
        return replace(x, layer=self._add(settings, [x], tensors or {})[0])

    def along(
        self, settings: Settings, inputs: Sequence[Flow], axes: Sequence[int], tensors: Tensors | None = None
    ) -> Flow:
        """A layer whose examples have these of MXNet's axes, before and after it."""
        inputs = [self.arranged(x, axes) for x in inputs]
        x, (name, shape) = inputs[0], self._add(settings, inputs, tensors or {})
        sizes = dict(zip(axes, shape.dims, strict=False))
        dims = (size if axis == x.batch_axis else sizes.get(axis, size) for axis, size in enumerate(x.dims))
        return replace(x, layer=name, shape=shape, dims=tuple(dims))

    def over_features(
        self, settings: Settings, inputs: Sequence[Flow], axis: int, tensors: Tensors | None = None
    ) -> Flow:
        """A layer whose features are that axis."""
        x, axis = inputs[0], inputs[0].axis(axis)
        kept = x.example_axes if len(x.example_axes) == len(x.shape.dims) else x.long_axes
        others = [other for other in kept if other != axis]
        return self.along(settings, inputs, [axis, *others] if len(others) > 1 else [*others, axis], tensors)

    def to_vector(self, settings: Settings, x: Flow, dims: Dims, tensors: Tensors | None = None) -> Flow:
        """A layer that makes a vector of x as it lies. MXNet's result has the shape `dims`."""
        name, shape = self._add(settings, [x], tensors or {})
        return Flow(name, shape, (0,), dims)

    def looked_up(self, settings: Settings, ids: Flow, tensors: Tensors) -> Flow:
        name, shape = self._add(settings, [ids], tensors)
        return Flow(name, shape, tuple(range(len(shape.dims))), (*ids.dims, shape.features), ids.spacing)

    def arranged(self, x: Flow, axes: Sequence[int]) -> Flow:
        """The same value, from a layer whose examples have these of MXNet's axes."""
        for settings in moves(x, axes):
            if (key := (x.layer, repr(settings))) not in self._moved:
                self._moved[key] = self._add(settings, [x], {}, f"{x.layer}_{settings['type']}")
            x = replace(x, layer=self._moved[key][0], shape=self._moved[key][1])
        return replace(x, order=tuple(axes.index(axis) for axis in sorted(axes)) or (0,))

    def transposed(self, x: Flow, axes: Sequence[int]) -> Flow:
        dims, long_axes = tuple(x.dims[axis] for axis in axes), [axis for axis in axes if x.sizes[axis] > 1]
        if long_axes == x.long_axes:
            return replace(x, dims=dims)
        if (ours := own_axes(x)) is not None:
            order = [ours[axis] for axis in long_axes]
            return replace(x, dims=dims, order=(*order, *(axis for axis in x.order if axis not in order)))
        # Axes that stay side by side count as one, which is how a channel shuffle fits into three.
        following, merged = dict(itertools.pairwise(x.long_axes)), list(x.dims)
        for first, second in reversed(list(itertools.pairwise(long_axes))):
            if following.get(first) == second:
                merged[first], merged[second] = merged[first] * merged[second], 1
        x = replace(x, dims=tuple(merged))
        x = self.arranged(x, [axis for axis in axes if x.sizes[axis] > 1])
        return replace(x, dims=dims, order=tuple(range(len(x.shape.dims))))

    def _add(self, settings: Settings, inputs: Sequence[Flow], tensors: Tensors, name: str = "") -> tuple[str, Shape]:
        kind, shapes = settings["type"], [x.shape for x in inputs]
        if len(self.layers) == MOST_NODES:
            raise Refusal(f"exceeds the limit of {MOST_NODES:,} layers in a network.")
        self.count(len(inputs) + len(tensors))
        layer = self.checked(settings)
        if any(shape.kind not in layer.accepts for shape in shapes):
            raise Refusal(
                "mixes ids and numbers. If a model has an Embedding, no other operator can read the model's input."
            )
        try:
            shape = layer.output_shape(shapes)
        except ConfigError as problem:
            raise Refusal(f"{str(problem).partition('. ')[0].rstrip('.')}. Check --input-shape.") from None
        if math.prod(shape.dims) > MOST_VALUES:
            raise Refusal(
                f"gives a {shape}, but an example can have at most {MOST_VALUES:,} values. Check --input-shape."
            )
        name = self._free_name(name or self.scope.removesuffix("_fwd") or kind)
        for local, spec in layer.tensor_specs(shapes).items():
            self._sources[f"{name}.{local}"] = self._source(tensors[local], spec.shape, inputs[0])
        written = {"type": kind, "name": name, "inputs": [x.layer for x in inputs]}
        defaults = {key: field.default for key, field in fields_of(type(layer)).items()}
        written |= {key: value for key, value in settings.items() if defaults.get(key) != value}
        self.layers[name] = written | self._sharing(name, kind, tensors)
        if layer.gives_both_directions(self.gives_both_directions(inputs[0].layer)):
            self._bidirectional.add(name)
        return name, shape

    def _free_name(self, wish: str) -> str:
        """Layers' names go into globs and dotted keys, so only letters, digits, _ and - are kept."""
        name = stem = re.sub(r"[^\w-]", "_", wish[-100:])
        while name in self.layers or name == DEFAULT_INPUT:
            self._last_numbers[stem] = self._last_numbers.get(stem, 1) + 1
            name = f"{stem}_{self._last_numbers[stem]}"
        return name

    def _source(self, given: Constant | Sequence[Constant], shape: Dims, x: Flow) -> tuple[Source, dict[str, Array]]:
        parts = [given] if isinstance(given, Constant) else given
        source, arrays = Source(tuple(part.name for part in parts)), {part.name: part.array for part in parts}
        for name, wanted in source.their_shapes(shape).items():
            if arrays[name].shape != wanted:
                raise Refusal(
                    f"gets {x}, and so needs {quoted(name)} to be {wanted}, but in {self.params.path} it is "
                    f"{arrays[name].shape}. Check --input-shape, and that the two files are from the same model."
                )
        return source, arrays

    def _sharing(self, name: str, kind: str, tensors: Tensors) -> Settings:
        """A layer that has an earlier one's tensors shares them, so that they stay tied in training."""
        if not isinstance(weight := tensors.get("weight"), Constant):
            return {}
        owner, theirs = self._owners.setdefault(weight, (name, tensors))
        if owner == name:
            return {}
        kinds = {kind, self.layers[owner]["type"]}
        if kinds == {"dense", "embedding"} or (len(kinds) == 1 and theirs == tensors):
            return {"share": owner}
        self.tell(
            f"The layers {owner} and {name} each get a copy of {quoted(weight.name)}: the copies are trained "
            "separately."
        )
        return {}
