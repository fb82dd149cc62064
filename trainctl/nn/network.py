"""A network's wiring, shapes and tensors, worked out from its layers' settings. Nothing is allocated here."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError, ExampleError
from trainctl.core.settings.suggestions import suggest
from trainctl.core.shapes import Shape
from trainctl.ir.graph import Graph, Lengths, Value, Weight
from trainctl.ir.operations.data import READING, Input
from trainctl.nn.layers import Layer
from trainctl.nn.layers.base import Node
from trainctl.nn.layers.tensors import TensorSpec

DEFAULT_INPUT = "data"
_ADVICE = {
    ("tokens", "sequence"): "Put an embedding first.",
    ("id", "vector"): "Put an embedding first.",
    ("vector", "image"): "Set data.shape to [C, H, W], or put a reshape layer first.",
    ("vector", "sequence"): "Set data.shape to [T, F], or put a reshape layer first.",
    ("sequence", "vector"): "For sequences there is layer_norm.",
}


def _suggestion(name: str, known: Iterable[str]) -> str:
    return f" {suggest(name, list(known))}".rstrip()


def layer_names(layers: Sequence[Layer]) -> list[str]:
    """A layer without a name gets its type and its number among the layers of that type."""
    seen: Counter[str] = Counter()
    names = []
    for layer in layers:
        seen[layer.type_name] += 1
        names.append(f"{layer.type_name}{seen[layer.type_name]}" if layer.name is None else layer.name)
    return names


def _input_names(layers: Sequence[Layer]) -> list[tuple[str, ...]]:
    before = [DEFAULT_INPUT, *layer_names(layers)]
    return [(before[index],) if layer.inputs is None else layer.inputs for index, layer in enumerate(layers)]


def data_inputs(layers: Sequence[Layer]) -> tuple[list[str], list[str]]:
    """The names of the data inputs that the layers read, and of those among them that an embedding reads."""
    own = set(layer_names(layers))
    reads = [(name, layer) for layer, names in zip(layers, _input_names(layers), strict=True) for name in names]
    outside = [(name, layer) for name, layer in reads if name not in own]
    ids = [name for name, layer in outside if layer.reads_ids]
    return list(dict.fromkeys(name for name, _ in outside)), list(dict.fromkeys(ids))


def check_wiring(layers: Sequence[Layer]) -> None:
    """Raises every error that can be found without the data."""
    if not layers:
        raise ConfigError("The network has no layers. Add one, such as {type: dense, units: auto}.", ("network",))
    names = layer_names(layers)
    every, earlier = set(names), set[str]()
    for index, (layer, name, inputs) in enumerate(zip(layers, names, _input_names(layers), strict=True)):
        key = ("network", index)
        if name in earlier or name == DEFAULT_INPUT:
            owner = "the data" if name == DEFAULT_INPUT else "an earlier layer"
            raise ConfigError(f"The name {name!r} already belongs to {owner}. Choose another.", (*key, "name"))
        if not name or "." in name or not name.isprintable():
            raise ConfigError(f"{name!r} cannot name a layer: a name is printable and has no dot.", (*key, "name"))
        if len(inputs) < 2 if layer.joins_inputs else len(inputs) != 1:
            rule = "joins two layers or more: list them, as in inputs: [a, b]"
            if not layer.joins_inputs:
                rule = "takes one input. To join several, use add, multiply or concat"
            raise ConfigError(f"Layer {name} {rule}.", (*key, "inputs"))
        for source in inputs:
            if source in every and source not in earlier:
                raise ConfigError(
                    f"Layer {name} reads {source!r}, which does not come before it. Layers run in order, "
                    "and a layer cannot have the name of a data input.",
                    (*key, "inputs"),
                )
        if layer.share is not None and layer.share not in earlier:
            raise ConfigError(
                f"Layer {name} shares {layer.share!r}, which is no earlier layer.{_suggestion(layer.share, earlier)}",
                (*key, "share"),
            )
        earlier.add(name)


class Forward(NamedTuple):
    graph: Graph
    values: dict[str, Value]  # of the inputs and the layers, by name
    output: Value


class Network:
    """`layers` are the given ones, named, and with the settings that come from the data filled in."""

    def __init__(self, layers: Sequence[Layer], inputs: Mapping[str, Shape], auto_units: int | None = None) -> None:
        check_wiring(layers)
        self.inputs = {name: inputs[name] for name in data_inputs(layers)[0] if name in inputs}
        self.tensors: dict[str, TensorSpec] = {}
        self._offered = list(inputs)
        self._by_name: dict[str, Node] = {}
        for index, (layer, name, sources) in enumerate(
            zip(layers, layer_names(layers), _input_names(layers), strict=True)
        ):
            try:
                self._by_name[name] = self._place(replace(layer, name=name), name, sources, auto_units)
            except ConfigError as problem:
                raise ConfigError(f"Layer {name} {problem}", ("network", index, *problem.key)) from None

        needed = {name}
        for node in reversed(self._by_name.values()):
            if node.name in needed:
                needed.update(node.inputs)
        self.nodes = [replace(node, live=node.name in needed) for node in self._by_name.values()]
        self.live_nodes = [node for node in self.nodes if node.live]
        self.live_inputs = [name for name in self.inputs if name in needed]
        self.number_inputs = [name for name in self.live_inputs if not self.inputs[name].holds_ids]
        self.layers = [node.layer for node in self.nodes]
        self.output = self.nodes[-1].shape
        used = {stored for node in self.live_nodes for stored in node.tensors.values()}
        self.unreached = [name for name, spec in self.tensors.items() if name not in used and not spec.is_statistic]

    def _shape_of(self, source: str) -> Shape:
        if source in self._by_name:
            return self._by_name[source].shape
        if source not in self.inputs:
            raise ConfigError(
                f"reads {source!r}, which is neither an earlier layer nor an input of the data "
                f"({', '.join(self._offered)}).{_suggestion(source, [*self._by_name, *self._offered])}",
                ("inputs",),
            )
        return self.inputs[source]

    def _place(self, layer: Layer, name: str, sources: tuple[str, ...], auto_units: int | None) -> Node:
        shapes = tuple(map(self._shape_of, sources))
        for source, shape in zip(sources, shapes, strict=True):
            if shape.kind not in layer.accepts:
                advice = [_ADVICE[pair] for kind in layer.accepts if (pair := (shape.kind, kind)) in _ADVICE]
                wanted = " or ".join(layer.accepts)
                raise ConfigError(
                    " ".join([f"({layer.type_name}) takes {wanted}, but {source} is {shape}.", *advice[:1]])
                )
        layer = layer.resolved(shapes, auto_units)
        output = layer.output_shape(shapes)
        before = self._by_name.get(sources[0])
        both = before is not None and before.layer.gives_both_directions(before.after_bidirectional)
        return Node(name, layer, sources, shapes, output, self._claim(layer, layer.tensor_specs(shapes)), True, both)

    def _claim(self, layer: Layer, specs: dict[str, TensorSpec]) -> dict[str, str]:
        """Registers the layer's own tensors, and finds those that it shares."""
        shared: dict[str, str] = {}
        if layer.share is not None:
            owner = self._by_name[layer.share]
            shared = {local: stored for local, stored in owner.tensors.items() if local in specs}
            tied = layer.weight_is_matrix and owner.layer.weight_is_matrix and type(layer) is not type(owner.layer)
            alike = type(layer) is type(owner.layer) and len(shared) == len(specs)
            if not shared or not (tied or alike):  # a dense layer that is tied to a table has a bias of its own
                raise ConfigError(
                    f"({layer.type_name}: {', '.join(specs) or 'no tensors'}) cannot share {owner.name} "
                    f"({owner.layer.type_name}: {', '.join(owner.tensors) or 'no tensors'}).",
                    ("share",),
                )
        for local, stored in shared.items():
            mine, theirs = specs[local], self.tensors[stored]
            if mine.shape != theirs.shape:
                raise ConfigError(f"needs a {local} of {mine.shape}, but {stored} is {theirs.shape}.", ("share",))
            if mine.axes != theirs.axes:  # a table that a dense layer reads too: by row, with a dense gradient
                self.tensors[stored] = replace(theirs, axes=None, takes_any_order=False, sparse_grad=False)
        self.tensors |= {f"{layer.name}.{local}": spec for local, spec in specs.items() if local not in shared}
        return {local: shared.get(local, f"{layer.name}.{local}") for local in specs}

    def forward(self, train_mode: bool = False, frozen: Collection[str] = ()) -> Forward:
        """A new graph of the forward pass. Its inputs have the names of the data's."""
        graph, values = Graph(train_mode=train_mode), {}
        graph.label = READING
        for name in self.live_inputs:
            shape = self.inputs[name]
            values[name] = graph.add(Input(name, y=Value(shape, Lengths(name) if shape.ragged else None)))
        for node in self.live_nodes:
            graph.label = (node.name, "forward")
            own = {
                local: Weight(name, self.tensors[name].shape, name in frozen) for local, name in node.tensors.items()
            }
            values[node.name] = node.layer.build(graph, node, [values[name] for name in node.inputs], own)
        return Forward(graph, values, values[self.nodes[-1].name])

    def looks_ahead(self) -> str | None:
        """The first layer that lets a step see later steps."""
        with_steps = (node for node in self.live_nodes if node.input_shapes[0].has_steps)
        return next((node.name for node in with_steps if node.layer.looks_ahead), None)

    @functools.cached_property
    def work(self) -> int:
        """Roughly, the multiply-adds of one example's forward pass."""
        return sum(operation.work for operation in self.forward().graph.operations)

    def values_per_example(self, steps: int | None = None) -> int:
        """In the inputs and the layers' outputs, for an example of `steps` steps, or else the longest seen."""
        shapes = [*self.inputs.values(), *(node.shape for node in self.live_nodes)]
        return sum(steps * shape.features if steps and shape.ragged else shape.size for shape in shapes)

    def output_steps(self, input_steps: Mapping[str, int]) -> int:
        """The padded length of an output with steps, for inputs padded to `input_steps`."""
        steps = dict(input_steps)
        for node in self.live_nodes:
            if node.shape.ragged:
                steps[node.name] = int(node.layer.output_lengths(np.array(max(steps[name] for name in node.inputs))))
            elif node.shape.has_steps:
                steps[node.name] = node.shape.dims[0]
        return steps[self.nodes[-1].name]

    def output_lengths(self, input_lengths: Mapping[str, Array], examples: Array) -> Array | None:
        """Follows the examples' lengths through the layers. `examples` are their indices, for messages."""
        lengths = dict(input_lengths)
        for node in self.live_nodes:
            given = [
                lengths[name] for name, shape in zip(node.inputs, node.input_shapes, strict=True) if shape.has_steps
            ]
            for other in given[1:]:
                if (wrong := np.flatnonzero(other != given[0])).size:
                    raise ExampleError(
                        examples[wrong[0]],
                        f"gives layer {node.name} sequences of {given[0][wrong[0]]} and {other[wrong[0]]} steps "
                        "to join. They must be equally long.",
                    )
            if node.shape.ragged:
                lengths[node.name] = node.layer.output_lengths(given[0])
                if (wrong := np.flatnonzero(lengths[node.name] < 1)).size:
                    raise ExampleError(
                        examples[wrong[0]],
                        f"is too short for layer {node.name}: "
                        f"its {given[0][wrong[0]]} steps there leave none. Add padding, or shrink the window.",
                    )
            elif node.shape.has_steps:
                lengths[node.name] = np.full(len(examples), node.shape.dims[0])
        return lengths.get(self.nodes[-1].name)
