"""Rules, initial weights, class weights, and the mistakes that are caught before training."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from sklearn.utils.class_weight import compute_class_weight
from small_runs import classifier, tensors, write_config

from trainctl.core.errors import ConfigError, DataError, StaleGradientError
from trainctl.runs.api import train
from trainctl.store.model_file import load_model

HIDDEN = {"type": "dense", "name": "hidden", "units": 6}
OUT = {"type": "dense", "name": "out", "units": 3}
FORKED = [HIDDEN, OUT | {"inputs": ["data"]}]


def initial(**sections):
    return tensors(train(classifier(train={"epochs": 0}, **sections)).run)


def test_a_rule_holds_only_in_its_epochs_and_later_rules_win_key_by_key():
    params = [
        {"match": "hidden.*", "grad_req": None, "until_epoch": 1},
        {"match": "*", "lr_mult": 0, "from_epoch": 2},
        {"match": "hidden.weight", "lr_mult": 1},
    ]
    start = initial()
    first, second = (tensors(train(classifier(params=params, train={"epochs": n})).run) for n in (1, 2))
    assert {name for name in start if (start[name] != first[name]).any()} == {"out.weight", "out.bias"}
    assert {name for name in start if (first[name] != second[name]).any()} == {"hidden.weight"}


def test_a_rules_init_changes_only_its_parameters():
    plain, ruled = initial(), initial(params=[{"match": "out.bias", "init": {"type": "constant", "value": 2}}])
    np.testing.assert_equal(ruled, plain | {"out.bias": np.full(3, 2, np.float32)})


def test_fine_tuning_takes_a_trunk_from_a_run_and_keeps_it_frozen():
    trunk = train(classifier(), "trunk").run
    config = classifier(init_from={"path": "trunk", "match": "hidden.*"}, params=[{"match": "hid*", "grad_req": None}])
    config["network"][-1] = OUT | {"name": "head", "units": 5}
    tuned = tensors(train(config).run)
    assert tuned["head.weight"].shape == (5, 9)
    for name in ("hidden.weight", "hidden.bias"):
        np.testing.assert_array_equal(tuned[name], tensors(trunk)[name])


def test_init_from_names_every_kind_of_mismatch():
    start = initial()
    del start["out.bias"]
    save_file(start | {"hidden.bias": np.zeros(2, np.float32), "other": np.zeros(1)}, "start.safetensors")
    faults = r"Missing from the file: out.bias. Extra in the file: other. .* hidden.bias \(\(2,\) there, \(9,\) here\)"
    with pytest.raises(ConfigError, match=faults):
        train(classifier(init_from="start.safetensors"))


def test_init_from_converts_other_floats_and_refuses_nan():
    start = {name: tensor.astype(np.float16) for name, tensor in initial().items()}
    save_file(start, "start.safetensors")
    np.testing.assert_equal(initial(init_from="start.safetensors"), start)
    start["out.bias"][1] = np.nan
    save_file(start, "start.safetensors")
    with pytest.raises(DataError, match=r"out\.bias contains NaN"):
        initial(init_from="start.safetensors")


def test_class_weights_are_scikit_learns_and_stay_with_the_model():
    loss = {"type": "softmax_cross_entropy", "class_weight": "balanced"}
    run = train(classifier(loss=loss, data={"validation": None}, train={"epochs": 0})).run
    expected = compute_class_weight("balanced", classes=np.arange(3), y=np.load("data.npz")["y"])
    np.testing.assert_allclose(load_model(run).output.class_weights, expected)
    run = train(classifier(loss=loss | {"class_weight": {"2": 4}}, train={"epochs": 0})).run
    assert load_model(run).output.class_weights == (1, 1, 4)


def test_an_unreached_parameter_is_an_error_even_if_it_thaws_late_unless_ignored():
    with pytest.raises(StaleGradientError, match=r"hidden\.bias, hidden\.weight"):
        train(classifier(network=FORKED, params=[{"match": "hidden.*", "grad_req": None, "until_epoch": 2}]))
    run = train(classifier(network=FORKED, optimizer={"wd": 0.1}, train={"ignore_stale_grad": True})).run
    np.testing.assert_array_equal(
        tensors(run)["hidden.weight"],
        initial(network=FORKED, params=[{"match": "hidden.*", "grad_req": None}])["hidden.weight"],
    )


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"params": [{"match": "out.wieght", "lr_mult": 2}]}, "Did you mean 'out.weight'"),
        ({"network": [HIDDEN, "batch_norm", OUT], "params": [{"match": "*mean", "lr_mult": 2}]}, "not parameters"),
        (
            {
                "network": [HIDDEN, HIDDEN | {"name": "twin", "share": "hidden"}, OUT],
                "params": [{"match": "twin.*", "lr_mult": 2}],
            },
            "the layer that owns it: hidden.weight",
        ),
        (
            {"params": [{"match": "*", "grad_req": "write"}, {"match": "*", "grad_req": "add", "until_epoch": 2}]},
            r"params\.0\.grad_req: write on hidden",
        ),
        ({"network": [OUT | {"units": 2}]}, r"network\.out\.units: .* labels go up to 2"),
        ({"metrics": ["auc"]}, "two classes"),
        ({"loss": {"type": "softmax_cross_entropy", "class_weight": {"cat": 2}}}, "The classes are 0, 1, 2"),
        ({"train": {"early_stopping": {"metric": "val_accuracy"}}}, "Did you mean 'validation_accuracy'"),
        ({"train": {"early_stopping": {"metric": "validation_macro_f1"}}}, "Add macro_f1 to the metrics"),
        ({"train": {"early_stopping": {"patience": 1}}, "data": {"validation": None}}, "no validation split"),
        ({"kvstore": {"compression": {"type": "2bit"}}}, "two replicas"),
        ({"init_from": "nowhere.safetensors"}, "does not exist"),
    ],
)
def test_a_mistake_is_located_and_leaves_no_folder(sections, message):
    with pytest.raises(ConfigError, match=rf"config\.yaml:\d+.*{message}"):
        train(write_config(classifier(**sections)), "run")
    assert not Path("run").exists()


def test_named_classes_fix_the_outputs_width():
    Path("pets.csv").write_text("size,pet\n1,cat\n2,dog\n")
    config = classifier(network=[OUT]) | {"data": {"source": "table", "train": "pets.csv", "target": "pet"}}
    with pytest.raises(ConfigError, match=r"3 outputs, but the data has 2 classes \(cat, dog\)"):
        train(config)


@pytest.mark.parametrize(
    "layer",
    [
        {"type": "gru", "hidden_size": 2, "bidirectional": True},
        {"type": "conv1d", "channels": 2, "kernel": 3, "padding": "same"},
    ],
)
def test_a_language_model_may_not_see_the_answer(layer):
    Path("text.txt").write_text("to be or not to be " * 5)
    network = [{"type": "embedding", "output_dim": 2}, layer | {"name": "cheat"}, OUT | {"units": "auto"}]
    data = {"source": "text", "train": "text.txt", "sequence_length": 8}
    with pytest.raises(ConfigError, match="cheat sees later steps"):
        train(classifier(network=network) | {"data": data})
