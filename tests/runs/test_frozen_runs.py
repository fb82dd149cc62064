"""Never regenerate the format_* folders: they stand for the runs that users already have."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from frozen_runs import observe

import trainctl

FOLDERS = sorted(Path(__file__).parent.glob("format_*"))
# Rounding differs between processors, and grows with training.
TRAINED_HERE = ("records", "resumed_scores", "resumed_predictions")


def leaves(value, place):
    """A nested value as {place: number or text}, so that a failure names the place."""
    if not isinstance(value, dict | list):
        return {place: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    found = {} if isinstance(value, dict) else {f"len({place})": len(value)}
    return found | {at: leaf for key, item in items for at, leaf in leaves(item, f"{place}.{key}").items()}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_stored_run_scores_predicts_exports_and_resumes_as_it_did(folder):
    expected = json.loads((folder / "expected.json").read_text())
    seen = observe(Path(shutil.copytree(folder, "kept")), expected["splits"])
    for part, value in expected.items():
        then, now = leaves(value, part), leaves(seen[part], part)
        tolerance = 1e-4 if part in TRAINED_HERE else 1e-5
        # Outputs can be near 0, where their error is relative to the terms that they sum.
        floor = tolerance if part.endswith("predictions") else 1e-12
        for place, leaf in then.items():
            wanted = pytest.approx(leaf, rel=tolerance, abs=floor) if isinstance(leaf, float) else leaf
            assert now.get(place) == wanted, place


@pytest.mark.parametrize(("name", "times"), [("format_2_forecast", [1, 2]), ("format_3_forecast", [69, 70])])
def test_the_future_of_an_earlier_forecast_is_its_last_prediction(name, times):
    """Format 2 stored no step, so its rows are numbered."""
    folder = Path(__file__).parent / name
    future = trainctl.load(folder / "run").forecast(folder / "new.csv").to_pandas()
    last = json.loads((folder / "expected.json").read_text())["new_predictions"]["predictions"][-1]
    assert future[["prediction_sold", "prediction_returned"]].to_numpy().ravel() == pytest.approx(last, rel=1e-5)
    found = future["step"] if "step" in future else (pd.to_datetime(future["day"]) - pd.Timestamp("2023-01-02")).dt.days
    assert found.tolist() == times
