"""The scikit-learn estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from trained_runs import fruit

import trainctl
from trainctl.sklearn import Classifier, Regressor

QUICK = {"epochs": 12, "learning_rate": 0.01, "overrides": ("data.folds=2",), "threads": 1}
FRUIT = pd.DataFrame(fruit(150))


def not_to_be_expected(estimator):
    return {"check_sample_weight_equivalence_on_dense_data": "repeating rows changes the batches and the folds"}


@parametrize_with_checks([Classifier(**QUICK), Regressor(**QUICK)], expected_failed_checks=not_to_be_expected)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("labels", [[10, 2, -1], ["NA", "na", ""], [True, False, True], ["apple", "melon", "pears"]])
def test_predictions_have_the_labels_own_type(labels):
    y = np.array(labels)[FRUIT["kind"].astype("category").cat.codes]
    model = Classifier(**QUICK).fit(FRUIT[["weight", "farm"]], y)
    found = model.predict(FRUIT[["weight", "farm"]])
    assert (found.dtype, (found == y).mean() > 0.95) == (y.dtype, True)


@pytest.mark.parametrize("labels", [["cat", "dog", "ox"], ["no", "y", "yes"], ["False", "True", "inf"]])
def test_a_saved_classifier_keeps_short_words_as_class_names(labels):
    y = np.array(labels)[FRUIT["kind"].astype("category").cat.codes]
    Classifier(**QUICK).fit(FRUIT[["weight", "farm"]], y).save("model.safetensors")
    assert trainctl.load("model.safetensors").class_names == labels


def test_whole_numbers_are_amounts_to_a_regressor_and_the_model_can_be_saved():
    x, y = FRUIT[["weight", "farm"]].assign(y=1.0), (FRUIT["weight"] > 150) * 1
    model = pickle.loads(pickle.dumps(Regressor(network=[{"type": "dense", "units": 1}], learning_rate=0.02).fit(x, y)))
    assert "quantile_bins" not in model.config_
    assert 0.6 < model.scores_["validation_r2"] < 0.8  # a straight line through a step
    model.save("model.safetensors")
    np.testing.assert_array_equal(trainctl.load("model.safetensors").predict(x).predictions, model.predict(x))
    with pytest.raises(FileExistsError):
        model.save("model.safetensors")


def test_in_a_pipeline_on_two_processes():
    pipeline = make_pipeline(StandardScaler(), Regressor(epochs=30))
    scores = cross_val_score(pipeline, FRUIT[["weight", "noise"]], FRUIT["price"], cv=2, n_jobs=2)
    assert scores.min() > 0.9


def test_sample_weights_decide_between_rows_that_disagree():
    x, y = np.random.default_rng(0).normal(size=(200, 2)), np.arange(200) % 2
    weights = np.where(y, 9, 1)
    assert Regressor(**QUICK).fit(x, y, weights).predict(x).mean() == pytest.approx(0.9, abs=0.05)
    assert Classifier(**QUICK).fit(x, y, sample_weight=weights).predict_proba(x)[:, 1].mean() > 0.8
    with pytest.raises(ValueError, match="is -1"):
        Regressor(**QUICK).fit(x, y, weights - 2)
