"""Checks arrays, from any file or from memory, and gives them their kinds."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError, DataError
from trainctl.core.examples import NO_TARGET, Column
from trainctl.core.shapes import Shape
from trainctl.core.wording import listed
from trainctl.data.layout import DEFAULT_INPUT, DataNeeds, Layout
from trainctl.data.raw import Coded, Origin, Raw, Values
from trainctl.data.settings import DataSettings

LABELS, LENGTHS = "y", "lengths"
_CHECKED_AT_ONCE = 2**20  # values; a memory-mapped array is checked piece by piece
_LARGEST = float(np.finfo(np.float32).max)
_LARGEST_INDEX = 2**31 - 2


class Header(msgspec.Struct, frozen=True):
    """What is known of an array before it is read."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def key_of(input: str, available: Mapping[str, object]) -> str:
    """Files call the input `data` x."""
    return "x" if input == DEFAULT_INPUT and ("x" in available or input not in available) else input


def wanted_keys(path: str, headers: Mapping[str, Header], inputs: Mapping[str, object], labels: bool) -> list[str]:
    """The arrays to read, checked to be there, of a usable type, and equally many."""
    keys = [key_of(name, headers) for name in inputs]
    keys += [key for key, is_wanted in ((LABELS, labels), (LENGTHS, LENGTHS in headers)) if is_wanted]
    for key in keys:
        if key not in headers:
            purpose = "the labels" if key == LABELS else "an input of the network"
            is_unnamed = key in ("x", LABELS) and path.endswith(".npz")
            advice = " Name the arrays when saving, as in numpy.savez(FILE, x=inputs, y=labels)." if is_unnamed else ""
            raise DataError(f"{path} has no array {key!r}, {purpose}. It has {listed(headers) or 'none'}.{advice}")
        shape, dtype = headers[key].shape, headers[key].dtype
        if dtype.kind not in ("biufUS" if key == LABELS else "biuf") or not dtype.itemsize:
            raise DataError(f"{path}: {key!r} has the type {dtype}. Save it as integers or floats.")
        if not shape or 0 in shape:
            raise DataError(f"{path}: {key!r} has the shape {shape}, so it contains no examples.")
        if shape[0] != (count := headers[keys[0]].shape[0]):
            raise DataError(f"{path}: {keys[0]!r} has {count:,} examples and {key!r} has {shape[0]:,}.")
    return list(dict.fromkeys(keys))


def survey_arrays(
    path: str, headers: Mapping[str, Header], layout: Layout, settings: DataSettings, needs: DataNeeds
) -> Layout:
    wanted_keys(path, headers, dict.fromkeys(needs.inputs), needs.targets != "none")
    shapes: dict[str, Shape] = {}
    for name in sorted(needs.inputs, key=lambda name: (name != DEFAULT_INPUT, name)):
        key = key_of(name, headers)
        dims = headers[key].shape[1:]
        if name == DEFAULT_INPUT and settings.shape is not None:
            if math.prod(settings.shape) != math.prod(dims):
                message = f"an example of {path} has the shape {dims}, which cannot become {settings.shape}"
                raise ConfigError(message, ("data", "shape"))
            layout, dims = replace(layout, file_shape=dims), settings.shape
        # `lengths` describes the first input with steps, and any other that is padded to the same length.
        steps = next((shape.dims[0] for shape in shapes.values() if shape.ragged), None)
        may_be_ragged = LENGTHS in headers and (steps is None or dims[:1] == (steps,))
        if name in needs.id_inputs:
            if len(dims) > 1:
                raise DataError(f"{path}: an embedding reads {key!r}, so it must be (N,) or (N, T), not (N, {dims}).")
            shapes[name] = Shape("tokens", dims, may_be_ragged) if dims else Shape("id", ())
        elif len(dims) > 3:
            raise DataError(f"{path}: an example of {key!r} has {len(dims)} axes, but the limit is three: (C, H, W).")
        else:
            if may_be_ragged and len(dims) == 1 and len(needs.inputs) == 1:
                dims = (dims[0], 1)
            shapes[name] = Shape.of_numbers(dims or (1,), may_be_ragged and len(dims) == 2)
    if LENGTHS in headers and not any(shape.ragged for shape in shapes.values()):
        raise DataError(f"{path} has `lengths`, but no input is a sequence, (N, T) or (N, T, F).")
    if settings.scale is not None and (DEFAULT_INPUT not in shapes or shapes[DEFAULT_INPUT].holds_ids):
        raise ConfigError("`scale` applies to the numbers in x, which this network does not read", ("data", "scale"))
    layout = replace(
        layout,
        arrays=shapes,
        scale=layout.scale if settings.scale is None else settings.scale,
        pixel_bytes=DEFAULT_INPUT in shapes and headers[key_of(DEFAULT_INPUT, headers)].dtype == np.uint8,
    )
    return layout if needs.targets == "none" else _survey_labels(headers[LABELS], layout, needs)


