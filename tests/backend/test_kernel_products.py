"""Inputs in quarters make every sum exact, so the products must equal NumPy's to the bit."""

import itertools

import numpy as np
import pytest
from compiled import names, noting_programs
from plain_networks import check_network, quarters

from trainctl import Module
from trainctl.backend.switches import switched

AROUND_TILES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 17, 18, 19, 25]
AROUND_VECTORS = [1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 63, 64, 65, 127, 129]


def check_dense(module, x, random):
    """The forward product, and both backward ones, whose operands are transposed."""
    weight, bias = module.parameters["fc.weight"], module.parameters.get("fc.bias")
    for parameter in module.parameters.values():
        parameter.data = quarters(random, parameter.shape)
        parameter.grad[...] = 3
    dy = quarters(random, (len(x), weight.shape[0]))
    y = module.forward(x)
    module.backward(dy)

    w, x = weight.data.astype(np.float64), x.astype(np.float64)
    expected = x @ w.T + (bias.data if bias else 0)
    if module.network.layers[0].activation == "relu":
        expected, dy = np.maximum(expected, 0), dy * (expected > 0)
    assert np.array_equal(y, expected)
    assert np.array_equal(weight.grad, 3 + dy.T @ x)
    assert np.array_equal(module.input_grads["data"], dy @ w)
    assert bias is None or np.array_equal(bias.grad, 3 + dy.sum(0))


def dense(width, units, threads=1, **settings):
    module = Module([{"type": "dense", "name": "fc", "units": units, **settings}], (width,), threads=threads, init=None)
    module.bind("add", inputs_need_grad=True)
    return module


@pytest.mark.parametrize("units", AROUND_VECTORS)
def test_edges_of_tiles_and_vectors(units):
    random = np.random.default_rng(units)
    for rows, width in zip(AROUND_TILES, random.permutation(AROUND_VECTORS).tolist(), strict=False):
        module = dense(width, units, activation=[None, "relu"][width % 2], use_bias=rows % 3 > 0)
        check_dense(module, quarters(random, (rows, width)), random)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(
    ("rows", "width", "units"),
    [(20, 784, 128), (7, 257, 257), (19, 513, 300), (531, 40, 70), (1030, 9, 3), (260, 270, 530), (2, 1100, 129)],
)
def test_products_beyond_one_block(rows, width, units, threads):
    random = np.random.default_rng(rows)
    check_dense(dense(width, units, threads, activation="relu"), quarters(random, (rows, width)), random)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(
    ("width", "units"), [(1, 32), (63, 33), (64, 64), (65, 100), (784, 128), (130, 203), (700, 260)]
)
def test_skipping_zeros_changes_nothing(width, units, threads):
    """One module sees every density in turn, so each batch's own data must choose the product."""
    random = np.random.default_rng(width)
    module = dense(width, units, threads, activation="relu", use_bias=units % 3 > 0)
    for rows, density in itertools.product([1, 3, 21], [0.05, 1, 0, 0.11, 0.3, 0.37, 0.005]):
        x = quarters(random, (rows, width)) * (random.random((rows, width)) < density)
        x[rows // 2] *= rows == 1  # a row of zeros
        check_dense(module, x, random)


@pytest.mark.parametrize(("threads", "sharing"), [(1, "examples"), (3, "operations")])
@pytest.mark.parametrize(
    ("rows", "width", "units"), [(96, 128, 128), (101, 1031, 250), (1027, 127, 383), (99, 380, 1090), (97, 130, 158)]
)
def test_each_row_of_a_large_product_skips_its_own_zeros(rows, width, units, threads, sharing):
    random = np.random.default_rng(rows)
    module = dense(width, units, threads, activation="relu", use_bias=rows % 2 > 0)
    with switched(sharing=sharing), noting_programs() as programs:
        for density in (0.5, 1):
            x = quarters(random, (rows, width)) * (random.random((rows, width)) < density)
            x[rows // 2], x[3, :64] = 0, 1
            check_dense(module, x, random)
    assert "SparseInputGradient" in names(programs)


@pytest.mark.parametrize("sharing", ["examples", "operations"])
@pytest.mark.parametrize(("width", "units"), [(1, 1), (3, 70), (4, 16), (131, 35), (1030, 259)])
def test_one_row(width, units, sharing):
    random = np.random.default_rng(width)
    table = {"type": "embedding", "name": "table", "input_dim": units, "output_dim": width}
    tied = Module([table, {"type": "dense", "units": units, "share": "table"}], (1,), threads=3)
    weight = tied.parameters["table.weight"].data = quarters(random, (units, width))
    with switched(sharing=sharing):
        check_dense(dense(width, units, 3, activation="relu"), quarters(random, (1, width)), random)
        assert np.array_equal(tied.forward(np.array([[units - 1]]))[0, 0], weight @ weight[-1])


@pytest.mark.parametrize(("threads", "sharing"), [(1, "examples"), (3, "operations")])
@pytest.mark.parametrize(("width", "units", "activation"), [(2053, 64, None), (449, 320, "relu"), (63, 2112, None)])
def test_a_few_rows_read_large_weights_in_bands(width, units, activation, threads, sharing):
    random = np.random.default_rng(width)
    module = dense(width, units, threads, activation=activation, use_bias=units < 1000)
    with switched(sharing=sharing, rewrites_off=frozenset({"skip_zeros"})), noting_programs() as programs:
        for rows in (2, 5, 6, 7, 8, 13, 17, 64):
            check_dense(module, quarters(random, (rows, width)), random)
    assert "FewRowsProduct" in names(programs)


def test_one_full_row_among_empty_ones():
    random = np.random.default_rng(0)
    for place in (0, 11, 23):
        x = np.zeros((24, 200), np.float32)
        x[place] = 1
        check_dense(dense(200, 70), x, random)


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("others", [0, 1])
@pytest.mark.parametrize("units", [5, 64, 70])
def test_nan_reaches_its_own_row_alone(units, others, activation):
    module = dense(90, units, activation=activation)
    module.parameters["fc.weight"].data = 1
    x = np.full((13, 90), others, np.float32)
    x[7, 89] = np.nan
    expected = np.repeat(x.sum(1, keepdims=True), units, axis=1)
    np.testing.assert_array_equal(module.forward(x), expected)


@pytest.mark.parametrize(("ids", "width"), [(7, 5), (70, 33), (300, 17)])
def test_a_table_that_a_dense_layer_shares(ids, width):
    layers = [
        {"type": "embedding", "name": "table", "input_dim": ids, "output_dim": width},
        {"type": "dense", "units": ids, "share": "table"},
    ]
    check_network(layers, np.random.default_rng(0).integers(0, ids, (5, 9)), [9, 1, 4, 8, 2], threads=2)


@pytest.mark.parametrize("kind", [np.uint8, np.int16, np.float64])
def test_inputs_are_read_in_their_own_type(kind):
    random = np.random.default_rng(0)
    x = random.integers(0, 256, (9, 67)) * (random.random((9, 67)) < 0.2)
    check_dense(dense(67, 40), x.astype(kind), random)
