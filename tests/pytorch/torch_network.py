"""A config's network in float64 PyTorch. It uses none of trainctl, and takes examples one by one, without padding."""

from collections import Counter

import torch
from torch import nn
from torch.nn import functional as F


def spelled_out(choice):
    return {"type": choice} if isinstance(choice, str) else choice


def _feature_axis(x):
    return 0 if x.ndim == 3 else -1


def _activated(function, x):
    if function == "softmax":
        return x.softmax(_feature_axis(x))
    return x if function is None else getattr(F, function)(x)


class TorchNetwork:
    def __init__(self, layers, tensors):
        self.tensors = {name: torch.tensor(values, dtype=torch.float64) for name, values in tensors.items()}
        self.parameters = {
            name: tensor.requires_grad_() for name, tensor in self.tensors.items() if "running" not in name
        }
        self.frozen = set()
        self.layers, numbers, before = [], Counter(), "data"
        for layer in map(spelled_out, layers):
            numbers[layer["type"]] += 1
            self.layers.append({"name": f"{layer['type']}{numbers[layer['type']]}", "inputs": [before], **layer})
            before = self.layers[-1]["name"]

    def __call__(self, examples, train=False, given="data"):
        """`examples` stand for the value of the layer `given`."""
        values, states = {given: examples}, {}
        for layer in self.layers:
            if layer["name"] in values:
                continue
            owner = layer.get("share", layer["name"])
            own = {name.partition(".")[2]: x for name, x in self.tensors.items() if name.partition(".")[0] == owner}
            inputs = [values[name] for name in layer["inputs"]]
            assert not (train and (layer.get("rate") or layer.get("dropout"))), "PyTorch draws other masks"
            if layer["type"] == "batch_norm":
                from_batch = train and not {f"{owner}.weight", f"{owner}.bias"} <= self.frozen
                outputs = _batch_norm(layer, own, torch.stack(inputs[0]), from_batch)
            elif layer["type"] in ("lstm", "gru", "rnn"):
                outputs, states[layer["name"]] = zip(*(_recurrent(layer, own, x) for x in inputs[0]), strict=True)
            elif layer["type"] == "last_step":
                outputs = states[layer["inputs"][0]]
            else:
                outputs = [_one_example(layer, own, *example) for example in zip(*inputs, strict=True)]
            values[layer["name"]] = list(outputs)
        return values[self.layers[-1]["name"]]


def _batch_norm(layer, own, x, from_batch):
    """By hand, since torch.nn keeps the unbiased variance and refuses a batch of one."""
    mean, variance, momentum = own["running_mean"], own["running_var"], layer.get("momentum", 0.9)
    x = x.movedim(1, -1)
    if from_batch:
        variance, mean = torch.var_mean(x.flatten(0, -2), 0, correction=0)
        own["running_mean"].lerp_(mean.detach(), 1 - momentum)
        own["running_var"].lerp_(variance.detach(), 1 - momentum)
    return ((x - mean) / (variance + layer.get("epsilon", 1e-5)).sqrt() * own["weight"] + own["bias"]).movedim(-1, 1)


def _recurrent(layer, own, x):
    """Every step, and the top layer's final state."""
    both = layer.get("bidirectional", False)
    sizes = x.shape[1], layer["hidden_size"], layer.get("num_layers", 1)
    module = getattr(nn, layer["type"].upper())(*sizes, bidirectional=both, dtype=torch.float64)
    steps, final = torch.func.functional_call(module, own, x)
    return steps, (final[0] if layer["type"] == "lstm" else final)[-1 - both :].flatten()


def _one_example(layer, own, x, *others):
    kind, weight, bias, axis = layer["type"], own.get("weight"), own.get("bias"), _feature_axis(x)
    window = {key: layer[key] for key in ("stride", "padding", "dilation", "groups") if key in layer}
    channels_first = (lambda x: x.T) if kind.endswith("1d") else (lambda x: x)
    match kind:
        case "dense":
            x = F.linear(x.flatten() if x.ndim == 3 else x, weight, bias)
        case "conv1d" | "conv2d":
            x = channels_first(getattr(F, kind)(channels_first(x), weight, bias, **window))
        case "max_pool1d" | "avg_pool1d" | "max_pool2d" | "avg_pool2d":
            x = channels_first(getattr(F, kind)(channels_first(x), layer["size"], **window))
        case "global_max_pool" | "global_avg_pool":
            rows = x.movedim(axis, -1).flatten(0, -2)
            x = rows.max(0).values if "max" in kind else rows.mean(0)
        case "layer_norm":
            x = F.layer_norm(x.movedim(axis, -1), weight.shape, weight, bias, layer.get("epsilon", 1e-5))
            x = x.movedim(-1, axis)
        case "embedding":
            x = weight[x]
        case "scale":
            x = (x.movedim(axis, -1) * weight).movedim(-1, axis)
        case "add":
            x = sum(others, x)
        case "concat":
            x = torch.cat([x, *others], axis)
        case "reshape":
            x = x.reshape(layer["shape"])
        case "transpose":
            x = x.permute(layer["axes"])
        case _:
            assert kind in ("activation", "dropout"), f"Teach {__name__} the layer {kind}."
    return _activated(layer.get("function", layer.get("activation")), x)
