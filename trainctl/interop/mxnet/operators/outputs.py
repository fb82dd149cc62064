"""Softmax, and the operators with which a Module's graph ends: each gives its prediction, and stands for a loss."""

from trainctl.core.wording import quoted
from trainctl.interop.mxnet.builder import Builder
from trainctl.interop.mxnet.call import Call, short_float
from trainctl.interop.mxnet.operators.rules import imports
from trainctl.interop.mxnet.operators.weighted import merged_after
from trainctl.interop.mxnet.values import Flow, Refusal

_LOSSES = {
    "LinearRegressionOutput": "mse",
    "MAERegressionOutput": "mae",
    "LogisticRegressionOutput": "sigmoid_cross_entropy",
    "SVMOutput": "softmax_cross_entropy",
}
WITH_LABELS = "SoftmaxOutput", "Softmax", *_LOSSES  # as their second input, which the prediction does not depend on


def _drop(net: Builder, call: Call, function: str, loss: str) -> None:
    net.loss = loss
    net.tell(f"The final {function}, {quoted(call.name)}, is dropped: the outputs are raw scores.")


def _softmax_over(net: Builder, call: Call, x: Flow, axis: int, is_last_axis: bool) -> Flow:
    if call.is_final:
        _drop(net, call, "softmax", "softmax_cross_entropy" if is_last_axis else "mse")
        return x
    if call.op == "log_softmax":
        raise Refusal("can be imported only as the last operator.")
    return net.over_features({"type": "activation", "function": "softmax"}, [x], axis)


@imports("softmax", "log_softmax")
def _softmax(net: Builder, call: Call) -> Flow:
    call.refuse("use_length")
    call.ignore("dtype")
    x, temperature = call.flow(), call.number("temperature", 1)
    if temperature <= 0:
        raise call.unsupported("temperature")
    if temperature != 1:
        x = net.apply({"type": "rescale", "factor": short_float(1 / temperature)}, x)
    axis = x.axis(call.integer("axis", -1))
    return _softmax_over(net, call, x, axis, axis == x.example_axes[-1])


@imports("SoftmaxOutput", "Softmax", "SoftmaxActivation")
def _softmax_output(net: Builder, call: Call) -> Flow:
    call.ignore("grad_scale", "ignore_label", "use_ignore", "normalization", "out_grad", "smooth_alpha")
    x, keeps_shape = call.flow(), call.flag("preserve_shape")
    over_channels = call.flag("multi_output") | (call.choice("mode", ("instance", "channel")) == "channel")
    seen = x if over_channels or keeps_shape else merged_after(x, 1)
    axis = seen.axis(1 if over_channels else -1)
    is_last_axis = len(x.dims) == 2 or (keeps_shape and not over_channels)
    return _softmax_over(net, call, seen, axis, is_last_axis).reshaped(x.dims)


@imports(*_LOSSES)
def _regression_output(net: Builder, call: Call) -> Flow:
    call.ignore("grad_scale", "margin", "regularization_coefficient", "use_linear")
    is_logistic = call.op == "LogisticRegressionOutput"
    if not call.is_final:
        return net.apply({"type": "activation", "function": "sigmoid"}, call.flow()) if is_logistic else call.flow()
    net.loss = _LOSSES[call.op]
    if is_logistic:
        _drop(net, call, "sigmoid", net.loss)
    return call.flow()
