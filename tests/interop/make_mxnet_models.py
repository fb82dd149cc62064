"""Saves small models with MXNet itself, each with an input and MXNet's output for it, for test_mxnet_models.py.

It needs an environment of its own: Python 3.11 or older, with `pip install mxnet==1.9.1 numpy==1.23.5`.

    python tests/interop/make_mxnet_models.py [FOLDER] [--zoo]

--zoo saves Gluon's vision models instead, at their real sizes, with random weights.
"""

import argparse
import json
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import gluon, sym
from mxnet.gluon import nn

MODELS = {}
ZOO = [
    "alexnet",
    "vgg11",
    "vgg16_bn",
    "resnet18_v1",
    "resnet50_v1",
    "resnet18_v2",
    "resnet50_v2",
    "resnet152_v2",
    "squeezenet1.0",
    "squeezenet1.1",
    "densenet121",
    "densenet201",
    "inceptionv3",
    "mobilenet1.0",
    "mobilenet0.25",
    "mobilenetv2_1.0",
    "mobilenetv2_0.5",
]
BATCH, IDS = 3, 13


def model(dims, ids=False, time_first=False, batch_axis=0, output=None):
    """The function takes the input. It gives the symbol, or that and the one whose values an import should give."""

    def register(function):
        MODELS[function.__name__] = function, dims, ids, time_first, batch_axis, output
        return function

    return register


def conv(x, channels, kernel=3, **options):
    return sym.Convolution(x, num_filter=channels, kernel=(kernel, kernel), **options)


def dense(x, units, **options):
    return sym.FullyConnected(x, num_hidden=units, **options)


def embed(x, width=4, **options):
    return sym.Embedding(x, input_dim=IDS, output_dim=width, **options)


def chain(x, *blocks):
    for block in blocks:
        x = block(x)
    return x


@model((2, 9, 9))
def defaults(x):
    """Every attribute that has a default is left out."""
    x = sym.Pooling(sym.LeakyReLU(sym.BatchNorm(conv(x, 4), name="bn")), kernel=(2, 2))
    x = sym.LayerNorm(dense(sym.Dropout(sym.Pooling(x, kernel=(3, 3), pool_type="avg", pad=(1, 1))), 3))
    scores = dense(sym.Activation(x, act_type="softrelu"), 4)
    return sym.SoftmaxOutput(scores, name="softmax"), scores


@model((3, 12, 11))
def gluon_residual(x):
    x = chain(x, nn.BatchNorm(scale=False, center=False), nn.Conv2D(4, 3, 1, 1), nn.MaxPool2D(3, 2, ceil_mode=True))
    branch = chain(x, nn.Conv2D(4, 3, padding=1, groups=4, use_bias=False), nn.BatchNorm()).clip(0, 6)
    wide = nn.Conv2D(2, (1, 3), padding=(0, 2), dilation=(1, 2), activation="relu")(x)
    x = sym.concat(sym.relu(x + branch), wide, nn.AvgPool2D(3, 1, 1, count_include_pad=False)(x))
    return chain(x, nn.GlobalAvgPool2D(), nn.Conv2D(5, 1), nn.Flatten())


@model((3, 8, 8))
def face(x):
    """As insightface's: scaled pixels, PReLU, squeeze and excitation, and a unit vector."""
    x = sym.identity(x * 60 + 127, name="id")
    x = sym.BatchNorm(conv((x - 127.5) * 0.0078125, 4, pad=(1, 1), no_bias=True), fix_gamma=False, eps=2e-5)
    x = sym.LeakyReLU(x, act_type="prelu")
    gate = sym.Pooling(x, global_pool=True, kernel=(7, 7), pool_type="avg")
    gate = sym.Activation(conv(sym.LeakyReLU(conv(gate, 2, 1), act_type="prelu"), 4, 1), act_type="sigmoid")
    x = sym.minimum(sym.maximum(sym.broadcast_mul(x, gate) + x, -0.5), 1.5)
    x = sym.BatchNorm(dense(sym.Dropout(1 - x / 3, p=0.4), 6), fix_gamma=True, use_global_stats=True, name="fc1")
    return sym.L2Normalization(x)


@model((3, 13, 12), output="prob")
def two_heads(x):
    """As MTCNN's first stage, whose outputs are maps."""
    x = sym.LeakyReLU(conv(x, 4), act_type="prelu")
    x = sym.Pooling(x, kernel=(2, 2), stride=(2, 2), pool_type="max", pooling_convention="full")
    scores = conv(x, 2, 1)
    return sym.Group([conv(x, 4, 1, name="box"), sym.SoftmaxActivation(scores, mode="channel", name="prob")]), scores


