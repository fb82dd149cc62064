"""A network rebuilt from torch.nn's modules, in float64. It takes one example at a time, so it knows no padding."""

import numpy as np
import torch

nn, F = torch.nn, torch.nn.functional


def _activated(function, x, axis):
    if function == "softmax":
        return x.softmax(axis)
    return x if function in (None, "none") else getattr(F, function)(x)


def _module(layer, shape):
    kind = layer.type_name
    if kind == "dense":
        return nn.Linear(shape.size if shape.kind == "image" else shape.features, layer.units, layer.use_bias)
    if kind in ("conv1d", "conv2d"):
        window = layer.kernel, layer.stride, layer.padding, layer.dilation
        return getattr(nn, kind.title().replace("D", "d"))(
            shape.features, layer.channels, *window, layer.groups, layer.use_bias
        )
    if kind[:-2] in ("max_pool", "avg_pool"):
        options = {key: getattr(layer, key, None) for key in ("ceil_mode", "count_include_pad")}
        given = {key: value for key, value in options.items() if value is not None}
        return getattr(nn, f"{kind[:3].title()}Pool{kind[-2:]}")(layer.size, layer.stride, layer.padding, **given)
    if kind == "prelu":
        return nn.PReLU(shape.features if layer.per_feature else 1)
    if kind == "clip":
        return nn.Hardtanh(layer.min, layer.max)
    if kind == "upsample":
        return nn.Upsample(scale_factor=layer.scale)
    if kind == "activation" and layer.slope is not None:
        return nn.LeakyReLU(layer.slope)
    if kind == "batch_norm":
        return (nn.BatchNorm2d if shape.kind == "image" else nn.BatchNorm1d)(shape.features, layer.epsilon)
    if kind == "layer_norm":
        return nn.LayerNorm(shape.features, layer.epsilon)
    if kind == "embedding":
        return nn.Embedding(layer.input_dim, layer.output_dim)
    if kind in ("lstm", "gru", "rnn"):
        extra = {"nonlinearity": layer.activation} if kind == "rnn" else {}
        sizes = shape.features, layer.hidden_size, layer.num_layers
        return getattr(nn, kind.upper())(*sizes, bidirectional=layer.bidirectional, batch_first=True, **extra)
    return nn.Identity()


class Twin(nn.ModuleDict):
    """For a chain of layers, in eval mode. Loading is strict: every name and shape must be torch.nn's own."""

    def __init__(self, network, tensors):
        super().__init__({node.name: _module(node.layer, node.input_shapes[0]) for node in network.nodes})
        self.nodes, self.final_state = network.nodes, {}
        self.double().eval().load_state_dict({name: torch.tensor(np.array(values)) for name, values in tensors.items()})

    def forward(self, x, initial_state=None):
        for node in self.nodes:
            x = self._through(node, x, (initial_state or {}).get(node.name))
        return x

    def _through(self, node, x, state):
        layer, kind, module = node.layer, node.layer.type_name, self[node.name]
        axis = 0 if node.shape.kind == "image" else -1
        if isinstance(module, nn.RNNBase):
            x, final = module(x, state if state is None or kind == "lstm" else state[0])
            self.final_state[node.name] = final if kind == "lstm" else (final,)
            return x
        if kind == "last_step":  # torch's own final state, of the layer before
            return [*self.final_state.values()][-1][0][-2 if node.after_bidirectional else -1 :].flatten()
        if kind.startswith("global"):
            rows = x.flatten(1).T if x.ndim == 3 else x
            return rows.max(0).values if "max" in kind else rows.mean(0)
        if kind == "layer_norm":
            return module(x.movedim(axis, -1)).movedim(-1, axis)
        if kind in ("batch_norm", "upsample"):
            return module(x[None])[0]
        if kind == "prelu":
            return module(x.movedim(axis, 0)[None])[0].movedim(0, axis)
        if kind == "l2_normalize":
            return F.normalize(x, dim=axis)
        if isinstance(module, nn.LeakyReLU):
            return module(x)
        x = x.flatten() if kind == "dense" and x.ndim == 3 else x
        x = module(x.T).T if kind.endswith("1d") else module(x)
        return _activated(getattr(layer, "function", getattr(layer, "activation", None)), x, axis)
