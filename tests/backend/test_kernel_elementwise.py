"""Activations and their vector maths, normalisation, dropout, and the layers that only move or join values."""

import math

import numpy as np
import pytest
from plain_networks import assert_close, check_network

from trainctl import Module


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def normal_cdf(x):
    return np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


FUNCTIONS = {  # each with its derivative
    "relu": lambda x: (np.maximum(x, 0), x > 0),
    "leaky_relu": lambda x: (np.where(x > 0, x, x / 100), np.where(x > 0, 1, 0.01)),
    "sigmoid": lambda x: (sigmoid(x), sigmoid(x) * sigmoid(-x)),
    "tanh": lambda x: (np.tanh(x), 1 - np.tanh(x) ** 2),
    "softplus": lambda x: (np.logaddexp(0, x), sigmoid(x)),
    "silu": lambda x: (x * sigmoid(x), sigmoid(x) * (1 + x * sigmoid(-x))),
    "gelu": lambda x: (x * normal_cdf(x), normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
}
MAGNITUDES = np.concatenate([np.linspace(0, 20, 2001), np.linspace(80, 110, 61), np.logspace(-30, 30, 241)])
WIDTHS = [1, 3, 8, 15, 17, 33, 70]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def activated(function, x):
    module = Module([{"type": "activation", "function": function}], x.shape[1:])
    y = module.forward(x)
    return y, module.input_gradients(np.ones_like(y))["data"]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations_from_tiny_to_huge(function):
    x = np.stack([MAGNITUDES, -MAGNITUDES]).astype(np.float32)
    (y, slope), (expected, expected_slope) = activated(function, x), FUNCTIONS[function](x.astype(np.float64))
    np.testing.assert_allclose(y, expected, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(slope, expected_slope, rtol=0, atol=2e-6)


def test_gelu_errs_to_neither_side():
    """Rounding averages out over a wide layer's units, but a formula's own error adds up."""
    x = np.linspace(-5, 5, 50_000, dtype=np.float32).reshape(50, 1000)
    errors = activated("gelu", x)[0] - FUNCTIONS["gelu"](x.astype(np.float64))[0]
    assert np.abs(errors.mean(axis=1)).max() < 3e-8


@pytest.mark.parametrize(("function", "x"), [("tanh", np.logspace(-30, 0, 99)), ("sigmoid", np.linspace(-80, 0, 99))])
def test_small_results_keep_their_digits(function, x):
    x = x[None].astype(np.float32)
    np.testing.assert_allclose(activated(function, x)[0], FUNCTIONS[function](x.astype(np.float64))[0], rtol=1e-6)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_nan_goes_through_an_activation(function):
    x = np.where(np.eye(19), np.nan, 0.5).astype(np.float32)
    assert np.array_equal(np.isnan(activated(function, x)[0]), np.isnan(x))


@pytest.mark.parametrize(
    ("function", "limits"), [("sigmoid", [0, 1]), ("tanh", [-1, 1]), ("relu", [0, np.inf]), ("softplus", [0, np.inf])]
)
def test_activations_at_infinity(function, limits):
    np.testing.assert_allclose(activated(function, np.float32([[-np.inf, np.inf]]))[0], [limits], rtol=0, atol=1e-30)


def test_softmax_of_extreme_scores():
    x = np.float32([[1e30, 0, -1e30], [-1e4, -1e4, -2e4], [-np.inf, 3, 3], [0, np.nan, 1]])
    expected = [[1, 0, 0], [0.5, 0.5, 0], [0, 0.5, 0.5], [np.nan] * 3]
    np.testing.assert_allclose(activated("softmax", x)[0], expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    "layer",
    [
        {"type": "activation", "function": "softmax"},
        {"type": "activation", "function": "silu"},
        {"type": "layer_norm", "epsilon": 0.01},
        {"type": "dropout", "rate": 0.3},
        {"type": "scale"},
        {"type": "scale", "per_feature": True},
    ],
    ids=str,
)
def test_layers_along_features(layer, width):
    check_network([layer], normal(7, width), threads=3)
    check_network([layer], normal(3, width, 2, 3), threads=2)
    check_network([layer], normal(3, 5, width), [5, 1, 3])


@pytest.mark.parametrize("train_mode", [True, False])
@pytest.mark.parametrize("width", WIDTHS)
def test_batch_norm(width, train_mode):
    check_network(["batch_norm"], normal(7, width), threads=3, train_mode=train_mode)
    check_network(["batch_norm"], normal(2, width, 17, 19), threads=1 + width % 2, train_mode=train_mode)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_running_statistics_span_the_threads(threads):
    x = normal(5, 19, 3, 2) + 2
    module = Module([{"type": "batch_norm", "name": "norm", "momentum": 0.75}], x.shape[1:], threads=threads)
    module.forward(x, train_mode=True)
    assert_close(module.state_dict()["norm.running_mean"], x.mean((0, 2, 3)) / 4)
    assert_close(module.state_dict()["norm.running_var"], 0.75 + x.var((0, 2, 3)) / 4)


@pytest.mark.parametrize(("layer", "axis"), [("batch_norm", 0), ("layer_norm", 1)])
def test_a_large_mean_does_not_swamp_the_variance(layer, axis):
    x = normal(300, 300) + 1000
    exact = x.astype(np.float64)
    expected = (exact - exact.mean(axis, keepdims=True)) / np.sqrt(exact.var(axis, keepdims=True) + 1e-5)
    y = Module([layer], (300,), threads=2).forward(x, train_mode=True)
    np.testing.assert_allclose(y, expected, rtol=0, atol=4 * np.spacing(np.float32(1000)))


@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 0.95])
def test_dropout_masks_are_fair_and_independent(rate):
    module, ones = Module([{"type": "dropout", "rate": rate}], (501,)), np.ones((200, 501), np.float32)
    first, second = (module.forward(ones, train_mode=True) for _ in range(2))
    np.testing.assert_allclose(first[first != 0], 1 / (1 - rate), rtol=1e-6)
    dropped = first == 0
    assert dropped.mean() == pytest.approx(rate, abs=0.007)
    for other in (second == 0, np.roll(dropped, 1, 0), np.roll(dropped, 1, 1)):
        assert (dropped & other).mean() == pytest.approx(rate**2, abs=0.007)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("join", ["add", "multiply", "concat"])
def test_joins_and_forks(join, width):
    layers = [{"type": "scale", "name": "a", "per_feature": True}, {"type": join, "inputs": ["a", "data", "a"]}]
    check_network(layers, normal(3, width, 2, 3), threads=2)
    check_network(layers, normal(3, 4, width), [2, 4, 1])


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 2), (8, 4, 4), (17, 3, 6), (2, 33, 9)])
def test_moving_values(shape):
    x = normal(3, *shape)
    for layer, expected in [
        ("flatten", x.reshape(3, -1)),
        ({"type": "reshape", "shape": shape[::-1]}, x.reshape(3, *shape[::-1])),
        *(
            ({"type": "transpose", "axes": axes}, x.transpose(0, *np.add(axes, 1)))
            for axes in ([1, 0, 2], [0, 2, 1], [2, 0, 1], [1, 2, 0], [2, 1, 0])
        ),
    ]:
        assert np.array_equal(check_network([layer], x, threads=2).forward(x), expected)
