"""Layers against torch.nn: trained models' stored tensors, and odd settings forward and backward."""

import os

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch_twin import Twin

import trainctl
from trainctl.core.errors import UsageError
from trainctl.store.model_file import load_model

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
ODD_CASES = int(os.environ.get("TRAINCTL_FUZZ_CASES", 12))
FUNCTIONS = ["relu", "sigmoid", "tanh", "softplus", "leaky_relu", "gelu", "silu", "softmax"]
EMBEDDING = {"type": "embedding", "input_dim": 17, "output_dim": 6}
MODELS = {
    "vectors": (
        (9,),
        [
            {"type": "dense", "units": 40, "activation": "gelu"},
            "batch_norm",
            {"type": "dropout", "rate": 0.2},
            {"type": "dense", "units": 7, "use_bias": False},
            "layer_norm",
        ],
    ),
    "images": (
        (2, 12, 11),
        [
            {"type": "conv2d", "channels": 6, "kernel": [4, 3], "padding": "same", "activation": "relu"},
            "batch_norm",
            {"type": "max_pool2d", "size": 3, "stride": 2, "padding": 1},
            {"type": "conv2d", "channels": 4, "kernel": 2, "dilation": 2, "groups": 2},
            "layer_norm",
            {"type": "avg_pool2d", "size": 2, "padding": 1},
        ],
    ),
    "faces": (
        (3, 9, 8),
        [
            {"type": "conv2d", "channels": 6, "kernel": 3},
            "prelu",
            {"type": "max_pool2d", "size": 2, "ceil_mode": True},
            {"type": "activation", "function": "leaky_relu", "slope": 0.2},
            {"type": "upsample", "scale": [2, 3]},
            {"type": "clip", "min": -0.1, "max": 1.5},
            {"type": "dense", "units": 8},
            "l2_normalize",
        ],
    ),
    "convolved tokens": (
        (9,),
        [
            EMBEDDING,
            {"type": "conv1d", "channels": 5, "kernel": 3, "stride": 2, "padding": 2, "activation": "tanh"},
            {"type": "max_pool1d", "size": 2, "stride": 1, "padding": 1},
            {"type": "avg_pool1d", "size": 3, "padding": 1},
            "global_avg_pool",
        ],
    ),
    **{
        f"{cell}, {layers} layers, {ending}": (
            (9,),
            [EMBEDDING, {"type": cell, "hidden_size": 5, "num_layers": layers, "bidirectional": layers > 1}, ending],
        )
        for cell in ("lstm", "gru", "rnn")
        for layers, ending in ((1, "global_max_pool"), (2, "last_step"))
    },
}


def assert_close(got, wanted, scale=None, message=""):
    wanted = wanted.detach().numpy()
    allowed = 5e-5 * (scale or max(np.abs(wanted).max(), 0.1))
    np.testing.assert_allclose(got.astype(float), wanted, rtol=0, atol=allowed, strict=True, err_msg=message)


@pytest.mark.parametrize("name", MODELS)
def test_torch_gets_the_same_outputs_from_a_trained_model(name):
    (dims, layers), random = MODELS[name], np.random.default_rng(0)
    if layers[0] is EMBEDDING:
        data = {"x": random.integers(17, size=(24, *dims)), "lengths": random.integers(1, dims[0] + 1, 24)}
    else:
        data = {"x": random.normal(size=(24, *dims))}
    np.savez("data.npz", y=np.arange(24) % 3, **data)
    config = {
        "data": {"source": "npz", "train": "data.npz"},
        "network": [*layers, {"type": "dense", "units": 3}],
        "loss": "softmax_cross_entropy",
        "optimizer": {"type": "adam", "learning_rate": 0.03},
        "train": {"epochs": 2, "batch_size": 8, "threads": 1},
    }
    trainctl.train(config, "run")
    tensors = load_file("run/model.safetensors")
    assert all(np.ptp(values) > 0 for values in tensors.values())  # so biases and statistics have moved too

    twin, outputs = Twin(load_model("run").network, tensors), trainctl.load("run").predict(data).outputs
    for output, x, length in zip(outputs, data["x"], data.get("lengths", [None] * 24), strict=True):
        assert_close(output, twin(torch.tensor(x[:length])))


