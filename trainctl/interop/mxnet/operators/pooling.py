"""Pooling, reducing over axes, and enlarging."""

import math
from collections.abc import Sequence
from dataclasses import replace

from trainctl.interop.mxnet.builder import Builder
from trainctl.interop.mxnet.call import Call
from trainctl.interop.mxnet.operators.rules import imports
from trainctl.interop.mxnet.operators.windows import one_or_pair, window_axes
from trainctl.interop.mxnet.values import Flow, Refusal, checked_axis

_REDUCTIONS = {
    **dict.fromkeys(("mean", "_npi_mean"), "avg"),
    **dict.fromkeys(("max", "max_axis", "_np_max", "_npi_max"), "max"),
    **dict.fromkeys(("sum", "sum_axis", "_np_sum", "_npi_sum"), "sum"),
}


def _reduced(net: Builder, x: Flow, axes: Sequence[int], reduction: str) -> Flow:
    """The axes stay, with a size of one."""
    dims, count = [1 if axis in axes else size for axis, size in enumerate(x.dims)], math.prod(x.dims[a] for a in axes)
    if count == 1 and x.shape.kind == "vector":
        return x
    kind, kept = "max" if reduction == "max" else "avg", [axis for axis in x.long_axes if axis not in axes]
    spare = iter(range(len(x.dims), len(x.dims) + 2))
    x, kept = x.padded(2), kept or [next(spare)]
    if len(kept) > 1 or x.batch_axis in kept:
        order = [*kept, *axes] if len(kept) + len(axes) > 2 else [*kept, *axes, next(spare)]
        size = [x.dims[axis] if axis in axes else 1 for axis in order[1:]]
        y = net.along({"type": f"{kind}_pool2d", "size": size}, [x], order).reshaped(dims)
    else:
        # A sum is a mean times a count. As an image its input has a fixed size, so that the count stays right.
        across = [next(spare)] if reduction == "sum" and len(axes) == 1 else []
        order = [*axes, *kept] if len(axes) + len(across) == 1 else [*kept, *axes, *across]
        y = net.to_vector({"type": f"global_{kind}_pool"}, net.arranged(x, order), tuple(dims))
    return net.apply({"type": "rescale", "factor": count}, y) if reduction == "sum" else y


@imports(*_REDUCTIONS)
def _reduce(net: Builder, call: Call) -> Flow:
    call.choice("dtype", ("float32", "float16", "float64"))
    if call.number("initial", math.inf) != math.inf:
        raise call.unsupported("initial")
    x = call.flow()
    named, every = {checked_axis(axis, len(x.dims)) for axis in call.integers("axis")}, set(range(len(x.dims)))
    axes = sorted(map(x.axis, (every - named if call.flag("exclude") else named) if named else every))
    y = _reduced(net, x, axes, _REDUCTIONS[call.op])
    return y if call.flag("keepdims") else y.reshaped([size for axis, size in enumerate(y.dims) if axis not in axes])


@imports("Pooling", "Pooling_v1")
def _pooling(net: Builder, call: Call) -> Flow:
    x, reduction = call.flow(), call.choice("pool_type", ("max", "avg", "sum"))
    call.ignore("p_value")
    if call.flag("global_pool"):
        call.ignore("kernel", "stride", "pad", "pooling_convention", "count_include_pad")
        window_axes(call, x, max(len(x.dims) - 2, 1))
        return _reduced(net, x, range(2, len(x.dims)), reduction)
    size = call.integers("kernel")
    axes, count = window_axes(call, x, len(size)), len(size)
    stride, padding = call.sizes("stride", count, 1), call.sizes("pad", count, 0)
    is_full = call.choice("pooling_convention", ("valid", "full")) == "full"
    counts_padding = call.flag("count_include_pad", True) or reduction != "avg"
    if is_full and reduction != "max" and (reduction == "sum" or call.op == "Pooling_v1"):
        raise call.unsupported("pooling_convention")
    settings = {
        "type": f"{'max' if reduction == 'max' else 'avg'}_pool{count}d",
        "size": one_or_pair(size),
        "stride": one_or_pair(stride),
        "padding": one_or_pair(padding),
    }
    settings |= ({"ceil_mode": True} if is_full else {}) | ({} if counts_padding else {"count_include_pad": False})
    y = net.along(settings, [x], axes)
    for length, positions, window, step, margin in zip(x.dims[2:], y.dims[2:], size, stride, padding, strict=True):
        if is_full and positions != 1 - (window - length - 2 * margin) // step:
            raise Refusal(
                f"has a last pooling window that lies outside {x}, for which MXNet gives no usable number. "
                "Check --input-shape."
            )
    return net.apply({"type": "rescale", "factor": math.prod(size)}, y) if reduction == "sum" else y


@imports("_contrib_AdaptiveAvgPooling2D")
def _adaptive_pooling(net: Builder, call: Call) -> Flow:
    x, wanted = call.flow(), call.integers("output_size") or (1,)
    axes, (height, width) = window_axes(call, x, 2), (wanted * 2)[:2]
    if (height, width) == (1, 1):
        return _reduced(net, x, (2, 3), "avg")
    if min(height, width) < 1 or x.dims[2] % height or x.dims[3] % width:
        raise call.unsupported("output_size", f"It must divide the height and width of {x}.")
    return net.along({"type": "avg_pool2d", "size": one_or_pair((x.dims[2] // height, x.dims[3] // width))}, [x], axes)


@imports("UpSampling")
def _up_sampling(net: Builder, call: Call) -> Flow:
    call.choice("sample_type", ("nearest",))
    call.ignore("num_filter", "multi_input_mode")
    if len(call.inputs) > 1:
        raise Refusal("has several inputs. Only one can be imported.")
    x = call.flow()
    return net.along({"type": "upsample", "scale": call.integer("scale")}, [x], window_axes(call, x, 2))


def broadcast(net: Builder, x: Flow, dims: Sequence[int]) -> Flow:
    """Repeats x along its axes of size one, as the pixels of an image."""
    if not (grown := [axis for axis in x.example_axes if x.dims[axis] != dims[axis]]):
        return x
    kept, spare = [axis for axis in x.long_axes if axis not in grown], list(range(len(dims), len(dims) + 2))
    order = [*(kept or [spare.pop()]), *grown]
    order += spare[: max(3 - len(order), 0)]
    scale = [dims[axis] if axis in grown else 1 for axis in order[1:]]
    y = net.along({"type": "upsample", "scale": scale}, [x.padded(2)], order)
    return replace(y, dims=tuple(dims))
