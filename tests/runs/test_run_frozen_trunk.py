"""A frozen trunk runs once, and the run is that of the whole network in every epoch."""

import shutil

import numpy as np
import pytest
from small_runs import assert_same_bits, largest_difference, records, result

import trainctl
from trainctl.runs.observer import Observer

COUNT = 37
TRUNK = [
    {"type": "conv2d", "name": "trunk_a", "channels": 24, "kernel": 5, "padding": "same", "activation": "relu"},
    {"type": "batch_norm", "name": "trunk_b"},
    {"type": "conv2d", "name": "trunk_c", "channels": 16, "kernel": 3, "stride": 2},
    {"type": "global_avg_pool", "name": "mean"},
]
HEAD = [{"type": "dropout", "name": "thinned", "rate": 0.2}, {"type": "dense", "name": "out", "units": "auto"}]
IDLE_DROPOUT = {"type": "dropout", "name": "idle", "rate": 0}  # which keeps what follows it in every epoch


@pytest.fixture
def passes(monkeypatch):
    """How many examples each pass of a trunk went through."""
    found = []
    monkeypatch.setattr(Observer, "running_trunk", lambda self, done, total: found.extend([total] * (done == total)))
    return found


def config(network=(*TRUNK, *HEAD), rules=({"match": "trunk_*", "grad_req": "null"},), **data):
    random = np.random.default_rng(0)
    y = np.arange(COUNT) % 3
    np.savez("data.npz", x=random.normal(y[:, None, None, None], 1, (COUNT, 3, 24, 24)).astype(np.float32), y=y)
    return {
        "data": {"source": "npz", "train": "data.npz", "test": "data.npz"} | (data or {"validation": 0.2}),
        "network": list(network),
        "loss": "softmax_cross_entropy",
        "params": list(rules),
        "optimizer": {"type": "sgd", "learning_rate": 0.1},
        "train": {"epochs": 3, "batch_size": 7, "threads": 1},
    }


TWO_ENDS = [
    *TRUNK,
    {"type": "max_pool2d", "name": "corners", "inputs": ["trunk_c"], "size": 5},
    {"type": "dense", "name": "other", "units": 4},
    {"type": "dense", "name": "own", "inputs": ["mean"], "units": 4},
    {"type": "concat", "inputs": ["other", "own"]},
    *HEAD,
]


@pytest.mark.parametrize(
    ("network", "data", "wanted"), [([*TRUNK, *HEAD], {}, 1), (TWO_ENDS, {}, 1), ([*TRUNK, *HEAD], {"folds": 2}, 2)]
)
def test_it_runs_once_and_the_model_is_the_same(passes, network, data, wanted):
    trainctl.train(config([IDLE_DROPOUT, *network], **data), "always")
    assert not passes
    trainctl.train(config(network, **data), "once")
    assert passes == [COUNT] * wanted  # each fold draws a trunk of its own
    assert largest_difference("once", "always") < 1e-6
    for ours, theirs in zip([*records("once"), result("once")], [*records("always"), result("always")], strict=True):
        losses = [key for key in theirs if key.endswith("loss")]
        assert [ours[key] for key in losses] == pytest.approx([theirs[key] for key in losses], rel=1e-5)
    assert trainctl.load("once").predict(np.ones((2, 3, 24, 24), np.float32)).outputs.shape == (2, 3)


def test_folds_share_a_trunk_that_they_all_load(passes):
    trainctl.train(config(), "first", ["train.epochs=0", "data.validation=null"])
    shutil.copy("first/model.safetensors", ".")
    trainctl.train(config(folds=3) | {"init_from": "model.safetensors"}, "folds")
    assert passes == [COUNT]


def test_a_resumed_run_ends_with_the_same_bits(passes):
    trainctl.train(config(), "unbroken")
    trainctl.train(config(), "run", ["train.max_updates=7"])
    trainctl.train(out="run", overrides=["train.max_updates=null"], resume=True)
    assert passes == [COUNT] * 3
    assert_same_bits("run", "unbroken")


@pytest.mark.parametrize(
    ("first", "rule"),
    [
        ([{"type": "random_flip"}], {"match": "trunk_*"}),
        ([], {"match": "trunk_*", "until_epoch": 2}),
        ([], {"match": "trunk_[ac].*"}),
    ],
    ids=["augmented", "thawed later", "batch statistics"],
)
def test_a_trunk_whose_values_change_runs_every_time(passes, first, rule):
    trainctl.train(config([*first, *TRUNK, *HEAD], [rule | {"grad_req": "null"}]), "run", ["train.max_updates=1"])
    assert not passes