@model((2, 8, 7))
def pooling(x):
    options = {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)}
    full = [
        sym.Pooling(x, pool_type=kind, pooling_convention="full", count_include_pad=counts, **options)
        for kind, counts in (("max", True), ("avg", True), ("avg", False))
    ]
    others = [
        sym.Pooling(x, pool_type="sum", **options),
        sym.Pooling(x, pool_type="sum", global_pool=True),
        sym.contrib.AdaptiveAvgPooling2D(x, output_size=(4, 1)),
        sym.contrib.AdaptiveAvgPooling2D(x),
        sym.Crop(sym.UpSampling(full[0], scale=2, sample_type="nearest"), x, center_crop=True),
        *(sym.max(x, axis=1), sym.mean(x, axis=(0, 1), exclude=True), sym.sum(x, axis=(1, 3), keepdims=True)),
    ]
    return sym.concat(*map(sym.flatten, full + others))


@model((4, 3, 2))
def normalizations(x):
    parts = [sym.L2Normalization(x, mode=mode, eps=0.1) for mode in ("instance", "channel", "spatial")]
    parts += [
        sym.LayerNorm(x, axis=1),
        sym.LayerNorm(x),
        sym.BatchNorm(x, axis=3),
        sym.softmax(x, axis=2, temperature=2),
    ]
    parts += [sym.LeakyReLU(x, act_type="gelu"), nn.PReLU()(x), nn.Swish()(x), sym.hard_sigmoid(x), -sym.square(x)]
    return sym.add_n(*parts) - x


@model((5, 4, 3))
def channels_last(x):
    """As GluonCV's `export_block` begins; then ShuffleNet's split and shuffle."""
    mean, spread = (sym.var(name, shape=(1, 1, 1, 3)) for name in ("init_mean", "init_var"))
    x = conv(sym.broadcast_div(sym.broadcast_minus(x, mean), spread).transpose((0, 3, 1, 2)), 6, 1)
    left, right = sym.split(sym.broadcast_mul(sym.var("factors", shape=(6, 1, 1)), x), 2)
    x = sym.concat(left, conv(right, 3, pad=(1, 1)))
    return x.reshape((0, -4, 2, -1, -2)).swapaxes(1, 2).reshape((0, -3, -2))


@model((7,), ids=True)
def text_conv1d(x):
    x = nn.Embedding(IDS, 4)(x).transpose((0, 2, 1))
    near = chain(x, nn.Conv1D(3, 2, activation="relu"), nn.MaxPool1D(3, 2, ceil_mode=True), nn.GlobalMaxPool1D())
    far = chain(x, nn.Conv1D(3, 3, padding=1), nn.AvgPool1D(2), nn.GlobalAvgPool1D())
    return nn.Dense(2)(sym.concat(near, far))


@model((6,), ids=True)
def text_conv2d(x):
    """The batch size is written into the graph, as in MXNet's own example."""
    x = sym.Convolution(embed(x).reshape((BATCH, 1, 6, 4)), kernel=(3, 4), num_filter=5)
    x = sym.Reshape(sym.Pooling(x, kernel=(4, 1), pool_type="max"), target_shape=(BATCH, 5))
    return sym.LinearRegressionOutput(dense(x, 1), name="score")


@model((5,), ids=True)
def gluon_lstm(x):
    x = chain(x.transpose(), nn.Embedding(IDS, 4), gluon.rnn.LSTM(3, 2, bidirectional=True, dropout=0.2, input_size=4))
    ends = [x.slice_axis(axis=0, begin=0, end=1).squeeze(0), sym.SequenceLast(x.tanh()), x.max(axis=0)]
    return nn.Dense(2)(sym.concat(*ends))


@model((5, 3))
def gluon_gru(x):
    x = gluon.rnn.GRU(4, layout="NTC", input_size=3)(x)
    return nn.Dense(2)(x.slice_axis(axis=1, begin=-1, end=None))


@model((5, 3), time_first=True)
def final_state(x):
    options = {"state_size": 2, "num_layers": 1, "bidirectional": True, "state_outputs": True}
    steps, state = sym.RNN(x, mode="rnn_relu", name="rnn", **options)
    middle = steps.slice_axis(axis=0, begin=2, end=3).reshape((-1, 4))
    return sym.concat(state.swapaxes(0, 1).flatten(), middle)


@model((5,), ids=True, time_first=True, batch_axis=1)
def language_model(x):
    """Time first, with steps folded into the batch, a tied output layer and one packed vector of parameters."""
    table = sym.var("table_weight")
    steps, _ = mx.rnn.FusedRNNCell(4, 2, "gru", prefix="gru_").unroll(
        5, embed(x, weight=table), layout="TNC", merge_outputs=True
    )
    scores = dense(steps.reshape((-1, 4)), IDS, weight=table)
    return sym.SoftmaxOutput(scores, sym.var("softmax_label").reshape((-1,))), scores.reshape((5, -1, IDS))


