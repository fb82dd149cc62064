import numpy as np
import pytest

from trainctl import Module, Parameter

FAN_IN, FAN_OUT = 20 * 9, 60 * 9


@pytest.mark.parametrize(
    ("init", "deviation", "limit"),
    [
        ("xavier", np.sqrt(2 / (FAN_IN + FAN_OUT)), np.sqrt(6 / (FAN_IN + FAN_OUT))),
        ("he", np.sqrt(2 / FAN_IN), None),
        ({"type": "normal", "sigma": 3}, 3, None),
        ({"type": "uniform", "scale": 2}, 2 / np.sqrt(3), 2),
    ],
)
def test_random_values_have_the_stated_spread(init, deviation, limit):
    tensors = Module([{"type": "conv2d", "name": "c", "channels": 60, "kernel": 3}], (20, 3, 3), init=init).state_dict()
    weights = tensors["c.weight"]
    assert weights.std() == pytest.approx(deviation, rel=0.03)
    assert abs(weights.mean()) < 0.04 * deviation
    assert abs(weights).max() == pytest.approx(limit, rel=0.002) if limit else abs(weights).max() > 3 * deviation
    assert not tensors["c.bias"].any()


@pytest.mark.parametrize("shape", [(4, 9), (9, 4), (5, 2, 3)])
def test_orthogonal(shape):
    matrix = Parameter("w", shape, init="orthogonal").data.reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 1, rtol=1e-5)


def test_init_leaves_embeddings_and_norms_their_own_defaults():
    layers = [{"type": "embedding", "input_dim": 500, "output_dim": 20}, "batch_norm", {"type": "dense", "units": 2}]
    table, *others = Module(layers, (), init={"type": "constant", "value": 7}).state_dict().values()
    assert table.std() == pytest.approx(0.1, rel=0.03)
    assert [np.unique(values).tolist() for values in others] == [[1], [0], [0], [1], [7], [0]]


def test_values_depend_on_the_seed_and_the_name_alone():
    def weights(names, seed=0):
        layers = [{"type": "dense", "name": name, "units": 3} for name in names]
        return Module(layers, (3,), seed=seed).state_dict()

    assert np.array_equal(weights("ab")["b.weight"], weights("b")["b.weight"])
    assert not np.array_equal(weights("ab")["b.weight"], weights("ab")["a.weight"])
    assert not np.array_equal(weights("b", 1)["b.weight"], weights("b")["b.weight"])
