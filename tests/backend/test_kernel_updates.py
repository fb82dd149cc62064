"""The optimizers' rules, clipping, compression, and the whole compiled loop."""

import numpy as np
import pytest
from plain_networks import assert_close, quarters
from plain_optimizers import DEFAULTS, PlainTrainer
from safetensors.numpy import load_file

import trainctl
from trainctl import Module, Parameter, RowSparse, Trainer, cpu
from trainctl.core.errors import DivergenceError

SIZES = [1, 3, 4, 7, 8, 9, 16, 17, 33, 1023, 1025, 2100]
TUNED = {"momentum": 0.7, "beta1": 0.8, "beta2": 0.95, "rho": 0.6, "epsilon": 1e-3, "learning_rate": 0.1}


def check_steps(name, settings, sizes, contexts=1, steps=4):
    random = np.random.default_rng(0)
    parameters = {f"p{size}": Parameter(f"p{size}", size, contexts=contexts) for size in sizes}
    for parameter in parameters.values():
        parameter.data = random.normal(size=parameter.shape) / 100
    trainer = Trainer(parameters, name, settings)
    plain = PlainTrainer({key: parameter.data for key, parameter in parameters.items()}, name, **settings)
    for step in range(steps):
        parts = {key: quarters(random, (contexts, p.size)) * 4**step + 1 / 16 for key, p in parameters.items()}
        for key, parameter in parameters.items():
            for context, part in enumerate(parts[key]):
                parameter.backward(part, cpu(context))
        trainer.step(7)
        plain.step({key: part.sum(0) for key, part in parts.items()}, 7)
        weights = np.concatenate([parameter.data for parameter in parameters.values()])
        assert_close(weights, np.concatenate([*plain.weights.values()]), 1e-5)
        assert not any(np.any(parameter.list_grad()) for parameter in parameters.values())


@pytest.mark.parametrize("name", DEFAULTS)
def test_rules_with_their_defaults(name):
    check_steps(name, {}, SIZES)


@pytest.mark.parametrize("name", DEFAULTS)
@pytest.mark.parametrize(
    "clipping", [{}, {"clip_gradient": 0.3}, {"clip_global_norm": 40}, {"clip_global_norm": 40, "clip_gradient": 0.6}]
)
def test_rules_with_decay_and_clipping(name, clipping):
    settings = {key: TUNED[key] for key in DEFAULTS[name]} | {"wd": 0.2, "rescale_grad": 1.5} | clipping
    check_steps(name, settings, SIZES, contexts=3)


@pytest.mark.parametrize("name", DEFAULTS)
@pytest.mark.parametrize("wd", [0, 0.2])
def test_stretches_with_no_gradient_follow_the_rule_too(name, wd):
    """Some never have one, some have only state left, and some have one in a single lane."""
    random = np.random.default_rng(0)
    weight = Parameter("w", 203, init={"type": "normal", "sigma": 1})
    settings = {key: TUNED[key] for key in DEFAULTS[name]} | {"wd": wd}
    trainer, plain = Trainer([weight], name, settings), PlainTrainer({"w": weight.data}, name, **settings)
    for touched in (slice(0, 40), slice(95, 96), slice(0, 0), slice(202, 203), slice(30, 70)):
        gradient = np.zeros(203, np.float32)
        gradient[touched] = quarters(random, 203)[touched] + 1 / 16
        weight.backward(gradient)
        trainer.step(1)
        plain.step({"w": gradient}, 1)
        assert_close(weight.data, plain.weights["w"], 1e-5)
        assert not weight.grad.any()


def test_a_parameter_large_enough_for_threads():
    check_steps("adam", {"clip_global_norm": 10}, [5, 600_011], contexts=2, steps=2)


@pytest.mark.parametrize("name", DEFAULTS)
@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("width", [1, 8, 37])
def test_rules_on_rows(name, lazy, width):
    random = np.random.default_rng(width)
    table = Parameter("table", (50, width), init={"type": "normal", "sigma": 1}, grad_stype="row_sparse", contexts=2)
    settings = {key: TUNED[key] for key in DEFAULTS[name]} | {"wd": 0.2, "clip_global_norm": 2, "clip_gradient": 0.3}
    trainer = Trainer([table], name, settings | {"lazy_update": lazy})
    plain = PlainTrainer({"table": table.data}, name, **settings)
    for count in (3, 40, 0, 1, 9):
        parts = [RowSparse(random.integers(0, 50, count), quarters(random, (count, width)), table.shape) for _ in "ab"]
        for context, part in enumerate(parts):
            table.backward(part, cpu(context))
        trainer.step(2)
        rows = {"table": np.union1d(parts[0].indices, parts[1].indices)} if lazy else None
        plain.step({"table": parts[0].to_dense() + parts[1].to_dense()}, 2, rows)
        assert_close(table.data, plain.weights["table"], 1e-5)


