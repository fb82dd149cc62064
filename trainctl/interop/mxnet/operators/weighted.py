"""Products, convolutions, embeddings and norms."""

import math

import numpy as np

from trainctl.interop.mxnet.builder import Builder, Tensors
from trainctl.interop.mxnet.call import Call
from trainctl.interop.mxnet.operators.rules import imports
from trainctl.interop.mxnet.operators.windows import one_or_pair, window_axes
from trainctl.interop.mxnet.values import BATCH, Constant, Flow, moves

EMBEDDINGS = "Embedding", "_contrib_SparseEmbedding"


def _weight_and_bias(call: Call) -> Tensors:
    return {"weight": call.constant(1)} | ({} if call.flag("no_bias") else {"bias": call.constant(2)})


def merged_after(x: Flow, kept: int) -> Flow:
    """With all axes after the first `kept` as one."""
    return x.reshaped((*x.dims[:kept], math.prod(x.dims[kept:])))


@imports("FullyConnected")
def _fully_connected(net: Builder, call: Call) -> Flow:
    x, units, tensors = call.flow(), call.integer("num_hidden"), _weight_and_bias(call)
    settings = {"type": "dense", "units": units, "use_bias": "bias" in tensors}
    if call.flag("flatten", True):
        x = merged_after(x, 1)
        if x.dims[0] == BATCH and x.shape.kind == "image" and len(moves(x, [1])) == 1:  # `dense` flattens it
            return net.to_vector(settings, x, (BATCH, units), tensors)
    # With two axes beside the features it would be an image, so those become the steps of a sequence.
    leading = x.dims[:-1]
    if len([axis for axis in x.example_axes if axis < len(leading)]) > 1:
        x = x.reshaped((math.prod(leading), x.dims[-1]))
    return net.over_features(settings, [x], -1, tensors).reshaped((*leading, units))


@imports("Convolution", "Convolution_v1")
def _convolution(net: Builder, call: Call) -> Flow:
    x, kernel, tensors = call.flow(), call.integers("kernel"), _weight_and_bias(call)
    axes, count = window_axes(call, x, len(kernel)), len(kernel)
    settings = {
        "type": f"conv{count}d",
        "channels": call.integer("num_filter"),
        "kernel": one_or_pair(kernel),
        "stride": one_or_pair(call.sizes("stride", count, 1)),
        "padding": one_or_pair(call.sizes("pad", count, 0)),
        "dilation": one_or_pair(call.sizes("dilate", count, 1)),
        "groups": call.integer("num_group", 1),
        "use_bias": "bias" in tensors,
    }
    return net.along(settings, [x], axes, tensors)


@imports(*EMBEDDINGS)
def _embedding(net: Builder, call: Call) -> Flow:
    call.ignore("dtype", "deterministic")
    sizes = {key: call.integer(key) for key in ("input_dim", "output_dim")}
    settings = {"type": "embedding", **sizes, "sparse_grad": call.flag("sparse_grad") or call.op != "Embedding"}
    return net.looked_up(settings, call.flow(), {"weight": call.constant(1)})


@imports("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm", "_contrib_BatchNormWithReLU")
def _batch_norm(net: Builder, call: Call) -> Flow:
    call.ignore("output_mean_var", "ndev", "key")
    x, gamma, fixed = call.flow(), call.constant(1), call.flag("fix_gamma", True)
    tensors = {
        # A fixed gamma counts as 1, whatever is stored.
        "weight": Constant(gamma.name, np.broadcast_to(np.float32(1), gamma.array.shape)) if fixed else gamma,
        "bias": call.constant(2),
    }
    for index, name in enumerate(("mean", "var"), 3):  # up to version 0.8 they were no inputs
        is_input = len(call.inputs) > index
        tensors[f"running_{name}"] = call.constant(index) if is_input else net.named(f"{call.name}_moving_{name}")
    settings = {"type": "batch_norm", "epsilon": call.number("eps", 1e-3), "momentum": call.number("momentum", 0.9)}
    axis = x.axis(call.integer("axis", 1))
    is_image = x.shape.kind == "image" and len(x.example_axes) == 3
    others = [other for other in (x.example_axes if is_image else x.long_axes) if other != axis]
    # The layer takes no sequence, so that becomes an image one pixel wide.
    spare = range(len(x.dims), len(x.dims) + 2 - len(others)) if others else ()
    y = net.along(settings, [x.padded(2)], [axis, *others, *spare], tensors).reshaped(x.dims)
    if (is_frozen := call.flag("use_global_stats")) or fixed:
        net.frozen.append((y.layer, "*" if is_frozen else "weight"))
    return net.apply({"type": "activation", "function": "relu"}, y) if call.op.endswith("ReLU") else y


@imports("LayerNorm")
def _layer_norm(net: Builder, call: Call) -> Flow:
    call.ignore("output_mean_var")
    settings = {"type": "layer_norm", "epsilon": call.number("eps", 1e-5)}
    tensors = {"weight": call.constant(1), "bias": call.constant(2)}
    return net.over_features(settings, [call.flow()], call.integer("axis", -1), tensors)


@imports("L2Normalization")
def _l2_normalization(net: Builder, call: Call) -> Flow:
    x, mode = call.flow(), call.choice("mode", ("instance", "channel", "spatial"))
    axis = 2 if mode == "spatial" else 1
    settings = {"type": "l2_normalize", "epsilon": call.number("eps", 1e-10)}
    return net.over_features(settings, [x if mode == "channel" else merged_after(x, axis)], axis).reshaped(x.dims)