def odd_layers(family, random):
    """The layers, and one example's shape."""

    def number(*choices):
        return int(random.choice(choices))

    def sizes(low, high):
        return random.integers(low, high + 1, 2).tolist() if "2d" in family else int(random.integers(low, high + 1))

    features, steps = number(1, 2, 3, 7, 8, 17, 33), number(1, 2, 5, 13)
    activation = random.choice([None, None, *FUNCTIONS])
    if family.startswith("conv"):
        groups = number(1, 1, 2, 3, 9, 17)
        features, channels = groups * number(1, 1, 2, 5), groups * number(1, 1, 3, 6, 17)
        border = {"padding": "same"} if random.random() < 0.3 else {"padding": sizes(0, 6), "stride": sizes(1, 4)}
        window = {"kernel": sizes(1, 5), "dilation": sizes(1, number(1, 3)), "groups": groups, **border}
        layer = {"type": family, "channels": channels, "use_bias": bool(number(0, 1)), **window}
        layers = [layer | {"activation": activation}]
        if random.random() < 0.5:  # the gradient then goes back from the maxima alone
            pool = {
                "type": f"max_pool{family[-2:]}",
                "size": sizes(2, 4),
                "stride": sizes(1, 4),
                "padding": number(0, 1),
            }
            layers.append(pool if random.random() < 0.7 else {"type": "global_max_pool"})
    elif family.startswith("pool"):
        size = sizes(1, 5)
        padding = random.integers(np.array(size) // 2 + 1).tolist()  # torch allows no more
        layers = [{"type": f"{random.choice(['max', 'avg'])}_{family}", "size": size, "padding": padding}]
        layers[0] |= {"stride": sizes(1, 6), "ceil_mode": bool(number(0, 1))}
        if layers[0]["type"].startswith("avg"):
            layers[0]["count_include_pad"] = bool(number(0, 1))
    elif family == "dense":
        layers = [{"type": "dense", "units": number(1, 5, 16, 33, 130), "activation": activation}]
        features = number(1, 3, 64, 65, 300, 701)
    else:
        layer = {"type": family, "hidden_size": number(1, 3, 8, 17, 40), "num_layers": number(1, 2, 3)}
        layers = [layer | {"bidirectional": bool(number(0, 1))}]
    return layers, (features, steps, number(1, 4, 9, 19)) if "2d" in family else (steps, features)


def compare_with_torch(layers, dims, random):
    """False if the window does not fit the examples."""
    count, threads = int(random.choice([1, 2, 3, 7, 14])), int(random.choice([1, 2, 5]))
    x = random.standard_normal((count, *dims), np.float32)
    if layers[0]["type"] == "dense":
        x *= random.random(x.shape) < random.choice([0.05, 0.3, 1])
    lengths = random.integers(dims[0] // 2 + 1, dims[0] + 1, count) if len(dims) == 2 else None
    try:
        module = trainctl.Module(layers, dims if lengths is None else (None, dims[1]), threads=threads)
        module.initialize(overrides={name: {"type": "uniform", "scale": 0.3} for name in module.parameters})
        module.bind(inputs_need_grad=True)
        module.forward(x, lengths)
    except UsageError as problem:
        assert "too large for" in str(problem) or "too short for" in str(problem)
        return False
    states = {
        name: [random.standard_normal(part.shape, np.float32) for part in parts]
        for name, parts in module.final_state.items()
    }
    outputs = module.forward(x, lengths, train_mode=True, initial_state=states)
    weights = random.standard_normal(outputs.shape, np.float32)
    module.backward(weights)

    twin, message = Twin(module.network, module.state_dict()), f"{layers} on {x.shape}, {lengths}, {threads} threads"
    exact = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    for index in range(count):
        own = {name: tuple(torch.tensor(part[:, index]).double() for part in parts) for name, parts in states.items()}
        wanted = twin(exact[index, : None if lengths is None else lengths[index]], own)
        assert module.output_lengths is None or module.output_lengths[index] == len(wanted), message
        assert_close(outputs[index, : len(wanted)], wanted, message=message)
        for name, parts in twin.final_state.items():
            assert_close(np.array(module.final_state[name])[:, :, index], torch.stack(parts), message=message)
        wanted.backward(torch.tensor(weights[index, : len(wanted)]).double())
    assert_close(module.input_grads["data"], exact.grad, message=message)
    for name, parameter in twin.named_parameters():
        assert_close(module.parameters[name].grad, parameter.grad, max(parameter.grad.abs().max().item(), 1), message)
    return True


@pytest.mark.parametrize("family", ["dense", "conv1d", "conv2d", "pool1d", "pool2d", "lstm", "gru", "rnn"])
def test_odd_settings_match_torch_forward_and_backward(family):
    torch.set_num_threads(1)
    generators = (np.random.default_rng(seed) for seed in range(ODD_CASES))
    compared = sum(compare_with_torch(*odd_layers(family, random), random) for random in generators)
    assert compared >= ODD_CASES // 3


@pytest.mark.parametrize(("norm_first", "causal"), [(True, True), (False, False)])
def test_a_transformer_is_torchs_encoder(norm_first, causal):
    layer = {
        "type": "transformer",
        "name": "t",
        "num_layers": 2,
        "heads": 3,
        "norm_first": norm_first,
        "causal": causal,
    }
    module, random = trainctl.Module([layer], (70, 12)), np.random.default_rng(0)
    module.initialize(overrides={"*": {"type": "uniform", "scale": 0.5}})
    x, weights = random.standard_normal((2, 2, 70, 12), np.float32)
    outputs = module.forward(x, train_mode=True)
    module.backward(weights)

    one = torch.nn.TransformerEncoderLayer(12, 3, 48, 0.0, "gelu", batch_first=True, norm_first=norm_first)
    twin = torch.nn.ModuleDict({"t": torch.nn.TransformerEncoder(one, 2, enable_nested_tensor=False)}).double()
    twin.load_state_dict({name: torch.tensor(values) for name, values in module.state_dict().items()})
    wanted = twin["t"](torch.tensor(x).double(), torch.ones(70, 70, dtype=bool).triu(1) if causal else None)
    wanted.backward(torch.tensor(weights).double())
    assert_close(outputs, wanted)
    for name, parameter in twin.named_parameters():
        assert_close(module.parameters[name].grad, parameter.grad, message=name)
