"""An export for `transformers` predicts what its run does. Here trainctl reads it back, as that library would."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import settings_cases as cases
from safetensors.numpy import load_file
from tiny_models import arrays, labelled_lines, publish, train, trunk
from trained_runs import run_command, write_csv

import trainctl

UNTRAINED = ["train.epochs=0"]
OUTPUT = {"type": "dense", "name": "output", "units": "auto"}
MODERN_HEAD = [
    {"type": "dense", "units": 8, "activation": "gelu", "use_bias": False},
    {"type": "layer_norm", "use_bias": False},
]
IMAGES = {"source": "images", "train": "images"}
TEXTS = ["the film was great", "so awful", "very " * 9 + "great"]


def export(*more, status=0):
    done = run_command("export", "run", "--format", "transformers", "--out", "tuned", *more, status=status)
    return " ".join(done.stderr.split())


def fields(file="config.json"):
    return json.loads(Path("tuned", file).read_text())


def table(*labels, **more):
    write_csv("data.csv", [{"text": TEXTS[at % 3], "y": labels[at % len(labels)]} for at in range(12)])
    return {"source": "table", "train": "data.csv", "target": "y", "text_columns": "text"} | more


def assert_predicts_the_same(data, new, **sections):
    train(data, trunk("tuned", head=True), out="again", overrides=UNTRAINED, **sections)
    wanted, found = (trainctl.load(run).predict(new).outputs for run in ("run", "again"))
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "layers", "task_class"),
    [
        ("bert", ["first_step", {"type": "dense", "units": 8, "activation": "tanh"}, OUTPUT], "Bert"),
        ("xlm-roberta", ["first_step", {"type": "dense", "units": 8, "activation": "tanh"}, OUTPUT], "XLMRoberta"),
        ("distilbert", ["first_step", {"type": "dense", "units": 8, "activation": "relu"}, OUTPUT], "DistilBert"),
        ("llama", ["last_step", {"type": "dropout", "rate": 0.1}, OUTPUT | {"use_bias": False}], "Llama"),
        ("modernbert", ["global_avg_pool", *MODERN_HEAD, OUTPUT], "ModernBert"),
    ],
)
def test_added_layers_become_the_head_and_the_cut_is_kept(family, layers, task_class):
    publish(family)
    train(table("good", "bad", "so so", max_length=7), trunk(), *layers)
    export()
    assert fields()["architectures"] == [f"{task_class}ForSequenceClassification"]
    assert fields()["id2label"] == {"0": "bad", "1": "good", "2": "so so"}
    assert fields()["problem_type"] == "single_label_classification"
    assert_predicts_the_same(table("good", "bad", "so so"), TEXTS)


def test_a_tagger_is_exported_with_its_tags():
    publish("bert")
    Path("tags.conll").write_text("playing V\nawful A\n\nthe D\nfilms N\n\n" * 4)
    train(data := {"source": "conll", "train": "tags.conll"}, trunk(), OUTPUT)
    export()
    assert (fields()["architectures"], fields()["label2id"]["V"]) == (["BertForTokenClassification"], 3)
    assert_predicts_the_same(data, [["the", "films"]])


def test_an_image_classifier_is_exported_with_the_size_that_it_was_trained_on():
    cases.image_model({"size": 16})
    train(IMAGES | {"shape": [9, 12]}, "random_flip", trunk(), "global_avg_pool", OUTPUT)
    export()
    assert fields("preprocessor_config.json")["size"] == {"height": 9, "width": 12}
    assert_predicts_the_same(IMAGES, Path("images"))


WITH_MEAN = [
    {"type": "global_avg_pool", "name": "mean", "inputs": ["trunk"]},
    {"type": "concat", "inputs": ["first", "mean"]},
]


@pytest.mark.parametrize("more", [[], WITH_MEAN])
def test_a_dinov2_classifier_of_the_class_token_and_any_mean_is_exported(more):
    publish("dinov2")
    train(arrays("dinov2"), trunk(), {"type": "first_step", "name": "first"}, *more, OUTPUT)
    export()
    assert fields()["architectures"] == ["Dinov2ForImageClassification"]
    assert_predicts_the_same(arrays("dinov2"), np.load("data.npz")["x"])


def test_a_regression_head_gives_the_targets_units():
    publish("bert", num_labels=1)
    train(table(700.5, 900.5, 1200.5), trunk(head=True), loss="mse")
    export()
    assert (fields()["problem_type"], fields()["id2label"]) == ("regression", {"0": "y"})
    train(table(1.5, standardize_target=False), trunk("tuned", head=True), loss="mse", out="raw", overrides=UNTRAINED)
    wanted, found = (trainctl.load(run).predict(TEXTS).predictions for run in ("run", "raw"))
    assert wanted.min() > 100
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.mark.parametrize(
    ("labels", "more", "names"), [(("x|z", "z"), {"label_separator": "|"}, ["x", "z"]), (("no", "yes"), {}, ["yes"])]
)
def test_a_sigmoid_head_says_so(labels, more, names):
    publish("bert", num_labels=len(names), problem_type="regression")
    train(table(*labels, **more), trunk(head=True), loss="sigmoid_cross_entropy", overrides=UNTRAINED)
    export()
    assert (fields()["problem_type"], [*fields()["id2label"].values()]) == ("multi_label_classification", names)


def test_a_last_step_that_read_the_closing_token_is_not_told_to_pass_over_it():
    cases.CLASSIFIERS["padding is the end"]()
    train(table("a", "b"), trunk(), "last_step", OUTPUT | {"use_bias": False})
    export()
    assert_predicts_the_same(table("a", "b"), TEXTS)


@pytest.mark.parametrize(
    ("layers", "data", "sections", "cause"),
    [
        ([trunk(), "global_avg_pool", OUTPUT], {}, {}, "'global_avg_pool1', 'output'"),
        ([trunk(), "last_step", OUTPUT], {}, {}, "use_bias: false"),
        ([trunk(head=True)], {"folds": 2}, {}, "data.folds"),
        ([trunk(), "last_step", OUTPUT | {"use_bias": False}], {}, {"loss": "mse"}, "data.standardize_target"),
    ],
)
def test_what_would_predict_otherwise_is_refused_unless_the_layer_alone_is_wanted(layers, data, sections, cause):
    publish("llama", architectures=["LlamaForSequenceClassification"])
    train(table(0, 1, **data), *layers, **sections)
    assert cause in export(status=2)
    assert not Path("tuned").exists()
    export("--layer", "fold1.trunk" if "folds" in data else "trunk")
    assert Path("tuned/model.safetensors").exists()


def test_a_model_without_its_head_keeps_its_pooler_and_no_path():
    published = publish("bert", _name_or_path="/home/ann/private")
    cases.write_files({"tokenizer_config.json": {"special_tokens_map_file": "/home/ann/private/map.json"}})
    train(labelled_lines())
    shutil.rmtree("model")
    export("--layer", "trunk")
    found = load_file("tuned/model.safetensors")
    for name in ("pooler.dense.weight", "pooler.dense.bias"):
        np.testing.assert_equal(found[name], published[f"bert.{name}"])
    for file in (*Path("tuned").iterdir(), Path("run/model.safetensors")):
        assert b"/home/ann" not in file.read_bytes()
        assert Path.cwd().name.encode() not in file.read_bytes()
