"""Settings under which a network's outputs, or init_from's tensors, would mean something else than they seem to."""

import numpy as np
import pytest
from small_runs import classifier, tagger
from trained_runs import fruit, write_csv

import trainctl
from trainctl.runs import setup

UNTRAINED = ["train.epochs=0"]
X = np.random.default_rng(5).normal(size=(9, 6)).astype(np.float32)


def dense(activation=None, units="auto", **more):
    return {"type": "dense", "units": units, "activation": activation, **more}


def table(target, loss, network, **data):
    data |= {"source": "table", "train": str(write_csv("fruit.csv", fruit(30))), "target": target, "features": "weight"}
    return {"data": data, "network": network, "loss": loss, "optimizer": "sgd", "train": {"epochs": 0, "threads": 1}}


@pytest.mark.parametrize(
    ("target", "loss", "network", "advice"),
    [
        ("kind", "softmax_cross_entropy", [dense("softmax")], "ends in softmax, but .* raw scores"),
        ("kind", "softmax_cross_entropy", [dense("tanh"), {"type": "dropout", "rate": 0.1}], "ends in tanh"),
        ("ripe", "sigmoid_cross_entropy", [dense(), {"type": "activation", "function": "sigmoid"}], "ends in sigmoid"),
        ("ripe", "sigmoid_cross_entropy", [{"type": "block", "layers": [dense("relu", 1)]}], "ends in relu"),
        ("price", "mse", [dense("relu")], "data.standardize_target"),
    ],
)
def test_a_last_activation_that_the_loss_cannot_work_with(target, loss, network, advice):
    with pytest.raises(trainctl.TrainctlError, match=advice):
        trainctl.train(table(target, loss, network))


def test_last_activations_that_do_no_harm():
    for config in (
        table("kind", "softmax_cross_entropy", [dense("softmax", 4), dense("relu")]),
        table("price", "mse", [dense("softplus")], standardize_target=False),
    ):
        assert trainctl.train(config).status == "finished"


def test_a_run_that_began_with_a_softmax_still_resumes(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(setup, "check_output_range", lambda *_: None)
        trainctl.train(table("kind", "softmax_cross_entropy", [dense("softmax")]), "run")
    assert trainctl.train(out="run", resume=True, overrides=["train.epochs=1"]).record["epoch"] == 1


@pytest.mark.parametrize(
    "changes", [["params.0.lora.alpha=1"], ["params.0.lora.alpha=null"], ["params=[]", "init_from.match=*[st]"]]
)
def test_adapters_keep_their_effect_under_another_alpha_or_without_their_rule(changes):
    config = classifier(params=[{"match": "*.weight", "lora": {"rank": 2, "alpha": 8}}])
    trainctl.train(config, "base")
    trainctl.train(config | {"init_from": {"path": "base"}}, "run", [*UNTRAINED, *changes])
    before, after = (trainctl.load(run).predict(X).outputs for run in ("base", "run"))
    np.testing.assert_allclose(after, before, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("network.mix.heads=4", "mix has heads: 4"),
        ("network.mix.rotary=100", "mix has rotary"),
        ("network.mix.causal=true", "mix has causal"),
        ("network.hidden.activation=relu", "hidden has activation: relu"),
        ("network.both.inputs=[mix, hidden]", "both has inputs"),
        ("network.shift.factor=3", "shift has factor"),
    ],
)
def test_tensors_are_not_loaded_into_layers_that_compute_something_else(change, named):
    config = tagger(train={"epochs": 0})
    config["network"] = [
        {"type": "embedding", "input_dim": 50, "output_dim": 8},
        {"type": "attention", "name": "mix", "heads": 2},
        dense("tanh", 8, name="hidden"),
        {"type": "concat", "name": "both", "inputs": ["hidden", "mix"]},
        {"type": "rescale", "name": "shift", "factor": 2},
        dense(units=4),
    ]
    trainctl.train(config, "base")
    config["init_from"] = {"path": "base"}
    with pytest.raises(trainctl.TrainctlError, match=rf"{named}.*init_from.allow_changes"):
        trainctl.train(config, "run", [change])
    assert trainctl.train(config, "run", [change, "init_from.allow_changes=true"]).status == "finished"


def test_dropout_and_whatever_follows_the_loaded_tensors_may_change():
    trainctl.train(classifier(), "base", UNTRAINED)
    hidden, _, out = classifier()["network"]
    for network, match in (([hidden, out], None), ([hidden | {"activation": "relu"}, "layer_norm", out], "hidden.*")):
        config = classifier(network=network, init_from={"path": "base", "match": match})
        assert trainctl.train(config, None, UNTRAINED).status == "finished"
