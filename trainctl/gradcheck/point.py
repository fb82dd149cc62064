"""The random point at which a case is checked. Its numbers are float32, so both precisions start from the same ones."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.examples import NO_TARGET, Array
from trainctl.core.shapes import Shape
from trainctl.gradcheck.case import Case
from trainctl.nn.layers.embedding import Embedding
from trainctl.nn.layers.recurrent import Recurrent
from trainctl.nn.layers.tensors import TensorSpec
from trainctl.nn.network import Network

_EXAMPLES, _EXAMPLES_WITH_ROWS = 7, 4  # vectors need seven to fill a tile of the matrix product and leave an edge
_LENGTHS = 24  # how many of the shortest lengths that a network accepts are drawn from


@dataclass(frozen=True)
class Point:
    """A list has an array for each example, without padding."""

    tensors: dict[str, Array]
    inputs: dict[str, list[Array]]
    targets: list[Array]  # the loss's labels, or else the outputs' weights
    initial_state: dict[str, tuple[Array, ...]]
    seed: int  # of the dropout masks, and of whatever else is drawn at this point

    def __len__(self) -> int:
        return len(self.targets)

    def state_of(self, examples: Array) -> dict[str, tuple[Array, ...]]:
        return {name: tuple(part[:, examples] for part in parts) for name, parts in self.initial_state.items()}


def draw_point(case: Case, random: np.random.Generator) -> Point:
    network = case.network
    shapes = {name: network.inputs[name] for name in network.live_inputs}
    count = _EXAMPLES_WITH_ROWS if all(len(shape.dims) > 1 for shape in shapes.values()) else _EXAMPLES
    lengths = _draw_lengths(network, count, random)
    inputs = {}
    for name, shape in shapes.items():
        sizes = _sizes(shape, lengths.get(name), count)
        if shape.holds_ids:
            inputs[name] = [np.asarray(random.integers(_id_limit(network, name), size=size)) for size in sizes]
        else:
            inputs[name] = [_normal(random, size) * (random.random(size) >= case.zeros) for size in sizes]
    tensors = {
        name: case.tensors[name] if name in case.tensors else _draw_tensor(spec, random)
        for name, spec in network.tensors.items()
    }
    states = {
        node.name: tuple(
            _normal(random, (layer.num_layers * len(layer.directions), count, layer.hidden_size)) / 2
            for _ in range(layer.state_parts)
        )
        for node in network.live_nodes
        if case.initial_state and isinstance(layer := node.layer, Recurrent)
    }
    output_sizes = _sizes(network.output, network.output_lengths(lengths, np.arange(count)), count)
    return Point(tensors, inputs, _draw_targets(case, output_sizes, random), states, int(random.integers(2**31 - 1)))


def _normal(random: np.random.Generator, size: tuple[int, ...]) -> Array:
    return random.standard_normal(size, np.float32)


def _sizes(shape: Shape, lengths: Array | None, count: int) -> list[tuple[int, ...]]:
    return [shape.dims] * count if lengths is None else [(int(length), *shape.dims[1:]) for length in lengths]


def _id_limit(network: Network, name: str) -> int:
    readers = [node for node in network.live_nodes if isinstance(node.layer, Embedding) and name in node.inputs]
    return min(network.tensors[node.tensors["weight"]].shape[0] for node in readers)


def _draw_tensor(spec: TensorSpec, random: np.random.Generator) -> Array:
    """No zeros or ones, which would hide a missing term or factor."""
    if spec.initial == "ones":
        return random.random(spec.shape, np.float32) + np.float32(0.5)
    spread = {"weight": math.prod(spec.shape[1:]) ** -0.5, "embedding": 1.0, "zeros": 0.3}[spec.initial]
    return _normal(random, spec.shape) * np.float32(spread)


def _draw_targets(case: Case, sizes: list[tuple[int, ...]], random: np.random.Generator) -> list[Array]:
    if case.class_labels:
        classes = max(case.network.output.features, 1 + (case.operator == "sigmoid_cross_entropy"))
        labels = [np.asarray(random.integers(classes, size=size[:-1])) for size in sizes]
        labels[-1].flat[0] = NO_TARGET
        return labels
    if case.loss is not None and case.loss.targets == "classes":
        return [random.random(size, np.float32) for size in sizes]
    return [_normal(random, size) for size in sizes]


def _draw_lengths(network: Network, count: int, random: np.random.Generator) -> dict[str, Array]:
    """For each input with steps. Ragged ones include the shortest length that the network accepts."""
    shapes = {name: shape for name in network.live_inputs if (shape := network.inputs[name]).has_steps}
    longest = max((shape.dims[0] for shape in shapes.values() if shape.ragged), default=0)

    def shortened(cuts: Array, together: bool) -> dict[str, Array]:
        """Ragged inputs are equally long if `together`, and otherwise differ as their longest examples do."""
        return {
            name: np.maximum((longest if together else shape.dims[0]) - cuts * shape.ragged, 1)
            if shape.ragged
            else np.full(len(cuts), shape.dims[0])
            for name, shape in shapes.items()
        }

    def accepts(cut: int, together: bool) -> bool:
        try:
            network.output_lengths(shortened(np.array([cut]), together), np.arange(1))
        except DataError:
            return False
        return True

    for together in (True, False):
        usable = list(itertools.islice((cut for cut in range(longest)[::-1] if accepts(cut, together)), _LENGTHS))
        if usable:
            cuts = [usable[0], usable[-1], *random.choice(usable, count - 2)]
            return shortened(random.permutation(cuts), together)
    return shortened(np.zeros(count, np.int64), False)
