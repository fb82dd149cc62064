"""An update depends on the examples in its window alone: not on micro-batches, threads, contexts or rewrites."""

import numpy as np
import pytest
from random_networks import pick, random_problem
from safetensors.numpy import load_file

import trainctl
from trainctl.backend.switches import switched

WINDOW = 12


def write_problem(seed, batch_norm=False):
    random = np.random.default_rng(seed)
    problem = random_problem(random, int(random.integers(25, 48)), batch_norm)
    lengths = {} if problem.lengths is None else {"lengths": problem.lengths}
    np.savez("data.npz", x=problem.x, y=problem.y, **lengths)
    # With a large epsilon, Adam does not magnify the rounding in a gradient that is truly zero.
    adam = {"type": "adam", "learning_rate": 0.02, "epsilon": 0.01}
    optimizer = pick(random, adam, {"type": "sgd", "learning_rate": 0.05, "momentum": 0.8})
    return {
        "seed": seed,
        "data": {"source": "npz", "train": "data.npz"} | (pick(random, {}, {"buckets": "auto"}) if lengths else {}),
        "network": problem.layers,
        "loss": problem.loss,
        "optimizer": optimizer | {"wd": 0.01} | pick(random, {}, {"clip_global_norm": 0.5}),
    }


def trained(config, batch_size=WINDOW, threads=1, contexts=1, window=WINDOW):
    train = {"epochs": 2, "batch_size": batch_size, "accumulation_steps": window // batch_size, "threads": threads}
    sections = {"train": train | {"shuffle": True, "checkpoint_every": 0}, "kvstore": {"contexts": contexts}}
    tensors = load_file(trainctl.train(config | sections).run / "model.safetensors")
    return np.concatenate([tensors[name] for name in sorted(tensors)], axis=None)


def check_every_cut(seed):
    config, random = write_problem(seed), np.random.default_rng(seed)
    whole = trained(config)
    for batch_size, threads in zip(random.permutation([1, 2, 3, 4, 6, 12]).tolist(), [1, 2, 5], strict=False):
        cut = trained(config, batch_size, threads, contexts=pick(random, 1, 1, 3))
        np.testing.assert_allclose(cut, whole, rtol=0, atol=1e-5)
    with switched(sharing="operations", poison=seed % 2 == 1):
        divided = trained(config, pick(random, 1, 4, 12), pick(random, 2, 3, 4), contexts=pick(random, 1, 2))
    np.testing.assert_allclose(divided, whole, rtol=0, atol=1e-5)
    with switched(rewrites_off=frozenset(["all"]), poison=seed % 2 == 0):
        np.testing.assert_allclose(trained(config, 4, 2), whole, rtol=0, atol=1e-5)
    assert abs(trained(config, 11, window=11) - whole).max() > 1e-4  # another window does show


@pytest.mark.parametrize("seed", range(12))
def test_every_cut_gives_the_same_weights(seed):
    check_every_cut(seed)


@pytest.mark.parametrize("seed", range(100, 105))
def test_batch_norm_is_the_same_on_any_threads(seed):
    config = write_problem(seed, batch_norm=True)
    alone, several = trained(config, 6), trained(config, 6, threads=3)
    np.testing.assert_allclose(several, alone, rtol=0, atol=1e-5)
    assert np.array_equal(trained(config, 6, threads=3), several)
    with switched(sharing="operations"):
        divided = trained(config, 6, threads=4, contexts=2)
        assert np.array_equal(trained(config, 6, threads=4, contexts=2), divided)
    np.testing.assert_allclose(divided, alone, rtol=0, atol=1e-5)
