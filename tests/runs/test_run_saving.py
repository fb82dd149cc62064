"""Saves by the clock: how often they come, and that a run resumes from any of them to the same bits."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from launchers import MPIEXEC
from small_runs import checkpoints, classifier, records, run_process, tagger, write_config

from trainctl.runs import loop, saving
from trainctl.runs.api import train
from trainctl.runs.observer import Observer
from trainctl.runs.writer import RunWriter

FOLDS = {"folds": 3, "validation": None}
STOPPING = {"epochs": 3, "early_stopping": {"patience": 1}}


def saves_of(config, update_seconds, save_seconds):
    """When each save began, by a clock that only updates and saves move."""
    now, saves, save = [0.0], [], RunWriter.save

    class Clock(Observer):
        def advanced(self, position, loss):
            now[0] += update_seconds

    def slow_save(*arguments):
        saves.append(now[0])
        now[0] += save_seconds
        save(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "CHUNK_SECONDS", 0)
        patch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: now[0]))
        patch.setattr(RunWriter, "save", slow_save)
        train(config, "run", observer=Clock())
    return np.array(saves)


@pytest.mark.parametrize(("save_seconds", "longest_gap"), [(0.01, 20), (1, 100)])
def test_a_long_epoch_is_saved_as_often_as_costs_under_two_percent(save_seconds, longest_gap):
    one_epoch = classifier(train={"epochs": 1, "batch_size": 1, "accumulation_steps": 1})
    gaps = np.diff(saves_of(one_epoch, 4, save_seconds)[:-1])
    assert len(gaps) >= 3 and 50 * save_seconds < gaps.min() and gaps.max() < longest_gap


def test_checkpoint_every_0_saves_only_on_stopping():
    assert len(saves_of(classifier(train={"checkpoint_every": 0}), 60, 0)) == 1


@pytest.mark.parametrize("data", [{}, FOLDS], ids=["one", "folds"])
def test_the_records_that_are_saved_grow_with_the_epochs_and_not_their_square(data, monkeypatch):
    monkeypatch.setattr(saving, "EPOCHS_PER_GAP", 4)
    monkeypatch.setattr(saving, "ENSEMBLE_SECONDS", 0)
    config = classifier(data=data, train={"epochs": 100, "batch_size": 200})
    assert len(saves_of(config, 0.001, 0.1)) < 25
    assert [record["epoch"] for record in records("run") if record.get("fold", 1) == 1] == list(range(1, 101))


def test_slow_epochs_are_all_saved(monkeypatch):
    monkeypatch.setattr(saving, "EPOCHS_PER_GAP", 4)
    saves_of(classifier(train={"epochs": 20, "batch_size": 200}), 1, 0.01)
    assert checkpoints("run")[-1].stem.endswith("000020")


@pytest.mark.parametrize("launch", [[], pytest.param([MPIEXEC, "-n", 2], marks=pytest.mark.ranks)], ids=["1", "2"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: tagger(train={"epochs": 2}),
        lambda: classifier(data=FOLDS, train=STOPPING | {"threads": None}),
        lambda: classifier(data={"folds": 2}, train=STOPPING | {"refit": True}, kvstore={"update_on_kvstore": True}),
    ],
    ids=["tagger", "folds", "refit"],
)
def test_a_run_resumes_from_a_save_by_time_to_the_same_bits(make, launch):
    script = Path(__file__).with_name("saved_by_time.py")
    done = run_process(*launch, sys.executable, script, write_config(make()), 3)
    assert done.returncode == 0, done.stderr
    resumed = list(Path().glob("resumed-*"))
    starts = [json.loads(path.read_text()) for run in resumed for path in run.rglob("resumes.jsonl")]
    assert len({start["updates"] for start in starts if not start["epochs"]}) >= 2  # inside the first epoch
    for run in ("run", *resumed):
        assert Path(run, "model.safetensors").read_bytes() == Path("unbroken/model.safetensors").read_bytes()
        assert records(run) == records("unbroken")