def test_a_norm_beyond_float32_is_clipped_and_is_no_divergence():
    weight = Parameter("weight", 100)
    weight.backward(1e30)
    Trainer([weight], "sgd", {"learning_rate": 1, "clip_global_norm": 5}).step(1)
    assert_close(weight.data, np.full(100, -0.5))


@pytest.mark.parametrize("kvstore", [None, {"compression": {"threshold": 1}}])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_bad_value_is_seen_wherever_it_lies(value, kvstore):
    weight = Parameter("weight", 1061, contexts=2)
    trainer = Trainer([weight], "sgd", {"clip_gradient": 1}, kvstore=kvstore)
    for place in (0, 7, 8, 31, 1023, 1024, 1060):
        weight.backward(0.5)
        weight.list_grad()[place % 2][place] = value
        with pytest.raises(DivergenceError):
            trainer.step(1)
        assert not weight.data.any()


def test_state_never_lingers_among_the_subnormals():
    weight = Parameter("weight", 9)
    trainer = Trainer([weight], "sgd", {"learning_rate": 1, "momentum": 0.1})
    for gradient in (1e-36, 0, 0, 0):
        weight.backward(gradient)
        trainer.step(1)
    assert weight.data.all()
    assert not trainer.state_dict()["weight.momentum"].any()


@pytest.mark.parametrize("contexts", [2, 3])
def test_two_bit_compression_carries_the_remainder(contexts):
    random = np.random.default_rng(contexts)
    parameters = [Parameter(f"p{size}", size, contexts=contexts) for size in SIZES]
    trainer = Trainer(parameters, "sgd", {"learning_rate": 1}, kvstore={"compression": {"threshold": 0.75}})
    residuals, expected = [np.zeros((contexts, size)) for size in SIZES], [np.zeros(size) for size in SIZES]
    for _ in range(5):
        for parameter, residual, weights in zip(parameters, residuals, expected, strict=True):
            parts = quarters(random, residual.shape)  # many sums land on the threshold itself
            for context, part in enumerate(parts):
                parameter.backward(part, cpu(context))
            residual += parts
            sent = 0.75 * np.sign(residual) * (abs(residual) >= 0.75)
            residual -= sent
            weights -= sent.sum(0) / 4
        trainer.step(4)
        assert all(np.array_equal(p.data, weights) for p, weights in zip(parameters, expected, strict=True))


def plain_mlp_gradients(weights, x, labels):
    values = [x]
    for name in "abc":
        z = values[-1] @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]
        values.append(z if name == "c" else np.maximum(z, 0))
    dz, sums = np.exp(z - np.logaddexp.reduce(z, axis=1, keepdims=True)) - np.eye(10)[labels], {}
    for name, below in zip("cba", values[2::-1], strict=True):
        sums |= {f"{name}.weight": dz.T @ below, f"{name}.bias": dz.sum(0)}
        dz = dz @ weights[f"{name}.weight"] * (below > 0)
    return sums


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(
    ("batch_size", "steps", "density", "clipping"),
    [(20, 5, 0.2, {}), (100, 1, 0.2, {}), (7, 3, 1, {"clip_global_norm": 0.5}), (2, 11, 0.05, {})],
)
def test_the_compiled_loop_trains_as_numpy_does(batch_size, steps, density, clipping, threads):
    random, window = np.random.default_rng(0), batch_size * steps
    shape = 2 * window + 1, 784
    pixels = (random.integers(0, 256, shape) * (random.random(shape) < density)).astype(np.uint8)
    labels = random.integers(0, 10, len(pixels))
    np.savez("pixels.npz", x=pixels, y=labels)
    layers = [
        {"type": "dense", "name": "a", "units": 128, "activation": "relu"},
        {"type": "dense", "name": "b", "units": 67, "activation": "relu"},
        {"type": "dense", "name": "c", "units": 10},
    ]
    settings = {"learning_rate": 0.05, "momentum": 0.9, "wd": 0.01} | clipping
    config = {
        "data": {"source": "npz", "train": "pixels.npz", "scale": 1 / 256},
        "network": layers,
        "loss": "softmax_cross_entropy",
        "optimizer": {"type": "sgd", **settings},
        "train": {"epochs": 1, "batch_size": batch_size, "accumulation_steps": steps, "shuffle": False},
    }
    trained = load_file(trainctl.train(config, "run", [f"train.threads={threads}"]).run / "model.safetensors")

    initial = Module(layers, (784,)).state_dict()
    plain = PlainTrainer(initial, "sgd", **settings)
    for first in range(0, len(pixels), window):
        x, y = pixels[first : first + window] / 256, labels[first : first + window]
        plain.step(plain_mlp_gradients(plain.weights, x, y), len(x))
    for name, weights in plain.weights.items():
        assert_close(trained[name] - initial[name], weights - initial[name], 1e-4)