def _survey_labels(header: Header, layout: Layout, needs: DataNeeds) -> Layout:
    dims, named = header.shape[1:], header.dtype.kind in "US"
    steps = next((shape.dims[0] for shape in layout.arrays.values() if shape.has_steps), None)
    named = named or not all(label.removeprefix("-").isdecimal() for label in layout.label_map.values())
    layout = replace(layout, index_labels=not named)
    if needs.targets == "classes" and not needs.multi_label:
        return replace(layout, per_step=bool(dims) and (dims != (1,) or steps == 1))
    per_step = len(dims) == 2
    if len(dims) == 1 and steps is not None and needs.output_has_steps is not None:
        per_step = needs.output_has_steps(layout.arrays)
    one_label = len(dims) == per_step or (named and dims == (1,))
    return replace(layout, per_step=per_step, targets=needs.targets if one_label else "numbers")


def raw_from_arrays(arrays: Mapping[str, Array], layout: Layout, origin: Origin) -> Raw:
    """The arrays are those of `wanted_keys`. Inputs may stop short of the labels, when only the first are needed."""
    padded = {name: _shaped(arrays[key_of(name, arrays)], name, layout, origin) for name in layout.arrays}
    sequences = [name for name, shape in layout.arrays.items() if shape.has_steps]
    ragged = [name for name in sequences if layout.arrays[name].ragged] or sequences
    steps = padded[ragged[0]].shape[1] if ragged else None
    lengths = _checked_lengths(arrays[LENGTHS], steps, origin) if steps and LENGTHS in arrays else None
    inputs: dict[str, Values] = {}
    for name, values in padded.items():
        key = key_of(name, arrays)
        own = lengths[: len(values)] if lengths is not None and name in ragged and values.shape[1] == steps else None
        shape = replace(layout.arrays[name], dims=values.shape[1:], ragged=own is not None)
        scale = layout.scale if name == DEFAULT_INPUT else 1.0
        if shape.holds_ids:
            values = _indices(values, own, 0, f"{key!r} must contain ids", origin)
        else:
            _check_finite(values, own, key, origin)
            if layout.format != "npz" and layout.pixel_bytes and values.dtype.kind == "f":
                scale = scale if values.max() > 2 else 1.0  # pixels from 0 to 1 are scaled already
        inputs[name] = Column.from_padded(values, shape, own, scale)
    if LABELS not in arrays:
        return Raw(len(next(iter(padded.values()))), origin, inputs)
    labels = _native(arrays[LABELS])
    own = lengths if layout.per_step and labels.shape[1:2] == (steps,) else None
    read = _classes if layout.targets == "classes" else _numbers
    return Raw(len(labels), origin, inputs, labels=read(labels, own, layout, origin))


def _native(values: Array) -> Array:
    return np.ascontiguousarray(values, values.dtype.newbyteorder("="))


def _shaped(values: Array, name: str, layout: Layout, origin: Origin) -> Array:
    """In the shape that training had, but for the number of steps."""
    shape, dims = layout.arrays[name], values.shape[1:]
    if shape.has_steps and dims and dims[1:] == shape.dims[1:]:
        return _native(values)
    if shape.kind == "sequence" and shape.features == 1 and len(dims) == 1:
        return _native(values)[:, :, None]
    # Flat examples, and axes of size one, are reshaped. Other axes would have to be moved, as from (H, W, C).
    long_axes = [[size for size in sizes if size > 1] for sizes in (dims, shape.dims, layout.file_shape or ())]
    if math.prod(dims) == shape.size and (long_axes[0] in long_axes[1:] or min(map(len, long_axes[:2])) <= 1):
        return _native(values).reshape(len(values), *shape.dims)
    raise DataError(f"{origin.path}: an example of {name!r} has the shape {dims}, but the model expects {shape}.")


