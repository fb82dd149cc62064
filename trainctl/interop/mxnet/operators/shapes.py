"""Operators that only move, join or pick values."""

import math
from collections.abc import Sequence

from trainctl.interop.mxnet.builder import Builder
from trainctl.interop.mxnet.call import Call
from trainctl.interop.mxnet.operators.rules import imports
from trainctl.interop.mxnet.operators.weighted import merged_after
from trainctl.interop.mxnet.values import BATCH, Constant, Flow, Refusal, Value, checked_axis, moves, shown
from trainctl.nn.renaming import Dims

COPIES = "_copy", "identity", "_np_copy", "_npi_copy", "BlockGrad", "stop_gradient", "Cast", "cast", "amp_cast"
_COPY, _INFER, _COPY_REST, _MERGE, _SPLIT = 0, -1, -2, -3, -4  # Reshape's special sizes


@imports(*COPIES)
def _copy(net: Builder, call: Call) -> Value:
    value = call.value()
    of_ids = ("int32", "int64") if isinstance(value, Flow) and value.shape.holds_ids else ()
    if call.choice("dtype", ("float32", "float16", "float64", *of_ids)) == "float16":
        net.tell("Casts to float16 are left out: the model computes in float32.")
    return value


@imports("amp_multicast")
def _copies(net: Builder, call: Call) -> Sequence[Value]:
    call.ignore("num_outputs", "cast_narrow")
    return call.inputs


@imports("SequenceMask")
def _sequence_mask(net: Builder, call: Call) -> Flow:
    call.refuse("use_sequence_length")  # without lengths it masks nothing
    call.ignore("value", "axis")
    return call.flow()


def _expanded(dims: Dims, codes: Dims) -> list[int]:
    """Reshape's `shape`, with its codes worked out, but for −1."""
    result, left, rest = list[int](), list(dims), list(codes)
    while rest:
        code = rest.pop(0)
        if code < _SPLIT or len(left) < {_COPY: 1, _MERGE: 2, _SPLIT: 1}.get(code, 0):
            raise Refusal(f"cannot apply the shape {codes} to {shown(dims)}. Check --input-shape.")
        count = {_COPY_REST: len(left), _MERGE: 2}.get(code, 1)
        taken, left = left[:count], left[count:]
        if code == _SPLIT:
            halves, rest = rest[:2], rest[2:]
            result += _inferred(taken, halves)
        else:
            result += [math.prod(taken)] if code == _MERGE else taken if code in (_COPY, _COPY_REST) else [code]
    return result


