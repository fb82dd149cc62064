"""Recurrent cells and embeddings."""

import numpy as np
import pytest
from plain_networks import check_network, quarters, total_gradient

from trainctl import Module

CELLS = [{"type": "lstm"}, {"type": "gru"}, {"type": "rnn"}, {"type": "rnn", "activation": "relu"}]


def sequences(lengths, features):
    return np.random.default_rng(features).normal(size=(len(lengths), max(lengths), features)).astype(np.float32)


@pytest.mark.parametrize("cell", CELLS, ids=str)
@pytest.mark.parametrize(
    ("hidden", "features", "lengths", "threads"),
    [
        (1, 1, [1], 1),
        (7, 3, [2, 5, 1, 5], 3),
        (16, 17, [3] * 7, 1),
        (33, 8, [1, 2, 3] * 7, 1),
        (128, 64, [4, 2, 3, 1, 1], 2),
        (261, 5, [2, 3], 1),
    ],
)
def test_cells(cell, hidden, features, lengths, threads):
    check_network([cell | {"hidden_size": hidden}], sequences(lengths, features), lengths, threads=threads)


@pytest.mark.parametrize("cell", CELLS[:2], ids=str)
def test_more_steps_than_one_block(cell):
    check_network([cell | {"hidden_size": 5}], sequences([261, 9], 3), [261, 9])


@pytest.mark.parametrize("cell", CELLS[:3], ids=str)
def test_stacked_bidirectional_cells_from_a_given_state(cell):
    layers = [cell | {"name": "cell", "hidden_size": 9, "num_layers": 2, "bidirectional": True, "dropout": 0.3}]
    state = tuple(quarters(np.random.default_rng(0), (2 if cell["type"] == "lstm" else 1, 4, 3, 9)))
    check_network([*layers, "last_step"], sequences([2, 3, 1], 4), [2, 3, 1], threads=2, initial_state={"cell": state})


@pytest.mark.parametrize("cell", CELLS[:3], ids=str)
def test_saturated_gates_stay_finite(cell):
    module = Module([cell | {"hidden_size": 9}], (None, 4))
    y = module.forward(sequences([6, 6], 4) * 1e6)
    module.backward(np.ones_like(y))
    assert np.abs(y).max() <= 1
    assert all(np.isfinite(parameter.grad).all() for parameter in module.parameters.values())


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("rows", "width", "count", "threads"),
    [(1, 1, 5, 2), (10, 100, 3, 3), (7, 17, 200, 3), (5000, 8, 300, 1), (4096, 33, 64, 2), (65536, 3, 40, 1)],
)
def test_rows_are_read_and_summed_exactly(rows, width, count, threads, sparse):
    random = np.random.default_rng(rows)
    layer = {"type": "embedding", "input_dim": rows, "output_dim": width, "sparse_grad": sparse}
    module = Module([layer], (None,), threads=threads)
    module.bind("add")
    (table,) = module.parameters.values()
    expected, touched = np.zeros(table.shape), set()
    for stride in (1, 1024, 1):  # ids a power of two apart collide in a weak hash; the set grows between passes
        ids, lengths = random.integers(0, rows, (count, 6)) * stride % rows, random.integers(1, 7, count)
        ids[0, 0] = rows - 1
        real, dy = np.arange(6) < lengths[:, None], quarters(random, (count, 6, width))
        assert np.array_equal(module.forward(ids, lengths), table.data[ids] * real[..., None])
        module.backward(dy)
        np.add.at(expected, ids[real], dy[real])
        touched.update(ids[real].tolist())
    assert np.array_equal(total_gradient(table), expected)
    assert not sparse or table.grad.indices.tolist() == sorted(touched)
