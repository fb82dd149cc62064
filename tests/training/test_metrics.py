"""Metrics from real evaluations agree with scikit-learn's on the same outputs."""

import gc
import weakref

import numpy as np
import pytest
from sklearn import metrics as reference

from trainctl.backend.switches import switched
from trainctl.core.errors import ConfigError
from trainctl.core.examples import NO_TARGET, UNSEEN_CLASS, Column, Examples
from trainctl.core.settings.convert import convert
from trainctl.core.shapes import Shape
from trainctl.nn.losses import Loss
from trainctl.nn.module import Module
from trainctl.nn.objective import Objective
from trainctl.training.evaluation import Evaluator
from trainctl.training.metrics import R2, Metric, by_name, check_metrics, measure
from trainctl.training.tally import Tally

COUNT = 300


@pytest.fixture
def random():
    return np.random.default_rng(5)


def measured(names, loss, outputs, labels, scale=None):
    """Through a network that passes its input on."""
    shape, loss, metrics = Shape("vector", outputs.shape[1:]), convert(loss, Loss), convert(names, tuple[Metric, ...])
    label_shape = Shape("id", ()) if labels.ndim == 1 else shape
    examples = Examples({"data": Column(outputs, shape)}, Column(labels, label_shape), np.arange(len(outputs)))
    module = Module([{"type": "scale"}], shape, loss=loss, threads=2)
    objective = Objective(loss, shape, top_k=(2, 3), keep_scores="auc" in names)
    return measure(metrics, Evaluator(module, [objective], examples).run(), scale)


def macro(truth, guess):
    scores = reference.precision_recall_fscore_support(truth, guess, average="macro", zero_division=0)
    return dict(zip(("macro_precision", "macro_recall", "macro_f1"), scores, strict=False))


def binary(truth, margins):
    scores = reference.precision_recall_fscore_support(truth, margins > 0, average="binary")
    expected = dict(zip(("precision", "recall", "f1"), scores, strict=False))
    accuracy = reference.accuracy_score(truth, margins > 0)
    return expected | {"auc": reference.roc_auc_score(truth, margins), "accuracy": accuracy}


def test_many_classes_of_which_some_never_occur_or_are_never_guessed(random):
    labels = random.integers(0, 4, COUNT)
    outputs = (random.normal(size=(COUNT, 6)) + np.eye(6)[labels] - [0, 0, 0, 9, 0, 9]).astype(np.float32)
    chances = np.exp(outputs.astype(float)) / np.exp(outputs.astype(float)).sum(1, keepdims=True)
    loss = reference.log_loss(labels, chances, labels=range(6))
    expected = macro(labels, outputs.argmax(1)) | {
        "accuracy": reference.accuracy_score(labels, outputs.argmax(1)),
        "perplexity": np.exp(loss),
    }
    names = [*expected, {"type": "top_k_accuracy", "k": 2}]
    expected |= {"loss": loss, "top_k_accuracy": reference.top_k_accuracy_score(labels, outputs, k=2, labels=range(6))}
    assert measured(names, "softmax_cross_entropy", outputs, labels) == pytest.approx(expected, rel=1e-5)


def test_unseen_labels_are_wrong_and_missing_ones_do_not_count(random):
    labels = random.choice([0, 1, 2, NO_TARGET, UNSEEN_CLASS], COUNT)
    outputs = random.normal(size=(COUNT, 3)).astype(np.float32)
    truth, guess = labels[labels != NO_TARGET], outputs.argmax(1)[labels != NO_TARGET]
    expected = macro(truth, guess) | {"accuracy": reference.accuracy_score(truth, guess)}
    found = measured(list(expected), "softmax_cross_entropy", outputs, labels)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("loss", "width"), [("softmax_cross_entropy", 2), ("sigmoid_cross_entropy", 1)])
