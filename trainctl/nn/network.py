"""A network's wiring, shapes and tensors, worked out from its layers' settings. Nothing is allocated here."""

import copy
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import OUTPUT, ConfigError, ExampleError
from trainctl.core.settings.convert import Key
from trainctl.core.shapes import Shape
from trainctl.core.wording import suggestion
from trainctl.ir.graph import Adapter, Graph, Lengths, Value, Weight
from trainctl.ir.operations.data import READING, Input
from trainctl.nn.layers import Layer
from trainctl.nn.layers.base import Node
from trainctl.nn.layers.composite import Composite, SavedWeights
from trainctl.nn.layers.tensors import ADAPTER_SUFFIXES, TensorSpec
from trainctl.nn.layers.wiring import (
    BLOCK_INPUT,
    DEFAULT_INPUT,
    SECOND_INPUT,
    check_wiring,
    data_inputs,
    in_first_copy,
    input_names,
    layer_names,
    widths_by_layer,
)
from trainctl.nn.lora import Lora

MOST_NODES = 20_000
_ADVICE = {
    ("tokens", "sequence"): "Put an embedding first.",
    ("id", "vector"): "Put an embedding first.",
    ("vector", "image"): "Set data.shape to [C, H, W], or put a reshape layer first.",
    ("vector", "sequence"): "Set data.shape to [T, F], or put a reshape layer first.",
    ("sequence", "vector"): "For sequences, use layer_norm.",
}


class Expanded(NamedTuple):
    """A composite layer, whose parts are the nodes whose names start with its own and a dot."""

    layer: Composite
    inputs: tuple[str, ...]
    output: str  # a node


class _Scope(NamedTuple):
    """Where layers are placed: in the network itself, or in a composite."""

    prefix: str = ""
    sources: tuple[str, ...] = (DEFAULT_INPUT,)  # its first layer reads the first
    owner: Composite | None = None
    key: Key = ("network",)
    is_written: bool = True  # `key` is the owner's own place in the config, not that of a layer around it
    twin: str | None = None  # the prefix of the composite whose tensors it shares

    def key_of(self, index: int) -> tuple[Key, bool]:
        own = (index,) if self.owner is None else self.owner.key_of(index) if self.is_written else None
        return (*self.key, *(own or ())), own is not None


class Forward(NamedTuple):
    graph: Graph
    values: dict[str, Value]  # of the inputs and the layers, by name
    output: Value


