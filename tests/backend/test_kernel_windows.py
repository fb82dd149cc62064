"""Convolutions and pooling."""

import numpy as np
import pytest
from plain_networks import check_network, quarters

from trainctl import Module

CONVOLUTIONS = [
    ((2, 1, 28, 28), {"channels": 20, "kernel": 5}),
    ((3, 20, 12, 12), {"channels": 50, "kernel": 5}),
    ((2, 1, 28, 28), {"channels": 6, "kernel": 5, "padding": 2}),
    ((3, 6, 14, 14), {"channels": 16, "kernel": 5}),
    ((3, 16, 9, 9), {"channels": 32, "kernel": 3, "padding": 1}),
    ((1, 1, 1, 1), {"channels": 1, "kernel": 1}),
    ((5, 3, 4, 5), {"channels": 7, "kernel": [4, 5]}),
    ((4, 17, 5, 3), {"channels": 33, "kernel": 1}),
    ((2, 33, 4, 4), {"channels": 260, "kernel": 3, "padding": "same"}),
    ((3, 270, 3, 4), {"channels": 9, "kernel": 2, "padding": "same"}),
    ((4, 2, 11, 10), {"channels": 8, "kernel": 2, "stride": 3}),
    ((3, 5, 2, 3), {"channels": 15, "kernel": 2, "padding": [3, 4]}),
    ((3, 3, 13, 11), {"channels": 17, "kernel": [3, 2], "stride": [1, 2], "dilation": [2, 3], "padding": [2, 0]}),
    ((4, 12, 7, 6), {"channels": 27, "kernel": 3, "groups": 3, "padding": 1}),
    ((3, 4, 6, 6), {"channels": 8, "kernel": 3, "groups": 4, "stride": 2}),
    *(((3, n, 7, 9), {"channels": n, "groups": n, "kernel": 3, "padding": 1}) for n in (2, 8, 17, 70)),
    ((4, 35, 9, 8), {"channels": 35, "groups": 35, "kernel": [2, 3], "stride": 2, "dilation": 2}),
]


@pytest.mark.parametrize("case", range(len(CONVOLUTIONS)))
def test_conv2d(case):
    shape, settings = CONVOLUTIONS[case]
    x = quarters(np.random.default_rng(case), shape)
    check_network([{"type": "conv2d", "activation": "relu", **settings}], x, threads=1 + case % 3, exact=True)
    check_network([{"type": "conv2d", "use_bias": False, **settings}], x, threads=1 + (case + 1) % 3, exact=True)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("features", "settings"),
    [
        (1, {"channels": 1, "kernel": 1}),
        (9, {"channels": 33, "kernel": 4, "padding": "same"}),
        (70, {"channels": 17, "kernel": 5, "padding": 2, "stride": 3}),
        (6, {"channels": 4, "kernel": 3, "padding": 4, "dilation": 3, "groups": 2}),
        (19, {"channels": 19, "kernel": 3, "padding": 1, "groups": 19}),
    ],
)
def test_conv1d(features, settings, threads):
    x = quarters(np.random.default_rng(0), (5, 101, features))
    layers = [{"type": "conv1d", "activation": "relu", **settings}]
    check_network(layers, x, [1, 101, 2, 96, 7], threads=threads, exact=True)


@pytest.mark.parametrize("reduction", ["max", "avg"])
@pytest.mark.parametrize("channels", [1, 6, 8, 20, 33])
def test_pooling(reduction, channels):
    random = np.random.default_rng(channels)
    # Below zero, so that padding would win a maximum.
    images, sequences = (random.uniform(-9, -1, shape) for shape in ((4, channels, 7, 8), (4, 9, channels)))
    images, sequences, lengths = images.astype(np.float32), sequences.astype(np.float32), [9, 3, 4, 8]
    windows = [{"size": 2}, {"size": 3, "stride": 1, "padding": 2}, {"size": 2, "stride": 3}, {"size": 1}]
    windows += [{"size": 2, "ceil_mode": True}, {"size": 4, "stride": 3, "padding": 1, "ceil_mode": True}]
    if reduction == "avg":
        windows += [window | {"count_include_pad": False} for window in (windows[1], windows[-1])]
    for number, window in enumerate(windows):
        check_network([{"type": f"{reduction}_pool2d", **window}], images, threads=1 + number % 3)
        check_network([{"type": f"{reduction}_pool1d", **window}], sequences, lengths, threads=3 - number % 3)
    check_network([{"type": f"{reduction}_pool2d", "size": [7, 3], "stride": [1, 2], "padding": [0, 1]}], images)
    check_network([{"type": f"{reduction}_pool2d", "size": 2, "ceil_mode": True}], images.transpose(0, 1, 3, 2))
    check_network([f"global_{reduction}_pool"], images, threads=2)
    check_network([f"global_{reduction}_pool"], sequences, [1, 9, 2, 5], threads=3)


@pytest.mark.parametrize("pooling", [{"type": "max_pool2d", "size": 2}, {"type": "avg_pool2d", "size": 2}])
def test_convolutions_and_pooling_in_a_row(pooling):
    layers = [
        {"type": "conv2d", "channels": 6, "kernel": 3, "activation": "tanh"},
        pooling,
        {"type": "conv2d", "channels": 18, "kernel": 3, "activation": "tanh"},
        pooling,
        {"type": "dense", "units": 10},
    ]
    check_network(layers, np.random.default_rng(0).normal(size=(3, 1, 15, 14)).astype(np.float32), threads=2)


@pytest.mark.parametrize("value", [0, -1, -np.inf])
@pytest.mark.parametrize(("layer", "every"), [({"type": "max_pool2d", "size": 2}, 2), ("global_max_pool", 4)])
def test_a_tie_goes_to_the_first(layer, every, value):
    module = Module([layer], (19, 4, 4))
    y = module.forward(np.full((2, 19, 4, 4), value, np.float32))
    expected = np.zeros((2, 19, 4, 4))
    expected[:, :, ::every, ::every] = 1
    assert (y == value).all()
    assert np.array_equal(module.input_gradients(np.ones_like(y))["data"], expected)


@pytest.mark.parametrize("layer", [{"type": "max_pool2d", "size": 2}, "global_max_pool"])
def test_a_maximum_keeps_nan(layer):
    x = np.ones((4, 9, 2, 2), np.float32)
    x.reshape(4, 9, 4)[range(4), 8, range(4)] = np.nan
    np.testing.assert_array_equal(Module([layer], (9, 2, 2)).forward(x).reshape(4, 9), x.max((2, 3)))
