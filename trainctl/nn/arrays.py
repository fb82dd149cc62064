"""From the arrays and shapes that Python callers give to columns and Shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import OUTPUT, DataError, ExampleError, UsageError
from trainctl.core.examples import Column, Examples
from trainctl.core.settings.convert import convert
from trainctl.core.shapes import Shape
from trainctl.nn.checks import readable
from trainctl.nn.layers import Layer
from trainctl.nn.layers.wiring import DEFAULT_INPUT, data_inputs
from trainctl.nn.network import Network
from trainctl.nn.outputs import OutputLoss, check_outputs, output_layers

States = dict[str, tuple[Array, ...]]  # of recurrent layers, by name


def as_numbers(name: str, values: Any) -> Array:
    try:
        array = np.asarray(values)
    except ValueError:
        raise DataError(f"{name} has rows of different lengths. Pad them to the same length.") from None
    if array.dtype.kind not in "biuf":
        held = f"an array of {array.dtype}" if array.ndim else type(values).__name__
        raise DataError(f"{name} must be an array of real numbers, not {held}.")
    return array


def as_array(name: str, values: Any) -> Array:
    array = as_numbers(name, values)
    if array.ndim == 0:
        raise DataError(f"{name} must be an array whose first axis is the examples, not one number.")
    return array


def as_flag(name: str, value: Any) -> bool:
    """Python's own truth would take "false" for True."""
    if not isinstance(value, int | np.integer | np.bool_):
        raise UsageError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _shape(name: str, dims: Sequence[Any], holds_ids: bool, ragged: bool) -> Shape:
    whole = all(isinstance(size, int | np.integer) and 0 < size < 2**31 for size in dims)
    if not whole or len(dims) > (1 if holds_ids else 3):
        forms = "() or (T,), since an embedding reads it" if holds_ids else "(F,), (T, F) or (C, H, W)"
        raise DataError(f"Each example of {name} must have the shape {forms}; not {tuple(dims)}.")
    sizes = tuple(map(int, dims))
    shape = Shape("tokens" if sizes else "id", sizes) if holds_ids else Shape.of_numbers(sizes or (1,))
    return Shape(shape.kind, shape.dims, ragged and shape.has_steps)


def _input_shapes(inputs: Any, layers: Sequence[Layer]) -> dict[str, Shape]:
    """From a shape per example, or a mapping of them by input. `None` as T makes the length vary."""
    if inputs is None:
        raise UsageError("A Module needs the shape of one example, such as inputs=(784,), (None, 50) or (3, 32, 32).")
    names, ids = data_inputs(layers)
    by_name = inputs if isinstance(inputs, Mapping) else {names[0] if names else DEFAULT_INPUT: inputs}
    shapes = {}
    for name, given in by_name.items():
        if not isinstance(name, str):
            raise UsageError(f"An input's name must be a string, not {name!r}.")
        if isinstance(given, Shape):
            shapes[name] = given
            continue
        dims = list(given) if isinstance(given, Sequence) else [given]
        ragged = len(dims) == (1 if name in ids else 2) and dims[0] is None
        shapes[name] = _shape(name, [1, *dims[1:]] if ragged else dims, name in ids, ragged)
    return shapes


def as_network(layers: Any, inputs: Any, outputs: Sequence[OutputLoss] = ()) -> Network:
    if isinstance(layers, Network):
        return layers
    settings = convert(layers, tuple[Layer, ...], ("network",))
    check_outputs(outputs, settings)
    return Network(settings, _input_shapes(inputs, settings), outputs=output_layers(outputs))


def _lengths(name: str, lengths: Any, count: int, steps: int) -> Array:
    array = as_array("lengths", lengths).copy()
    if array.shape != (count,) or array.dtype.kind not in "iu":
        raise DataError(
            f"lengths must be {count} whole numbers, one per example of {name}; not {array.dtype} {array.shape}."
        )
    if (wrong := np.flatnonzero((array < 1) | (array > steps))).size:
        raise DataError(f"lengths[{wrong[0]}] is {array[wrong[0]]}, but lengths must be from 1 to {steps} for {name}.")
    return array