def _first_bad(values: Array, lengths: Array | None, is_bad: Callable[[Array], Array]) -> tuple[int, ...] | None:
    """Padding may hold anything."""
    rows = max(_CHECKED_AT_ONCE // (values.size // len(values)), 1)
    for start in range(0, len(values), rows):
        bad = is_bad(values[start : start + rows])
        if lengths is not None and bad.any():
            bad[np.arange(values.shape[1]) >= lengths[start : start + rows, None]] = False
        if bad.any():
            row, *rest = map(int, np.unravel_index(bad.argmax(), bad.shape))
            return start + row, *rest
    return None


def _refuse(values: Array, at: tuple[int, ...] | None, origin: Origin, problem: str) -> None:
    if at is not None:
        position = f" at {list(at[1:])}" if len(at) > 1 else ""
        raise DataError(f"{origin[at[0]]}: {problem}, but has {values[at]}{position}.")


def _check_finite(values: Array, lengths: Array | None, key: str, origin: Origin) -> None:
    if values.dtype.kind == "f":
        wide = values.dtype.itemsize > 4
        at = _first_bad(values, lengths, lambda part: ~(np.abs(part) <= _LARGEST if wide else np.isfinite(part)))
        _refuse(values, at, origin, f"{key!r} must contain finite float32 numbers, with no NaN or infinity")


def _indices(values: Array, lengths: Array | None, lowest: int, what: str, origin: Origin) -> Array:
    """Whole numbers from `lowest` up, in an integer type."""
    if values.dtype == bool:
        values = values.view(np.uint8)

    def is_bad(part: Array) -> Array:
        if part.dtype.kind == "f":
            part = part.astype(np.float64)
            return np.asarray(~((part >= lowest) & (part <= _LARGEST_INDEX) & (part == np.floor(part))))
        return np.asarray((part < lowest) | (part > _LARGEST_INDEX))

    with np.errstate(all="ignore"):
        _refuse(values, _first_bad(values, lengths, is_bad), origin, f"{what}, whole numbers from {lowest} up")
        return values.astype(np.int32) if values.dtype.kind == "f" else values


def _checked_lengths(lengths: Array, steps: int, origin: Origin) -> Array:
    if lengths.size != len(lengths):
        raise DataError(f"{origin.path}: 'lengths' has the shape {lengths.shape}; it needs one number per example.")
    lengths = _indices(_native(lengths).reshape(-1), None, 1, "'lengths' must contain sequence lengths", origin)
    lengths = lengths.astype(np.int64)
    _refuse(lengths, _first_bad(lengths, None, lambda part: part > steps), origin, f"'lengths' must be at most {steps}")
    return lengths


def _classes(labels: Array, lengths: Array | None, layout: Layout, origin: Origin) -> Values:
    if not layout.per_step and labels.size == len(labels):
        labels = labels.reshape(-1)
    one_hot = labels.ndim == 2 and not any(shape.has_steps for shape in layout.arrays.values())
    one_hot = one_hot and labels.dtype.kind not in "US" and bool(((labels[:100] != 0).sum(1) == 1).all())
    if labels.ndim != 1 + layout.per_step or one_hot:
        raise DataError(
            f"{origin.path}: 'y' has the shape {labels.shape}, but needs one class index per "
            f"{'step' if layout.per_step and not one_hot else 'example'}. If it is one-hot, save y.argmax(-1)."
        )
    if labels.dtype.kind not in "US":
        lowest = -(2**31) if layout.label_map else NO_TARGET
        labels = _indices(labels, lengths, lowest, "this loss needs class indices in 'y' (-1 for none)", origin)
    elif layout.index_labels:
        raise DataError(f"{origin.path}: 'y' contains text, but the training data had class indices.")
    if not layout.index_labels:
        return _named(labels, lengths, layout, origin)
    if layout.label_map:
        distinct, places = np.unique(labels, return_inverse=True)
        renamed = [float(layout.label_map.get(str(label), label)) for label in distinct.tolist()]
        labels = np.array(renamed)[places].reshape(labels.shape)
        labels = _indices(labels, lengths, NO_TARGET, "after `label_map`, 'y' must contain class indices", origin)
    if layout.sigmoid:
        at = _first_bad(labels, lengths, lambda part: part > 1)
        _refuse(labels, at, origin, "sigmoid_cross_entropy needs 0 or 1 in 'y'")
    shape = Shape("tokens", labels.shape[1:], lengths is not None) if layout.per_step else Shape("id", ())
    return Column.from_padded(labels, shape, lengths)


def _named(labels: Array, lengths: Array | None, layout: Layout, origin: Origin) -> Coded:
    if layout.per_step:
        lengths = np.full(len(labels), labels.shape[1], np.int64) if lengths is None else lengths
        labels = labels[np.arange(labels.shape[1]) < lengths[:, None]]
    distinct, codes = np.unique(labels, return_inverse=True)
    try:
        if labels.dtype.kind == "U":
            distinct.tobytes().decode("utf-32")  # NumPy itself lets anything pass for a character
        names = [name.decode() if isinstance(name, bytes) else str(name) for name in distinct.tolist()]
    except UnicodeError:
        raise DataError(f"{origin.path}: 'y' contains text that is not valid Unicode.") from None
    no_target = str(NO_TARGET) if labels.dtype.kind == "i" and str(NO_TARGET) not in layout.label_map else ""
    return Coded(["" if name == no_target else name for name in names], codes.astype(np.int32), lengths)


def _numbers(labels: Array, lengths: Array | None, layout: Layout, origin: Origin) -> Values:
    if labels.ndim == 1 + layout.per_step:
        labels = labels[..., None]
    if labels.dtype.kind in "US" or labels.ndim != 2 + layout.per_step:
        raise DataError(
            f"{origin.path}: this loss needs numbers in 'y', as (N,), (N, K) or (N, T, K), the same in every file; "
            f"it is {labels.dtype} with the shape {labels.shape}."
        )
    _check_finite(labels, lengths, LABELS, origin)
    if layout.sigmoid:
        at = _first_bad(labels, lengths, lambda part: (part < 0) | (part > 1))
        _refuse(labels, at, origin, "sigmoid_cross_entropy needs numbers from 0 to 1 in 'y'")
    return Column.from_padded(labels, Shape.of_numbers(labels.shape[1:], lengths is not None), lengths)
