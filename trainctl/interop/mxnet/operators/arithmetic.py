"""Activations, dropout, and arithmetic with numbers, stored arrays and other values."""

import math
from dataclasses import replace

import numpy as np

from trainctl.core.settings.convert import FLOAT32_MAX
from trainctl.core.wording import quoted
from trainctl.interop.mxnet.builder import Builder
from trainctl.interop.mxnet.call import Call, short_float
from trainctl.interop.mxnet.operators.pooling import broadcast
from trainctl.interop.mxnet.operators.rules import imports
from trainctl.interop.mxnet.values import BATCH, MOST_AXES, Constant, Flow, Refusal, Settings, own_axes

_ACT_TYPES = {"relu": "relu", "sigmoid": "sigmoid", "tanh": "tanh", "softrelu": "softplus"}
_FUNCTIONS = {
    **{name: name for name in ("relu", "sigmoid", "tanh")},
    **{"_npx_relu": "relu", "_npx_sigmoid": "sigmoid", "_npi_tanh": "tanh"},
}


def _by_name(**operators: str) -> dict[str, str]:
    return {name: meaning for meaning, names in operators.items() for name in names.split()}


_WITH_SCALAR = _by_name(
    plus="_plus_scalar _PlusScalar _npi_add_scalar",
    minus="_minus_scalar _MinusScalar _npi_subtract_scalar",
    taken_from="_rminus_scalar _RMinusScalar _npi_rsubtract_scalar",
    times="_mul_scalar _MulScalar _npi_multiply_scalar",
    over="_div_scalar _DivScalar _npi_true_divide_scalar",
)
_BINARY = _by_name(
    plus="elemwise_add _plus _Plus _add _grad_add broadcast_add broadcast_plus _npi_add add_n ElementWiseSum",
    minus="elemwise_sub _minus _Minus _sub broadcast_sub broadcast_minus _npi_subtract",
    times="elemwise_mul _mul _Mul broadcast_mul _npi_multiply",
    over="elemwise_div _div _Div broadcast_div _npi_true_divide",
)
_BOUNDS = _by_name(min="_maximum_scalar _MaximumScalar", max="_minimum_scalar _MinimumScalar")


@imports("Activation")
def _activation(net: Builder, call: Call) -> Flow:
    function = _ACT_TYPES[call.choice("act_type", list(_ACT_TYPES), required=True)]
    return net.apply({"type": "activation", "function": function}, call.flow())


@imports(*_FUNCTIONS)
def _function(net: Builder, call: Call) -> Flow:
    return net.apply({"type": "activation", "function": _FUNCTIONS[call.op]}, call.flow())


@imports("LeakyReLU")
def _leaky_relu(net: Builder, call: Call) -> Flow:
    x, kind = call.flow(), call.choice("act_type", ("leaky", "prelu", "rrelu", "gelu"))
    slope, bounds = call.number("slope", 0.25), (call.number("lower_bound", 0.125), call.number("upper_bound", 0.334))
    if kind == "gelu":
        return net.apply({"type": "activation", "function": "gelu"}, x)
    if kind == "prelu":
        tensors = {"weight": call.constant(1)}
        if tensors["weight"].array.shape == (1,):
            return net.apply({"type": "prelu", "per_feature": False}, x, tensors)
        return net.over_features({"type": "prelu"}, [x], 1, tensors)
    if kind == "rrelu":
        slope = short_float(sum(bounds) / 2)
        net.tell("rrelu keeps its mean slope in training too, where MXNet draws one at random.")
    return net.apply({"type": "activation", "function": "leaky_relu", "slope": slope}, x)


@imports("Dropout")
def _dropout(net: Builder, call: Call) -> Flow:
    call.choice("mode", ("training",))
    if call.integers("axes"):
        net.tell("Dropout's `axes` are not kept: in training, each value is dropped on its own.")
    rate = call.number("p", 0.5)
    return net.apply({"type": "dropout", "rate": rate}, call.flow()) if rate else call.flow()


def _clipped(net: Builder, x: Flow, **bounds: float) -> Flow:
    signs = {"min": -1, "max": 1}
    bounds = {key: bound for key, bound in bounds.items() if bound * signs[key] < FLOAT32_MAX}
    return net.apply({"type": "clip", **bounds}, x) if bounds else x


@imports("clip")
def _clip(net: Builder, call: Call) -> Flow:
    return _clipped(net, call.flow(), min=call.number("a_min"), max=call.number("a_max"))


@imports(*_BOUNDS)
def _bound(net: Builder, call: Call) -> Flow:
    return _clipped(net, call.flow(), **{_BOUNDS[call.op]: call.number("scalar", 1)})