@model((5,), ids=True)
def stored_by_gate(x):
    cell = stored_by_gate.cell = mx.rnn.FusedRNNCell(3, 2, "lstm", bidirectional=True, prefix="lstm_")
    steps, _ = cell.unroll(5, embed(x), layout="NTC", merge_outputs=True)
    return sym.BatchNorm(dense(steps, 2, flatten=False), axis=2, fix_gamma=False)


@model((4,), ids=True)
def sparse_table(x):
    return embed(x, weight=sym.var("sparse_weight", stype="row_sparse"), sparse_grad=True).sum(axis=1)


def random_values(name, shape, random, gain=1.5):
    if name.endswith("var"):
        return random.uniform(0.5, 2, shape) / (1000 if name.startswith("bn_") else 1)  # so that eps matters
    if name.endswith("gamma"):
        return random.uniform(0.5, 1.2, shape)
    if name.endswith("state"):
        return np.zeros(shape)
    return random.normal(size=shape) * (np.sqrt(gain / np.prod(shape[1:])) if len(shape) > 1 else 0.3)


def save(folder, function, dims, ids=False, time_first=False, batch_axis=0, output=None, gain=1.5):
    random = np.random.default_rng(0)
    x = random.integers(IDS, size=(BATCH, *dims)) if ids else random.normal(size=(BATCH, *dims)).astype(np.float32)
    fed = np.swapaxes(x, 0, 1) if time_first else x
    with mx.name.NameManager():
        made = function(sym.var("data"))
    whole, wanted = made if isinstance(made, tuple) else (made, made)
    labels = {
        name: (BATCH, *dims)[:: -1 if time_first else 1] for name in ["softmax_label"] if ids and whole is not wanted
    }
    shapes, _, aux_shapes = whole.infer_shape(data=fed.shape, **labels)
    arguments, statistics = (
        {name: mx.nd.array(random_values(name, shape, random, gain)) for name, shape in zip(names, sizes, strict=True)}
        for names, sizes in ((whole.list_arguments(), shapes), (whole.list_auxiliary_states(), aux_shapes))
    )
    for name in filter(lambda name: name.startswith("sparse"), arguments):
        arguments[name][::3] = 0
        arguments[name] = arguments[name].tostype("row_sparse")
    executor = wanted.bind(mx.cpu(), arguments | {"data": mx.nd.array(fed)}, grad_req="null", aux_states=statistics)
    outputs = np.moveaxis(executor.forward(is_train=False)[0].asnumpy(), batch_axis, 0)

    stored = {name: array for name, array in arguments.items() if not name.endswith(("data", "label", "state"))}
    stored = function.cell.unpack_weights(stored) if hasattr(function, "cell") else stored
    folder.mkdir(parents=True, exist_ok=True)
    mx.model.save_checkpoint(str(folder / "model"), 0, whole, stored, statistics)
    finish(folder, x, outputs, output)


def save_numpy_interface(folder):
    """Its operators have other names, and its arrays another mark."""

    class Network(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.pool = nn.Conv2D(4, 3, activation="relu"), nn.BatchNorm(), nn.MaxPool2D()
            self.flatten, self.dense = nn.Flatten(), nn.Dense(3)

        def hybrid_forward(self, F, x):
            x = self.norm(self.conv((x - 0.5) / 2))
            x = self.pool(F.np.concatenate([F.npx.relu(x + x * x), F.np.maximum(1 - x, 0.25)], axis=1))
            x = F.np.mean(F.np.transpose(F.npx.reshape(x, (-2, -2, -5)), (0, 2, 1)), axis=1, keepdims=True)
            return self.dense(self.flatten(x))

    mx.npx.set_np()
    mx.random.seed(0)
    network, x = Network(), np.random.default_rng(0).normal(size=(BATCH, 2, 6, 6)).astype(np.float32)
    network.initialize(mx.init.Normal(0.5))
    network.hybridize()
    outputs = network(mx.np.array(x)).asnumpy()
    folder.mkdir(parents=True, exist_ok=True)
    network.export(str(folder / "model"))
    finish(folder, x, outputs)


def finish(folder, x, outputs, output=None):
    np.savez_compressed(folder / "expected.npz", x=x, outputs=outputs, **({"output": output} if output else {}))
    path = folder / "model-symbol.json"  # a node to a line
    path.write_text(json.dumps(json.loads(path.read_text())).replace(' {"op"', '\n{"op"') + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent / "mxnet_models")
    parser.add_argument("--zoo", action="store_true")
    options = parser.parse_args()
    if options.zoo:
        for name in ZOO:
            side = 299 if name.startswith("inception") else 224
            # With weights this large, the input still shows in a deep network's output.
            save(options.folder / name, gluon.model_zoo.vision.get_model(name), (3, side, side), gain=3)
    else:
        for name, details in MODELS.items():
            save(options.folder / name, *details)
        save_numpy_interface(options.folder / "numpy_interface")