def as_examples(data: Any, lengths: Any, expected: Mapping[str, Shape]) -> Examples:
    """`lengths` is one array for every input with steps, or a mapping by input.

    Ids and lengths are copied, so that they cannot change between their check and their use.
    """
    if not isinstance(data, Mapping) and len(expected) > 1:
        raise DataError(f"The network has the inputs {list(expected)}. Pass a dict with an array for each.")
    given = data if isinstance(data, Mapping) else dict.fromkeys(expected, data)
    if isinstance(lengths, Mapping) and (unknown := [name for name in lengths if name not in given]):
        raise DataError(f"There are lengths for {unknown[0]!r}, but the data's inputs are {list(given)}.")
    columns = {}
    for name, wanted in expected.items():
        if name not in given:
            raise DataError(f"The network reads the input {name!r}, but the data has only {list(given)}.")
        values = as_array(name, given[name])
        values = values.copy() if wanted.holds_ids else values
        own = lengths.get(name) if isinstance(lengths, Mapping) else lengths
        shape = _shape(name, values.shape[1:], wanted.holds_ids, wanted.ragged or own is not None)
        own = _lengths(name, own, *values.shape[:2]) if shape.has_steps and own is not None else None
        if own is not None and not wanted.ragged and (own == shape.dims[0]).all():
            shape = Shape(shape.kind, shape.dims)
        columns[name] = Column.from_padded(values, shape, own)
    counts = {name: len(column) for name, column in columns.items()}
    if len(set(counts.values())) > 1:
        raise DataError(f"The inputs have different numbers of examples: {counts}.")
    if lengths is not None and not any(column.shape.has_steps for column in columns.values()):
        raise DataError("lengths were given, but no input is tokens or a sequence.")
    return Examples(columns, None, np.arange(max(counts.values()), dtype=np.int64))


def as_states(network: Network, initial: Mapping[str, Any], count: int) -> States:
    """Copies, so that they are still the same if the pass is run again."""
    shapes = {node.name: own for node in network.live_nodes if (own := node.layer.state_shapes(count))}
    if unknown := [name for name in initial if name not in shapes]:
        raise DataError(f"initial_state names {unknown[0]!r}, but the recurrent layers are {list(shapes)}.")
    states = {}
    for name, given in initial.items():
        if given is not None:
            parts = given if isinstance(given, list | tuple) else [given]
            states[name] = tuple(np.array(as_array("initial_state", part), np.float32, order="C") for part in parts)
            if (found := [part.shape for part in states[name]]) != list(shapes[name]):
                raise DataError(
                    f"The initial state of {name} must be {'(h, c), each' if len(shapes[name]) == 2 else '(h,),'} of "
                    f"the shape {shapes[name][0]}: layers × directions, examples, hidden size. Got {found}."
                )
    return states


class Pass(msgspec.Struct, frozen=True):
    """A forward pass on checked examples, with all that is needed to run it again."""

    declared: Network  # `network` may be for other lengths or image sizes
    network: Network
    examples: Examples
    input_steps: dict[str, int]  # padded lengths
    output_steps: dict[str, int]  # by output; 0 without steps
    output_lengths: dict[str, Array | None]
    initial_state: States
    seed: int
    epoch: int

    def by_output(self, what: str, given: Any) -> Mapping[str, Any]:
        """What a caller gives for the only output, or as a dict for several."""
        names = list(self.network.output_nodes)
        if len(names) > 1 and not (isinstance(given, Mapping) and given.keys() <= set(names)):
            raise DataError(f"The network has the outputs {names}, so {what} must be a dict with those keys.")
        return given if len(names) > 1 else {names[0]: given}

    def checked_gradients(self, output_grad: Any) -> dict[str, Column]:
        """An output that is left out has a gradient of zero."""
        columns, given = {}, self.by_output("output_grad", output_grad)
        for name, node in self.network.output_nodes.items():
            shape, count = node.shape, len(self.examples)
            wanted = count, *((self.output_steps[name], shape.features) if shape.has_steps else shape.dims)
            values = as_array("output_grad", given[name]) if name in given else np.zeros(wanted, np.float32)
            if values.shape != wanted:
                whose = "the output" if name == OUTPUT else name
                raise DataError(f"output_grad has the shape {values.shape}, but {whose} has {wanted}.")
            column = Column.from_padded(values.astype(np.float32, copy=False), shape, self.output_lengths[name])
            columns[name] = readable("output_grad", column, np.arange(count))
        return columns

    def checked_weights(self, weights: Any) -> Array:
        """Ones, if there are none."""
        count = len(self.examples)
        values = np.ones(count) if weights is None else as_array("weights", weights)
        if values.shape != (count,):
            raise DataError(f"weights has the shape {values.shape}, but there are {count} examples.")
        if not (are_sound := (values >= 0) & (values <= np.finfo(np.float32).max)).all():
            raise ExampleError(int(are_sound.argmin()), "has a negative, missing or infinite weight.")
        return values
