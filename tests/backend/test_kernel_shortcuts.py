"""The plans that are chosen for speed: dense layers split by inputs, and gradients that skip what pooling zeroed."""

import numpy as np
import pytest
from plain_networks import check_network, total_gradient

from trainctl import Module
from trainctl.backend.runtime.steps import Steps


@pytest.fixture
def called(monkeypatch):
    """The kernels that were planned, so that no test here passes by taking the ordinary path."""
    names, call = set(), Steps.call

    def noting(steps, kernel, *arguments):
        names.add(kernel if isinstance(kernel, str) else kernel.name)
        call(steps, kernel, *arguments)

    monkeypatch.setattr(Steps, "call", noting)
    return names


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def dense(units, **settings):
    return {"type": "dense", "units": units, "activation": "tanh", **settings}


@pytest.mark.parametrize("density", [1, 0.1])
@pytest.mark.parametrize(("rows", "threads"), [(2, 2), (7, 2), (7, 3), (11, 5)])
def test_dense_layers_split_by_inputs(called, rows, threads, density):
    x = normal(rows, 301) * (np.random.default_rng(0).random((rows, 301)) < density)
    check_network([dense(131), dense(129, use_bias=False), dense(3)], x, threads=threads)
    assert "sharing.join_columns" in called


def test_a_split_layer_on_ragged_steps_and_a_fork(called):
    layers = [dense(140, name="a"), dense(140, name="b"), {"type": "add", "inputs": ["a", "b"]}]
    check_network(layers, normal(4, 5, 150), [5, 1, 1, 2], threads=3)
    assert "sharing.collect" in called


def test_a_shared_weight_is_not_split(called):
    check_network([dense(140, name="a"), dense(140, share="a")], normal(6, 140), threads=2)
    assert "sharing.add_parts" not in called


def test_each_context_splits_its_own_share(called):
    x, dy = normal(9, 300), normal(9, 70)
    results = []
    for contexts, threads in ((1, 1), (2, 4)):
        module = Module([dense(70, name="fc")], (300,), contexts=contexts, threads=threads)
        module.bind()
        for rows in (9, 5):  # the second batch leaves the lanes less than full
            y = module.forward(x[:rows], train_mode=True)
            module.backward(dy[:rows])
        results.append(np.concatenate([y, total_gradient(module.parameters["fc.weight"])], axis=None))
    np.testing.assert_allclose(*results, atol=1e-5)
    assert "sharing.add_parts" in called


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "sigmoid"])
@pytest.mark.parametrize(
    ("shape", "convolution", "pooling"),
    [
        ((3, 1, 28, 28), {"channels": 6, "kernel": 5}, {"size": 2}),
        ((5, 6, 9, 11), {"channels": 17, "kernel": 3, "padding": 1, "use_bias": False}, {"size": 2}),
        ((2, 19, 12, 10), {"channels": 3, "kernel": [2, 3], "dilation": 2}, {"size": 3, "stride": 2}),
        ((2, 2, 17, 3), {"channels": 1, "kernel": [3, 1], "stride": [2, 1]}, {"size": 3, "padding": 1}),
    ],
)
def test_a_convolution_goes_back_from_the_winners(called, shape, convolution, pooling, activation):
    layers = [{"type": "conv2d", "activation": activation, **convolution}, {"type": "max_pool2d", **pooling}]
    check_network(layers, normal(*shape), threads=2)
    assert "winners.convolve_back" in called


def test_winners_over_ragged_steps(called):
    layers = [{"type": "conv1d", "channels": 9, "kernel": 3, "activation": "tanh"}, "global_max_pool"]
    check_network(layers, normal(4, 12, 21), [12, 3, 7, 9], threads=2)
    assert "winners.convolve_back" in called


@pytest.mark.parametrize("settings", [{"activation": "gelu"}, {"groups": 2}])
def test_winners_are_written_out_for_a_layer_that_needs_every_row(called, settings):
    layers = [{"type": "conv2d", "channels": 6, "kernel": 3, **settings}, {"type": "max_pool2d", "size": 2}]
    check_network(layers, normal(2, 4, 8, 8))
    assert "winners.spread" in called


def test_a_value_that_is_pooled_and_read_again_gets_both_gradients():
    layers = [
        {"type": "conv2d", "name": "c", "channels": 5, "kernel": 3, "activation": "tanh"},
        {"type": "global_avg_pool", "name": "mean"},
        {"type": "global_max_pool", "name": "most", "inputs": ["c"]},
        {"type": "concat", "inputs": ["mean", "most"]},
    ]
    check_network(layers, normal(3, 2, 7, 7))


@pytest.mark.parametrize("shape", [(5, 1, 17, 19), (5, 3, 10, 11)])
def test_a_split_first_layer_reads_images_in_their_own_order(called, shape):
    check_network([dense(67)], normal(*shape), threads=3)
    assert ("batches.gather_columns" if shape[1] == 1 else "sharing.collect") in called