def test_two_classes_with_tied_scores(random, loss, width):
    labels = random.integers(0, 2, COUNT)
    margins = np.round(random.normal(size=COUNT) + labels) - 0.5
    outputs = np.c_[np.zeros(COUNT), margins][:, -width:].astype(np.float32)
    expected = binary(labels, margins)
    found = measured(list(expected), loss, outputs, labels)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_several_yes_or_no_outputs_are_pooled(random):
    labels = random.integers(0, 2, (COUNT, 3)).astype(np.float32)
    outputs = (random.normal(size=labels.shape) + labels - 0.5).astype(np.float32)
    expected = binary(labels.ravel(), outputs.ravel())
    found = measured(list(expected), "sigmoid_cross_entropy", outputs, labels)
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_numbers_are_scored_in_the_users_units(random):
    labels = random.normal(size=(COUNT, 3)).astype(np.float32)
    labels[:, 2] = 0.3  # R² of a constant is 0, unless it is met exactly
    outputs, scale = (labels + random.normal(size=labels.shape) / 3).astype(np.float32), np.array([2.0, 500.0, 1.0])
    truth, guess = labels * scale, outputs * scale
    expected = {
        "loss": reference.mean_squared_error(labels, outputs),
        "rmse": reference.root_mean_squared_error(truth, guess),
        "mae": reference.mean_absolute_error(truth, guess),
        "r2": reference.r2_score(truth, guess),
    }
    assert measured(["rmse", "mae", "r2"], "mse", outputs, labels, scale) == pytest.approx(expected, rel=1e-5)


def test_what_is_undefined_is_none(random):
    outputs = random.normal(size=(4, 2)).astype(np.float32)
    assert measured(["auc"], "softmax_cross_entropy", outputs, np.ones(4, int))["auc"] is None
    nothing = measured(["accuracy"], "softmax_cross_entropy", outputs, np.full(4, NO_TARGET))
    assert nothing == {"loss": None, "accuracy": None}


def test_several_values_of_k_get_names_of_their_own():
    metrics = convert([{"type": "top_k_accuracy", "k": 2}, "top_k_accuracy"], tuple[Metric, ...])
    assert list(by_name(metrics)) == ["top_2_accuracy", "top_5_accuracy"]


@pytest.mark.parametrize(
    ("metric", "loss", "outputs", "advice"),
    [
        ("accuracy", "mse", None, "Choose from rmse, mae, r2"),
        ("rmse", "softmax_cross_entropy", None, "accuracy"),
        ("accuracy", "output_sum", None, "no metrics"),
        ("f1", "softmax_cross_entropy", 3, "Use macro_f1"),
        ("macro_f1", "sigmoid_cross_entropy", 3, "Use f1"),
    ],
)
def test_a_metric_that_does_not_suit_is_refused(metric, loss, outputs, advice):
    with pytest.raises(ConfigError, match=advice):
        check_metrics([convert(metric, Metric)], convert(loss, Loss), outputs)


@pytest.mark.parametrize("sharing", ["examples", "operations"])
def test_an_evaluator_that_is_dropped_lets_go_of_its_examples_at_once(sharing):
    """The command line seldom collects garbage."""
    module, x = Module(["batch_norm"], (3,), loss="output_sum", threads=2), np.ones((9, 3), np.float32)
    examples, held = Examples({"data": Column(x, Shape("vector", (3,)))}, None, np.arange(9)), weakref.ref(x)
    gc.disable()
    try:
        with switched(sharing=sharing):
            Evaluator(module, [Objective(module.loss, module.network.output)], examples, details=True).run()
        del examples, x
        assert held() is None
    finally:
        gc.enable()


def test_an_evaluator_that_takes_other_examples_gives_what_a_new_one_would(random):
    module = Module(["global_avg_pool"], (None, 3), loss="softmax_cross_entropy", threads=2)
    objective, reused, programs = Objective(module.loss, module.network.output), None, set()
    for count, steps, dtype in [(40, 5, "f4"), (40, 5, "f4"), (40, 50, "f4"), (7, 5, "f4"), (7, 5, "f8")]:
        x, lengths = random.normal(size=(count, steps, 3)).astype(dtype), np.full(count, steps)
        inputs = {"data": Column.from_padded(x, Shape("sequence", (steps, 3), ragged=True), lengths)}
        examples = Examples(inputs, Column(random.integers(3, size=count), Shape("id", ())), np.arange(count))
        reused = reused or Evaluator(module, [objective], examples, details=True)
        reused.take(examples)
        fresh = Evaluator(module, [objective], examples, details=True).run()
        np.testing.assert_equal(reused.run().to_arrays(), fresh.to_arrays())
        programs.add(reused.program())
    assert len(programs) == 4


def test_the_r2_of_the_labels_own_mean_is_exactly_zero(random):
    for labels in random.normal(3, 2, (20, COUNT)):
        errors = labels - labels.mean()
        sums = np.array([errors**2, np.abs(errors), labels, labels**2]).sum(axis=1, keepdims=True)
        assert str(R2().value(Tally(COUNT, column_sums=sums), 1)) == "0.0"