class Network:
    """`layers` are the given ones, named, and with the settings that come from the data filled in.

    `nodes` are what runs: each composite layer has given way to its parts. `adapters` go by their matrices' names.
    With `from_nodes`, the layers are those of another network's nodes, whose names may hold dots.
    `outputs` gives the layer of each output, by default the last; `auto_units` may then have the width of each.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        inputs: Mapping[str, Shape],
        auto_units: int | Mapping[str, int | None] | None = None,
        adapters: Mapping[str, Lora] | None = None,
        from_nodes: bool = False,
        outputs: Mapping[str, str] | None = None,
    ) -> None:
        if not from_nodes:
            check_wiring(layers)
        self.inputs = {name: inputs[name] for name in data_inputs(layers)[0] if name in inputs}
        self.tensors: dict[str, TensorSpec] = {}
        self.composites: dict[str, Expanded] = {}
        self.adapters = dict(adapters or {})
        self._offered, self._from_nodes, self._outputs = list(inputs), from_nodes, outputs
        self._auto_units = widths_by_layer(layers, outputs, auto_units)
        self._by_name: dict[str, Node] = {}
        self.layers = self._place_all(layers, _Scope())
        if unfit := [name for name in self.adapters if name not in self.tensors or not self.tensors[name].adaptable]:
            raise ConfigError(f"{unfit[0]} is not a matrix that can have an adapter.", ("params",))

        ends = {name: self._end(layer) for name, layer in (outputs or {OUTPUT: next(reversed(self._by_name))}).items()}
        self._find_live(ends)

    def _find_live(self, ends: Mapping[str, str]) -> None:
        """What the outputs depend on, from the nodes where they end back to the inputs."""
        needed = set(ends.values())
        for node in reversed(self._by_name.values()):
            if node.name in needed and node.name not in self.inputs:
                needed.update(node.inputs)
        live = needed - self.inputs.keys()
        self.nodes = [replace(node, live=node.name in live) for node in self._by_name.values()]
        self.live_nodes = [node for node in self.nodes if node.live]
        self.id_readers = [node for node in self.live_nodes if node.layer.reads_ids]
        self.live_inputs = [name for name in self.inputs if name in needed]
        self.number_inputs = [name for name in self.live_inputs if not self.inputs[name].holds_ids]
        self.output_nodes = {name: replace(self._by_name[end], live=True) for name, end in ends.items()}
        *_, self.output_node = self.output_nodes.values()  # for code that deals with one output
        self.output = self.output_node.shape
        used = {stored for node in self.live_nodes for stored in node.tensors.values()}
        self.unreached = [name for name, spec in self.tensors.items() if name not in used and not spec.is_statistic]

    def given(self, nodes: Collection[str]) -> "Network":
        """The same network, but these nodes' values come as inputs of their names."""
        rest = copy.copy(self)
        vars(rest).pop("work", None)
        rest.inputs = self.inputs | {name: self._by_name[name].shape for name in nodes}
        rest._find_live({name: node.name for name, node in self.output_nodes.items()})
        rest.inputs = {name: rest.inputs[name] for name in rest.live_inputs}
        return rest

    def with_inputs(self, inputs: Mapping[str, Shape]) -> "Network":
        return Network(self.layers, inputs, None, self.adapters, self._from_nodes, self._outputs)

    def with_outputs(self, outputs: Mapping[str, str]) -> "Network":
        return Network(self.layers, self.inputs, None, self.adapters, self._from_nodes, outputs)

    def of_output(self, name: str) -> "Network":
        """With the same tensors, and that output alone."""
        return (
            self if list(self.output_nodes) == [OUTPUT] else self.with_outputs({OUTPUT: self.output_nodes[name].name})
        )

    def with_adapters(self, adapters: Mapping[str, Lora]) -> "Network":
        """In place of any that it has."""
        if adapters == self.adapters:
            return self
        return Network(self.layers, self.inputs, None, adapters, self._from_nodes, self._outputs)

    def node_name(self, name: str) -> str:
        """The name of the node that gives a layer's output: for a composite, its last part."""
        return self.composites[name].output if name in self.composites else name

    def _end(self, layer: str) -> str:
        if (name := self.node_name(layer)) not in self._by_name:
            raise ConfigError(f"There is no layer {layer!r}.{suggestion(layer, self._by_name)}", ("outputs",))
        return name

    def saved_weights(self) -> list[SavedWeights]:
        """Those that its layers bring, checked against its tensors' shapes but not yet read."""
        found = (layer.saved_weights(self.tensors) for layer in self.layers if isinstance(layer, Composite))
        return [weights for weights in found if weights is not None]

    def _place_all(self, layers: Sequence[Layer], scope: _Scope) -> list[Layer]:
        """Returns them named and resolved."""
        placed, first = [], BLOCK_INPUT if scope.owner else DEFAULT_INPUT
        outer = dict(zip((first, SECOND_INPUT), scope.sources, strict=False))
        for index, (layer, local, reads) in enumerate(
            zip(layers, layer_names(layers), input_names(layers, first), strict=True)
        ):
            name, (key, is_written) = scope.prefix + local, scope.key_of(index)
            sources = tuple(outer.get(read) or self.node_name(scope.prefix + read) for read in reads)
            share = scope.twin + local if scope.twin else layer.share and scope.prefix + layer.share
            try:
                shapes = self._input_shapes(layer, sources)
                layer = replace(layer, name=local).resolved(shapes, self._auto_units.get(name.partition(".")[0]))
                if isinstance(layer, Composite):
                    parts, twin = layer.parts(shapes[0]), self._twin(layer, share)
                else:
                    wired = replace(layer.reading(reads), name=name, inputs=sources, share=share)
                    self._place(wired, shapes, key, bool(scope.twin))
            except ConfigError as problem:
                raise ConfigError(f"Layer {name} {problem}", (*key, *problem.key * is_written)) from None
            if isinstance(layer, Composite):
                layer = layer.settled(self._place_all(parts, _Scope(f"{name}.", sources, layer, key, is_written, twin)))
                self.composites[name] = Expanded(layer, sources, next(reversed(self._by_name)))
            placed.append(layer)
        return placed

    def _shape_of(self, source: str) -> Shape:
        if source in self._by_name:
            return self._by_name[source].shape
        if source not in self.inputs:
            raise ConfigError(
                f"reads {source!r}, which is neither an earlier layer nor an input of the data "
                f"({', '.join(self._offered)}).{suggestion(source, [*self._by_name, *self._offered])}",
                ("inputs",),
            )
        return self.inputs[source]

    def _input_shapes(self, layer: Layer, sources: tuple[str, ...]) -> tuple[Shape, ...]:
        shapes = tuple(map(self._shape_of, sources))
        for source, shape in zip(sources, shapes, strict=True):
            if shape.kind not in layer.accepts:
                advice = [_ADVICE[pair] for kind in layer.accepts if (pair := (shape.kind, kind)) in _ADVICE]
                wanted = " or ".join(layer.accepts)
                raise ConfigError(
                    " ".join([f"({layer.type_name}) takes {wanted}, but {source} is {shape}.", *advice[:1]])
                )
        return shapes

    def _twin(self, layer: Composite, share: str | None) -> str | None:
        """A composite shares another by sharing it part for part."""
        if share is None:
            return None
        if share not in self.composites or type(self.composites[share].layer) is not type(layer):
            raise ConfigError(f"cannot share {share}, which is not an earlier layer of the same type.", ("share",))
        return f"{share}."

    def _place(self, layer: Layer, shapes: tuple[Shape, ...], key: Key, in_twin: bool) -> None:
        """The layer has the network's own names for itself, its inputs and what it shares."""
        name, sources = layer.name, layer.inputs
        assert name and sources
        if len(self._by_name) == MOST_NODES:
            raise ConfigError(f"exceeds the limit of {MOST_NODES:,} layers in a network. Lower a `repeat`.")
        output, specs = layer.output_shape(shapes), layer.tensor_specs(shapes)
        if in_twin and not specs:
            layer = replace(layer, share=None)
        before = self._by_name.get(sources[0])
        both = before is not None and before.layer.gives_both_directions(before.after_bidirectional)
        tensors = self._with_adapters(self._claim(layer, specs))
        self._by_name[name] = Node(name, layer, sources, shapes, output, tensors, True, both, key)

    def _with_adapters(self, tensors: dict[str, str]) -> dict[str, str]:
        added = {}
        for local, stored in tensors.items():
            if stored in self.adapters and self.tensors[stored].adaptable:
                for suffix, spec in self.adapters[stored].tensor_specs(self.tensors[stored]).items():
                    self.tensors[stored + suffix], added[local + suffix] = spec, stored + suffix
        return tensors | added

    def _claim(self, layer: Layer, specs: dict[str, TensorSpec]) -> dict[str, str]:
        """Registers the layer's own tensors, and finds those that it shares."""
        shared: dict[str, str] = {}
        if layer.share is not None:
            if (owner := self._by_name.get(layer.share)) is None:
                advice = suggestion(layer.share, self._by_name)
                if layer.share in self.composites:
                    advice = f" Name one of its parts, such as {self.node_name(layer.share)}."
                raise ConfigError(
                    f"cannot share {layer.share!r}, which is not a single earlier layer.{advice}", ("share",)
                )
            shared = {local: stored for local, stored in owner.tensors.items() if local in specs}
            tied = layer.weight_is_matrix and owner.layer.weight_is_matrix and type(layer) is not type(owner.layer)
            alike = type(layer) is type(owner.layer) and len(shared) == len(specs)
            if not shared or not (tied or alike):  # a dense layer that is tied to a table has a bias of its own
                raise ConfigError(
                    f"({layer.type_name}: {', '.join(specs) or 'no tensors'}) cannot share {owner.name} "
                    f"({owner.layer.type_name}: {', '.join(owner.tensors) or 'no tensors'}).",
                    ("share",),
                )
        for local, spec in specs.items():
            if spec.across_copies and (first := f"{in_first_copy(str(layer.name))}.{local}") in self.tensors:
                shared.setdefault(local, first)
        for local, stored in shared.items():
            mine, theirs = specs[local], self.tensors[stored]
            if mine.shape != theirs.shape:
                raise ConfigError(f"needs a {local} of {mine.shape}, but {stored} is {theirs.shape}.", ("share",))
            if mine.axes != theirs.axes:  # a table that a dense layer reads too: by row, with a dense gradient
                self.tensors[stored] = replace(
                    theirs, axes=None, takes_any_order=False, sparse_grad=False, adaptable=False
                )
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
            own = {local: self._weight(name, frozen) for local, name in node.tensors.items()}
            values[node.name] = node.layer.build(graph, node, [values[name] for name in node.inputs], own)
        return Forward(graph, values, values[self.output_node.name])

    def _weight(self, name: str, frozen: Collection[str]) -> Weight:
        adapter = None
        if name in self.adapters:
            a, b = (self._weight(name + suffix, frozen) for suffix in ADAPTER_SUFFIXES)
            adapter = Adapter(a, b, self.adapters[name].factor)
        return Weight(name, self.tensors[name].shape, name in frozen, adapter)

    def looks_ahead(self) -> Node | None:
        """The first layer that lets a step see later steps."""
        with_steps = (node for node in self.live_nodes if node.input_shapes[0].has_steps)
        return next((node for node in with_steps if node.layer.looks_ahead), None)

    @property
    def size(self) -> int:
        """The values in all its tensors."""
        return sum(spec.size for spec in self.tensors.values())

    @property
    def parameter_count(self) -> int:
        """The values in its tensors, without running statistics."""
        return sum(spec.size for spec in self.tensors.values() if not spec.is_statistic)

    @functools.cached_property
    def work(self) -> int:
        """Roughly, the multiply-adds of one example's forward pass."""
        return sum(operation.work for operation in self.forward().graph.operations)

    def values_per_example(self, steps: int | None = None) -> int:
        """In the inputs and the layers' outputs, for an example of `steps` steps, or else the longest seen."""
        shapes = [*self.inputs.values(), *(node.shape for node in self.live_nodes)]
        return sum(steps * shape.features if steps and shape.ragged else shape.size for shape in shapes)

    def output_steps(self, input_steps: Mapping[str, int], output: Node | None = None) -> int:
        """The padded length of an output with steps, for inputs padded to `input_steps`."""
        steps = dict(input_steps)
        for node in self.live_nodes:
            if node.shape.ragged:
                steps[node.name] = int(node.layer.output_lengths(np.array(max(steps[name] for name in node.inputs))))
            elif node.shape.has_steps:
                steps[node.name] = node.shape.dims[0]
        return steps[(output or self.output_node).name]

    def output_lengths(self, input_lengths: Mapping[str, Array], examples: Array) -> dict[str, Array | None]:
        """Each output's lengths, if it has steps. `examples` are the indices that go with them, for messages."""
        lengths, (nodes, outputs) = dict(input_lengths), self._length_plan
        for node, sources in nodes:
            given = [lengths[name] for name in sources]
            for other in given[1:]:
                if other is not given[0] and (wrong := np.flatnonzero(other != given[0])).size:
                    raise ExampleError(
                        examples[wrong[0]],
                        f"gives layer {node.name} sequences of {given[0][wrong[0]]} and {other[wrong[0]]} steps "
                        "to join. They must be equally long.",
                    )
            if (most := node.layer.most_steps) and (wrong := np.flatnonzero(given[0] > most)).size:
                raise ExampleError(
                    examples[wrong[0]],
                    f"has {given[0][wrong[0]]} steps, but layer {node.name} has positions for {most}. "
                    "Shorten it, as data.max_length does, or train with a larger max_length in that layer.",
                )
            if node.shape.ragged:
                lengths[node.name] = own = node.layer.output_lengths(given[0])
                if own is not given[0] and (wrong := np.flatnonzero(own < 1)).size:
                    raise ExampleError(
                        examples[wrong[0]],
                        f"is too short for layer {node.name}: its {given[0][wrong[0]]} steps there give no output. "
                        "Add padding, or use a smaller kernel or pool size.",
                    )
            elif node.shape.has_steps:
                lengths[node.name] = np.full(len(examples), node.shape.dims[0])
        return {name: lengths.get(source) for name, source in outputs.items()}

    @functools.cached_property
    def _length_plan(self) -> tuple[list[tuple[Node, list[str]]], dict[str, str]]:
        """The few layers that change, limit or join lengths, and the outputs, each with where its lengths come from."""
        nodes, origins, probe = [], {name: name for name in self.inputs}, np.ones(1, np.int64)
        for node in self.live_nodes:
            given = zip(node.inputs, node.input_shapes, strict=True)
            sources = list(dict.fromkeys(origins[name] for name, shape in given if shape.has_steps))
            passes_on = node.shape.ragged and node.layer.output_lengths(probe) is probe
            origins[node.name] = sources[0] if passes_on else node.name
            if len(sources) > 1 or node.layer.most_steps or (node.shape.has_steps and not passes_on):
                nodes.append((node, sources))
        return nodes, {name: origins[node.name] for name, node in self.output_nodes.items()}
