"""The edge of the engine. Kernels check no bounds, so every index, length, shape and id is checked here first."""

from collections.abc import Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError, ExampleError
from trainctl.core.examples import Column, Examples
from trainctl.core.shapes import Shape
from trainctl.nn.layers.base import Node
from trainctl.nn.network import Network

_EXAMPLES_AT_ONCE = 4096


def are_within(values: Array, lowest: int, limit: int) -> bool:
    """Of integers."""
    if 0 < values.size <= _EXAMPLES_AT_ONCE:  # a quarter of the time of min and max, but it may copy them
        return lowest <= values.item(values.argmin()) <= values.item(values.argmax()) < limit
    return not values.size or lowest <= int(values.min()) <= int(values.max()) < limit


def readable(name: str, column: Column, indices: Array) -> Column:
    """The column as kernels can read it, for these examples. It is copied only if it must be."""
    values, shape = column.values, column.shape
    if values.dtype.kind not in "biuf":
        raise DataError(f"{name} must contain numbers, not {values.dtype} values.")
    if values.dtype.kind == "f" and values.dtype.itemsize not in (4, 8):
        values = values.astype(np.float32)
    if not (values.dtype.isnative and values.flags.c_contiguous and values.flags.aligned):
        values = np.array(values, values.dtype.newbyteorder("="), order="C")
    values = values.view(np.uint8) if values.dtype == bool else values
    row = shape.step_size
    if values.ndim == 0 or values.size != len(values) * row:
        raise DataError(f"{name} should be {shape} for each example, but its array has the shape {values.shape}.")
    if shape.has_steps and (
        column.starts is None or column.lengths is None or len(column.starts) != len(column.lengths)
    ):
        raise DataError(f"{name} is {shape}, so it needs a start and a length for each example.")
    if not are_within(indices, 0, len(column if shape.has_steps else values)):
        raise DataError(f"{name} has {len(column)} examples, which do not include number {indices.max() + 1}.")
    if not shape.has_steps:
        return replace(column, values=values, starts=None, lengths=None)
    starts, lengths = (np.ascontiguousarray(array, np.int64) for array in (column.starts, column.lengths))
    first, steps = starts[indices], lengths[indices]
    wrong = (steps < 1) | (first < 0) | (steps > len(values) - first) | (steps != shape.dims[0]) & (not shape.ragged)
    if wrong.any():
        at = wrong.argmax()
        raise ExampleError(indices[at], f"cannot have {steps[at]} steps in {name}, a {shape}.")
    return replace(column, values=values, starts=starts, lengths=lengths)


def real_values(column: Column, indices: Array) -> Iterator[tuple[Array, Array]]:
    """Block by block: the examples' rows without their padding, and the example that each belongs to."""
    for first in range(0, len(indices), _EXAMPLES_AT_ONCE):
        some = indices[first : first + _EXAMPLES_AT_ONCE]
        if column.starts is None or column.lengths is None:
            yield column.values[some], some
        else:
            lengths = column.lengths[some]
            rows = np.repeat(column.starts[some] - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
            yield column.values[rows], np.repeat(some, lengths)


def first_outside(column: Column, indices: Array, lowest: int, limit: int) -> tuple[int, object] | None:
    """The first example that holds anything but a whole number in [lowest, limit), and that value."""
    values = column.values
    is_worth_trying = values.dtype.kind != "f" and len(indices) > len(column) // 16
    if is_worth_trying and are_within(values, lowest, limit):
        return None
    for rows, owners in real_values(column, indices):
        flat = rows.ravel()
        as_numbers = flat.astype(np.float64)
        wrong = ~((as_numbers >= lowest) & (as_numbers < limit) & (as_numbers == np.floor(as_numbers)))
        if wrong.any():
            return int(owners[wrong.argmax()]), flat[wrong.argmax()].item()
    return None


def first_unknown_id(
    network: Network, columns: Mapping[str, Column], indices: Array
) -> tuple[int, object, Node] | None:
    """An example that has an id which a layer does not know, that id, and the layer."""
    for node in network.id_readers:
        if outside := first_outside(columns[node.inputs[0]], indices, 0, node.layer.id_count):
            return *outside, node
    return None


def fits(given: Shape, wanted: Shape) -> bool:
    if given.kind != wanted.kind:
        return False
    return given.dims[1:] == wanted.dims[1:] if wanted.ragged else given.dims == wanted.dims


def checked_inputs(network: Network, examples: Examples) -> tuple[Examples, dict[str, Array | None]]:
    """The examples with the inputs that the network reads, and each output's lengths if it has steps."""
    indices, columns = np.ascontiguousarray(examples.indices, np.int64), {}
    for name in network.live_inputs:
        wanted = network.inputs[name]
        if name not in examples.inputs:
            raise DataError(f"The network reads the input {name!r}, but the data has only {list(examples.inputs)}.")
        if not fits(examples.inputs[name].shape, wanted):
            raise DataError(f"The network takes {wanted} as {name}, but the data is {examples.inputs[name].shape}.")
        columns[name] = readable(name, replace(examples.inputs[name], shape=wanted), indices)
    if unknown := first_unknown_id(network, columns, indices):
        example, value, node = unknown
        raise ExampleError(
            example,
            f"has the id {value} in {node.inputs[0]}, but the ids of layer {node.name} run from 0 to "
            f"{node.layer.id_count - 1}. Raise its input_dim, or fix the data.",
        )
    lengths = {name: column.lengths[indices] for name, column in columns.items() if column.lengths is not None}
    return replace(examples, inputs=columns, indices=indices), network.output_lengths(lengths, indices)