@imports("hard_sigmoid")
def _hard_sigmoid(net: Builder, call: Call) -> Flow:
    line = {"type": "rescale", "factor": call.number("alpha", 0.2), "offset": call.number("beta", 0.5)}
    return _clipped(net, net.apply(line, call.flow()), min=0, max=1)


@imports("negative", "_npi_negative")
def _negative(net: Builder, call: Call) -> Flow:
    return _with_numbers(net, call.flow(), "times", [-1])


@imports("square", "_npi_square")
def _square(net: Builder, call: Call) -> Flow:
    return _joined(net, "multiply", [call.flow()] * 2)


@imports(*_WITH_SCALAR)
def _with_scalar(net: Builder, call: Call) -> Flow:
    return _with_numbers(net, call.flow(), _WITH_SCALAR[call.op], [call.number("scalar", 1)])


def _with_numbers(net: Builder, x: Flow, operation: str, numbers: list[float], axis: int = 0) -> Flow:
    """One number, or one for each position along the axis."""
    if operation == "over" and 0 in numbers:
        raise Refusal("divides by zero.")
    changed = (-number if operation == "minus" else 1 / number if operation == "over" else number for number in numbers)
    numbers = list(map(short_float, changed))
    settings: Settings = {"type": "rescale"}
    settings |= {"factor": -1} if operation == "taken_from" else {}
    settings |= {"factor" if operation in ("times", "over") else "offset": numbers if numbers[1:] else numbers[0]}
    return net.over_features(settings, [x], axis) if numbers[1:] else net.apply(settings, x)


def _with_constant(net: Builder, x: Flow, operation: str, constant: Constant) -> Flow:
    array = constant.array
    x = x.reshaped((*[1] * (array.ndim - len(x.dims)), *x.dims))
    long_axes = [axis for axis in range(-array.ndim, 0) if array.shape[axis] != 1]
    if len(long_axes) > 1 or any(array.shape[axis] != x.dims[axis] for axis in long_axes):
        raise Refusal(
            f"combines {x} with {quoted(constant.name)}, of shape {array.shape}. "
            "Only one number, or one for each position along one axis, can be imported."
        )
    if operation != "times":
        net.count(array.size)
        return _with_numbers(net, x, operation, array.astype(np.float64).ravel().tolist(), *long_axes)
    tensors = {"weight": Constant(constant.name, array.ravel())}
    if long_axes:
        return net.over_features({"type": "scale", "per_feature": True}, [x], long_axes[0], tensors)
    return net.apply({"type": "scale"}, x, tensors)


def _joined(net: Builder, kind: str, values: list[Flow]) -> Flow:
    """Element by element, with broadcasting."""
    rank = max(len(x.dims) for x in values)
    values = [replace(x, dims=(*[1] * (rank - len(x.dims)), *x.dims)) for x in values]
    dims = tuple(map(max, zip(*(x.dims for x in values), strict=True)))
    for x in values:
        fits = all(own == size or (own == 1 and size % BATCH) for own, size in zip(x.dims, dims, strict=True))
        if not fits or x.spacing != values[0].spacing:
            raise Refusal(f"cannot combine {' and '.join(map(str, values[:4]))}. Check --input-shape.")
    values = [broadcast(net, x, dims) for x in values]
    # In the order that the first already has, if its axes are MXNet's.
    first, ours = values[0], own_axes(values[0])
    if ours and len(ours) == len(first.shape.dims):
        return net.along({"type": kind}, values, sorted(ours, key=ours.__getitem__))
    if len(first.long_axes) > MOST_AXES or len(first.example_axes) != len(first.shape.dims):
        flat = (math.prod(dims[: first.batch_axis + 1]), math.prod(dims[first.batch_axis + 1 :]))
        values = [x.reshaped(flat) for x in values]
    return net.along({"type": kind}, values, values[0].example_axes).reshaped(dims)


@imports(*_BINARY)
def _binary(net: Builder, call: Call) -> Flow:
    operation = _BINARY[call.op]
    if call.op in ("add_n", "ElementWiseSum"):
        values = [call.flow(index) for index in range(max(len(call.inputs), 1))]
        return _joined(net, "add", values) if values[1:] else values[0]
    if isinstance(right := call.value(1), Constant):
        return _with_constant(net, call.flow(0), operation, right)
    if operation == "over":
        raise Refusal("divides by a value that the graph computes. Only division by constants can be imported.")
    if isinstance(left := call.value(0), Constant):
        return _with_constant(net, call.flow(1), "taken_from" if operation == "minus" else operation, left)
    second = _with_numbers(net, call.flow(1), "times", [-1]) if operation == "minus" else call.flow(1)
    return _joined(net, "multiply" if operation == "times" else "add", [call.flow(0), second])
