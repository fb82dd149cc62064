"""Bounds that hold a share of new values."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import trainctl
from trainctl.cli.main import main
from trainctl.core.errors import ConfigError
from trainctl.store.folder import BEFORE_REFIT
from trainctl.store.model_file import load_model
from trainctl.training.intervals import Widening


def noisy(count, seed):
    """The first target is five times noisier where x[1] is 1, and the second is in the thousands."""
    random = np.random.default_rng(seed)
    x = np.c_[random.normal(size=count), random.integers(0, 2, count)].astype("f")
    noise = random.normal(size=(count, 2)) * np.c_[0.2 + 0.8 * x[:, 1], np.full(count, 50)]
    return x, (x[:, :1] * [2, 100] + [0, 3000] + noise).astype("f")


def config(**data):
    np.savez("d.npz", **dict(zip("xy", noisy(1500, 0), strict=True)))
    return {
        "data": {"source": "npz", "train": "d.npz", "standardize": True, **data},
        "network": [{"type": "dense", "units": 16, "activation": "relu"}, {"type": "dense", "units": "auto"}],
        "loss": {"type": "interval", "share": 0.8},
        "optimizer": {"type": "adam", "learning_rate": 0.02, "lr_scheduler": "cosine"},
        "train": {"epochs": 15, "threads": 1},
    }


@pytest.mark.parametrize(
    ("data", "overrides"), [({"folds": 3}, []), ({"validation": 0.5}, ["train.refit=true"])], ids=["folds", "refit"]
)
def test_bounds_hold_their_share_of_new_values_and_follow_the_noise(data, overrides):
    result = trainctl.train(config(**data), "run", overrides)
    x, y = noisy(5000, 1)
    found = trainctl.load("run").predict(x)
    held, width, rough = (found.lower <= y) & (y <= found.upper), found.upper - found.lower, x[:, 1] == 1
    assert ((held.mean(0) > 0.77) & (held.mean(0) < 0.87)).all()  # the model is better than those that were calibrated
    assert (
        width[rough, 0].mean() == pytest.approx(2.56, rel=0.15)
        and 4 < width[rough, 0].mean() / width[~rough, 0].mean() < 6
    )
    assert found.to_arrow().column_names == [f"{kind}_{n}" for kind in ("prediction", "lower", "upper") for n in (0, 1)]
    assert result.threshold is None and result.record["validation_coverage"] == pytest.approx(0.8, abs=0.01)

    np.savez("new.npz", x=x, y=y)
    scores = json.loads(CliRunner().invoke(main, ["eval", "run", "--data", "new.npz", "--json"]).stdout)
    assert [scores["coverage"], scores["width"]] == pytest.approx([held.mean(), width.mean()], 1e-3)
    assert scores["rmse"] == pytest.approx(np.sqrt(np.square(found.predictions - y).mean(0)).mean(), 1e-4)
    assert scores["baseline"]["coverage"] == pytest.approx(0.8, abs=0.03)


def test_the_bounds_of_an_untrained_network_are_calibrated_too():
    trainctl.train(config(validation=0.9), "run", ["train.epochs=1", "optimizer.learning_rate=1e-6"])
    x, y = noisy(5000, 1)
    found = trainctl.load("run").predict(x)
    assert ((found.lower <= y) & (y <= found.upper)).mean() == pytest.approx(0.8, abs=0.035)


def test_narrow_intervals_do_not_stretch_the_wide_ones():
    random = np.random.default_rng(0)
    half = np.where(np.arange(2000) % 2, 1.645, 1e-6)[:, None]
    truth = np.where(half > 1, random.normal(size=half.shape), random.normal(size=half.shape) * 1e-3)
    outputs = np.c_[0 * half, -half, half]
    lower, upper = Widening.none([None]).fitted(outputs, truth, None, 0.9).bounds(outputs)
    assert ((lower <= truth) & (truth <= upper)).mean() >= 0.9 and upper.max() < 1.7


@pytest.mark.parametrize(("data", "count"), [({}, 0), ({"validation": 0.002}, 3)])
def test_too_few_held_out_rows_are_refused(data, count):
    with pytest.raises(ConfigError, match=f"needs 4 held-out targets to calibrate its bounds, but there are {count}"):
        trainctl.train(config(**data))


def test_targets_that_do_not_count_cannot_calibrate():
    settings, (x, y) = config(validation="v.npz", weight="w"), noisy(100, 1)
    np.savez("d.npz", x=x, y=y, w=np.ones(100))
    np.savez("v.npz", x=x, y=y, w=np.r_[1, np.full(99, 1e-6)])
    with pytest.raises(ConfigError, match="there are 1, going by their weights"):
        trainctl.train(settings)


def test_coverage_ranks_no_epochs():
    with pytest.raises(ConfigError, match="neither high nor low"):
        trainctl.train(config(validation=0.2), overrides="train.early_stopping.metric=validation_coverage")


def test_a_bound_of_amounts_is_not_negative_and_still_holds_zeros():
    settings, (x, y) = config(validation=0.3), noisy(1500, 0)
    np.savez("d.npz", x=x, y=y[:, 0].clip(0))
    trainctl.train(settings, "run")
    x, y = noisy(5000, 1)
    found, y = trainctl.load("run").predict(x), y[:, 0].clip(0)
    assert (found.lower[found.predictions >= 0] >= 0).all() and (found.lower == 0).any()
    assert ((found.lower <= y) & (y <= found.upper)).mean() == pytest.approx(0.8, abs=0.05)


def test_a_refit_keeps_the_widening_in_the_target_s_units():
    settings, (x, y) = config(validation=0.3), noisy(200, 0)
    rows = (f"{time},{a},{b + 1000 * (time == 199)}" for time, (a, b) in enumerate(zip(x[:, 0], y[:, 0], strict=True)))
    Path("t.csv").write_text("\n".join(["time,a,y", *rows]))
    settings["data"] = {"source": "table", "train": "t.csv", "target": "y", "order_by": "time", "validation": 0.3}
    trainctl.train(settings, "run", ["train.refit=true", "train.epochs=2"])
    before, after = (load_model(f"run/{name}") for name in (BEFORE_REFIT, "model.safetensors"))
    offsets = [own.scoring.widening.offset * own.preprocessing.target_std for own in (before, after)]
    assert (
        offsets[0] == pytest.approx(offsets[1])
        and after.preprocessing.target_std > 10 * before.preprocessing.target_std
    )