def _inferred(dims: Sequence[int], wanted: Sequence[int]) -> list[int]:
    known = math.prod(size for size in wanted if size != _INFER)
    result = [math.prod(dims) // max(known, 1) if size == _INFER else size for size in wanted]
    if not result or min(result) < 1 or math.prod(result) != math.prod(dims) or wanted.count(_INFER) > 1:
        raise Refusal(f"cannot reshape {shown(dims)} to {shown(wanted)}. Check --input-shape.")
    return result


def _reshaped(value: Value, call: Call, wanted: list[int]) -> Value:
    if isinstance(value, Constant):
        return Constant(value.name, value.array.reshape(_inferred(value.array.shape, wanted[:32])))
    x = call.flow()
    if x.dims[0] == BATCH and wanted and wanted[0] > 0 and all(size % BATCH for size in wanted):
        wanted[0] = BATCH  # the graph spells out the one batch size that it was made for
    return x.reshaped(_inferred(x.dims, wanted))


@imports("Reshape", "reshape")
def _reshape(net: Builder, call: Call) -> Value:
    value, codes, old_form = call.value(), call.integers("shape"), call.integers("target_shape")
    dims = value.array.shape if isinstance(value, Constant) else call.flow().dims
    keeps_first, step = call.flag("keep_highest"), -1 if call.flag("reverse") else 1
    if codes:
        return _reshaped(value, call, _expanded(dims[::step], codes[::step])[::step])
    return _reshaped(value, call, [*dims[:keeps_first], *(size or _INFER for size in old_form[keeps_first:])])


@imports("_np_reshape", "_npx_reshape")
def _numpy_reshape(net: Builder, call: Call) -> Value:
    call.choice("order", ("C",))
    call.refuse("reverse")
    value, codes = call.value(), call.integers("newshape")
    dims = value.array.shape if isinstance(value, Constant) else call.flow().dims
    as_classic = {-1: _INFER, -2: _COPY, -4: _COPY_REST, -5: _MERGE, -6: _SPLIT}
    if any(code <= 0 and code not in as_classic for code in codes):
        raise call.unsupported("newshape")
    return _reshaped(value, call, _expanded(dims, tuple(as_classic.get(code, code) for code in codes)))


@imports("Flatten", "flatten")
def _flatten(net: Builder, call: Call) -> Flow:
    return merged_after(call.flow(), 1)


def _with_axis(x: Flow, axis: int) -> Flow:
    axis = checked_axis(axis, len(x.dims) + 1)
    return x.reshaped((*x.dims[:axis], 1, *x.dims[axis:]))


def _without_axes(x: Flow, axes: Sequence[int]) -> Flow:
    return x.reshaped([size for axis, size in enumerate(x.dims) if axis not in axes])


@imports("expand_dims")
def _expand_dims(net: Builder, call: Call) -> Flow:
    return _with_axis(call.flow(), call.integer("axis"))


@imports("squeeze", "_np_squeeze", "_npi_squeeze")
def _squeeze(net: Builder, call: Call) -> Flow:
    x = call.flow()
    named = [x.axis(axis) for axis in call.integers("axis")]
    return _without_axes(x, named or [axis for axis, size in enumerate(x.dims) if size == 1])


@imports("transpose", "_np_transpose", "_npi_transpose")
def _transpose(net: Builder, call: Call) -> Flow:
    x = call.flow()
    axes = [checked_axis(axis, len(x.dims)) for axis in call.integers("axes")] or list(range(len(x.dims)))[::-1]
    if sorted(axes) != list(range(len(x.dims))):
        raise Refusal(f"cannot give {x} the axes {tuple(axes)}. Check --input-shape.")
    return net.transposed(x, axes)


@imports("SwapAxis", "swapaxes")
def _swap_axes(net: Builder, call: Call) -> Flow:
    x = call.flow()
    first, second = (checked_axis(call.integer(key, 0), len(x.dims)) for key in ("dim1", "dim2"))
    return net.transposed(x, [{first: second, second: first}.get(axis, axis) for axis in range(len(x.dims))])


def _concatenated(net: Builder, values: list[Flow], axis: int) -> Flow:
    axis = values[0].axis(axis)
    if len({(len(x.dims), x.dims[:axis], x.dims[axis + 1 :], x.spacing) for x in values}) > 1:
        raise Refusal(f"cannot join {' and '.join(map(str, values[:4]))} along axis {axis}. Check --input-shape.")
    return net.over_features({"type": "concat"}, values, axis) if values[1:] else values[0]


@imports("Concat", "concat", "_npi_concatenate", "_rnn_param_concat")
def _concat(net: Builder, call: Call) -> Value:
    axis = call.integer("axis") if call.op == "_npi_concatenate" else call.integer("dim", 1)
    places = range(max(len(call.inputs), 1))
    if isinstance(call.value(), Constant) and axis == 0:  # as Gluon packs a recurrent layer's parameters
        parts = [call.constant(index) for index in places]
        if all(part.array.ndim == 1 for part in parts):
            return net.joined(call.name, parts)
    return _concatenated(net, [call.flow(index) for index in places], axis)


@imports("stack", "_npi_stack")
def _stack(net: Builder, call: Call) -> Flow:
    axis = call.integer("axis", 0)
    return _concatenated(net, [_with_axis(call.flow(index), axis) for index in range(len(call.inputs) or 1)], axis)


def _sliced(net: Builder, x: Flow, axis: int, begin: int | None, end: int | None) -> Flow:
    if not begin and end is None:
        return x
    axis = x.axis(axis)
    start, stop, _ = slice(begin, end).indices(x.dims[axis])
    others = [other for other in x.example_axes if other != axis]
    is_step = len(others) == 1 and x.batch_axis not in others and not moves(x, [axis, *others])
    if is_step and (begin or 0, end) in ((-1, None), (0, 1)):  # these hold for a sequence of any length
        settings = {"type": "last_step" if begin else "first_step"}
        if begin and net.gives_both_directions(x.layer):
            settings["reverse_half"] = "last"
        return net.to_vector(settings, x, (*x.dims[:axis], 1, *x.dims[axis + 1 :]))
    return net.over_features({"type": "slice", "start": start, "stop": stop}, [x], axis)


@imports("slice_axis")
def _slice_axis(net: Builder, call: Call) -> Flow:
    end = call.integers("end")
    return _sliced(net, call.flow(), call.integer("axis"), call.integer("begin", 0), end[0] if end else None)


@imports("slice", "crop")
def _slice(net: Builder, call: Call) -> Flow:
    x, begins, ends = call.flow(), call.bounds("begin"), call.bounds("end")
    if len(begins) != len(ends) or any(step not in (None, 1) for step in call.bounds("step")):
        raise call.unsupported("step" if len(begins) == len(ends) else "end")
    for axis, (begin, end) in enumerate(zip(begins, ends, strict=True)):
        x = _sliced(net, x, axis, begin, end)
    return x


@imports("SequenceLast")
def _sequence_last(net: Builder, call: Call) -> Flow:
    call.refuse("use_sequence_length")
    axis = call.flow().axis(call.integer("axis", 0))
    return _without_axes(_sliced(net, call.flow(), axis, -1, None), [axis])


@imports("SliceChannel", "split")
def _split(net: Builder, call: Call) -> list[Flow]:
    x, count = call.flow(), call.integer("num_outputs")
    axis = x.axis(call.integer("axis", 1))
    if count < 1 or x.dims[axis] % count:
        raise Refusal(f"cannot split axis {axis} of {x} into {count} equal parts. Check --input-shape.")
    size, squeezed = x.dims[axis] // count, [axis] * call.flag("squeeze_axis")
    return [_without_axes(_sliced(net, x, axis, at, at + size), squeezed) for at in range(0, x.dims[axis], size)]


@imports("Crop")
def _crop(net: Builder, call: Call) -> Flow:
    x, offsets, is_centred = call.flow(), call.sizes("offset", 2, 0), call.flag("center_crop")
    sizes = call.sizes("h_w", 2, 0)
    sizes = call.flow(1).dims[2:] if call.inputs[1:] else sizes
    if len(x.dims) != 4 or len(sizes) != 2:
        raise Refusal(f"takes images, but gets {x}. Check --input-shape.")
    for axis, size, offset in zip((2, 3), sizes, offsets, strict=True):
        start = (x.dims[axis] - size) // 2 if is_centred else offset
        if not 0 <= start <= x.dims[axis] - size:
            raise Refusal(f"cannot cut {shown(sizes)} out of {x}. Check --input-shape.")
        x = x if size == x.dims[axis] else _sliced(net, x, axis, start, start + size)
    return x
