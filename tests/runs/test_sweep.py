"""`trainctl sweep`."""

import errno
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from launchers import MPIEXEC
from small_runs import (
    PATIENCE,
    TRAINCTL,
    checkpoints,
    classifier,
    largest_difference,
    records,
    result,
    run_process,
    snapshot,
    wait_for,
    write_config,
    write_vectors,
)
from trained_runs import run_command

import trainctl
from trainctl.runs.sweep import search
from trainctl.runs.sweep.search import Request, SweepObserver
from trainctl.runs.sweep.space import Space

GRID = ("--try", "optimizer.learning_rate=1e-3,0.03", "--try", "network.hidden.units=2,9")


def sweep(*words, status=0, **sections):
    done = run_command("sweep", write_config(classifier(**sections)), "--out", "sweep", *words, "--json", status=status)
    return done.stderr if status else json.loads(done.stdout)


def test_a_grid_is_ranked_and_only_its_winner_sees_the_test_split(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    found = sweep(*GRID, "--threads", 2)
    trials = found["trials"]
    assert sorted(tuple(trial["settings"].values()) for trial in trials) == [
        (0.001, 2),
        (0.001, 9),
        (0.03, 2),
        (0.03, 9),
    ]
    assert [trial["score"] for trial in trials] == sorted(result(trial["run"])["validation_loss"] for trial in trials)
    assert (found["best_run"], found["best"]) == (trials[0]["run"], trials[0]["settings"])
    assert not any("test_loss" in result(trial["run"]) for trial in trials)
    alone = trainctl.train(classifier(), "alone", [f"{key}={value}" for key, value in found["best"].items()])
    assert largest_difference("alone", found["best_run"]) == 0
    assert found["test_loss"] == pytest.approx(alone.test["test_loss"])
    assert json.loads(run_command("compare", "sweep", "--json").stdout)["runs"] == [trial["run"] for trial in trials]
    assert 'pip install ".[sweep]"' in sweep("--try", "optimizer.wd=0..1", status=2)


def test_the_same_command_continues():
    assert len(sweep(*GRID, "--trials", 3)["trials"]) == 3
    before = snapshot("sweep/trial-001")
    assert len({json.dumps(trial["settings"]) for trial in sweep(*GRID)["trials"]}) == 4
    assert snapshot("sweep/trial-001") == before
    assert "a different --try" in sweep("--try", "seed=1,2", status=2)
    assert "a different config" in sweep(*GRID, "--set", "train.epochs=1", status=2)


def test_ranges_of_fractions_and_of_whole_numbers():
    tries = ("--try", "optimizer.learning_rate=1e-6..0.1:log", "--try", "network.hidden.units=3..5")
    found = sweep(*tries, "--trials", 5, train={"epochs": 1})
    settings = [trial["settings"] for trial in sorted(found["trials"], key=lambda trial: trial["run"])]
    assert {each["network.hidden.units"] for each in settings} <= {3, 4, 5}
    assert len({each["optimizer.learning_rate"] for each in settings}) == 5


def test_whole_ends_give_fractions_where_the_setting_takes_them():
    found = sweep(
        "--try", "optimizer.wd=0..1", "--try", "network.hidden.units=1e1..2e1", "--trials", 3, train={"epochs": 1}
    )
    assert [trial["status"] for trial in found["trials"]] == ["finished"] * 3
    assert all(0 < trial["settings"]["optimizer.wd"] < 1 for trial in found["trials"])


def test_scores_of_other_data_are_never_ranked_together():
    command = ("sweep", write_config(classifier(train={"epochs": 1})), *GRID, "--json")
    first = json.loads(run_command(*command, "--trials", 1).stdout)["best_run"]
    run_command(*command, "--trials", 1, "--out", "sweep")
    before = snapshot("sweep")
    write_vectors(seed=1)
    assert "data has changed" in run_command(*command, "--out", "sweep", status=2).stderr
    assert snapshot("sweep") == before
    assert json.loads(run_command(*command, "--trials", 1).stdout)["best_run"] != first  # in a folder of its own
    write_vectors()
    run_command(*command, "--trials", 2, "--out", "sweep")


def test_data_that_changes_between_trials_ends_the_sweep():
    class Changing(SweepObserver):
        def trial_ended(self, trial):
            write_vectors(seed=1)

    request = Request(write_config(classifier(train={"epochs": 1})), ["seed=1,2"], out=Path("sweep"))
    with pytest.raises(trainctl.TrainctlError, match="changed during the sweep"):
        search.sweep(request, Changing())
    assert "not known to be the same" in sweep("--try", "seed=1,2", train={"epochs": 1}, status=2)


def test_training_rows_can_be_tried_against_a_validation_file():
    data = {"validation": write_vectors("held.npz", seed=1)}
    assert len(sweep("--try", "data.limit=40,80", data=data, train={"epochs": 1})["trials"]) == 2


def test_scores_steer_the_search_and_so_do_failures():
    space, tried = Space(["rate=1e-10..1:log"], seed=0), []
    for _ in range(60):
        exponent = math.log10(float((choice := space.next_choice(tried))["rate"]))
        tried.append((choice, math.inf if exponent > -2 else abs(exponent + 3)))
    assert sum(loss < 1 for _, loss in tried[10:]) >= 20  # 10 would, by chance


def test_the_score_is_that_of_the_model_which_a_trial_keeps():
    stopping = {"epochs": 9, "early_stopping": {"metric": "validation_accuracy", "patience": 2}}
    found = sweep(*GRID, train=stopping)
    best = [max(record["validation_accuracy"] for record in records(trial["run"])) for trial in found["trials"]]
    assert [trial["score"] for trial in found["trials"]] == best == sorted(best, reverse=True)


def test_a_diverged_or_impossible_trial_is_recorded_and_the_search_goes_on():
    tries = ("--try", "optimizer={type: sgd, learning_rate: 0.1},{type: sgd, learning_rate: 3e38}")
    found = sweep(*tries, "--try", "network.out.units=3,2", network=[{"type": "dense", "name": "out", "units": 3}])
    assert sorted(trial["status"] for trial in found["trials"]) == ["diverged", "failed", "failed", "finished"]
    assert found["best"] == {"optimizer": {"type": "sgd", "learning_rate": 0.1}, "network.out.units": 3}


def test_the_time_stops_a_running_trial_which_more_time_continues():
    assert "a longer --time" in sweep("--try", "seed=1,2", "--time", 1e-9, status=1)
    assert "a longer --time" in sweep("--try", "seed=1,2", "--time", 1e-9, status=1)
    assert [trial["status"] for trial in sweep("--try", "seed=1,2", "--time", "inf")["trials"]] == ["finished"] * 2


@pytest.mark.parametrize("launch", [[], pytest.param([MPIEXEC, "-n", 2], marks=pytest.mark.ranks)])
def test_a_trial_without_end_is_saved_when_the_time_is_up(launch):
    assert sweep("--try", "train.epochs=1,10000000", "--trials", 1, "--time", 60)["best"] == {"train.epochs": 1}
    seconds = json.loads(Path("sweep/sweep.json").read_text())["seconds"] + 1
    words = ["--try", "train.epochs=1,10000000", "--time", seconds, "--out", "sweep", "--json"]
    done = run_process(*launch, *TRAINCTL, "sweep", "config.yaml", *words)
    assert [trial["status"] for trial in json.loads(done.stdout)["trials"]] == ["finished", "unfinished"]
    assert checkpoints("sweep/trial-002")


@pytest.mark.parametrize("syncs_that_succeed", [0, 3, 15, 30])
def test_a_full_disk_gives_advice_on_the_sweep(monkeypatch, syncs_that_succeed):
    def sync(_, room=iter(range(syncs_that_succeed))):  # noqa: B008
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync)
        said = " ".join(sweep(*GRID, status=1).split())
    assert "disk is full" in said and "Run the same command" in said and "--resume" not in said
    assert [trial["status"] for trial in sweep(*GRID)["trials"]] == ["finished"] * 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--try", "seed"), "write KEY=A,B,C"),
        (("--try", "optimizer.wd=0..1:lg"), "write KEY=A,B,C"),
        (("--try", "optimizer.wd=0..1:log"), "above 0 with :log"),
        (("--try", "optimizer.wd=1,-1"), "optimizer.wd"),
        (("--try", "optimiser.wd=1"), "Did you mean"),
        (("--try", "seed=1", "--try", "seed=2"), "twice"),
        (("--try", "loss.label_smoothing=0,0.2"), "--metric"),
        (("--try", "data.limit=40,80"), "data.validation a file"),
        (("--try", "seed=1,2", "--metric", "rmse"), "records no"),
        (("--try", "seed=1,2", "--set", "data.validation=null"), "needs a validation split"),
    ],
)
def test_a_bad_request_is_refused_before_any_training(words, message):
    assert message in sweep(*words, status=2)
    assert not Path("sweep").exists()


def test_a_users_file_is_not_taken_for_the_record():
    Path("sweep").mkdir()
    Path("sweep/sweep.json").write_text('{"mine": 1}')
    assert "is not the record of a sweep" in sweep(*GRID, status=2)
    assert snapshot("sweep") == {Path("sweep/sweep.json"): b'{"mine": 1}'}


def test_a_signal_saves_the_trials_and_the_same_command_ends_them():
    path = write_config(classifier(train={"epochs": 150}))
    command = [*TRAINCTL, "sweep", path, "--try", "seed=1,2", "--threads", "2", "--out", "sweep"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: records("sweep/trial-001") and records("sweep/trial-002"), process)
        process.send_signal(signal.SIGTERM)
        assert "Run the same command to continue" in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 143
    best = json.loads(run_process(*command, "--json").stdout)
    assert Path(best["best_run"], "resumes.jsonl").exists()
    trainctl.train(path, "unbroken", [f"seed={best['best']['seed']}"])
    assert largest_difference("unbroken", best["best_run"]) == 0


@pytest.mark.ranks
def test_ranks_take_a_trial_each():
    alone = sweep(*GRID, "--trials", 3)
    done = run_process(
        MPIEXEC, "-n", 2, *TRAINCTL, "sweep", "config.yaml", *GRID, "--trials", 3, "--out", "r", "--json"
    )
    assert "2 at a time" in done.stderr
    assert [trial["score"] for trial in json.loads(done.stdout)["trials"]] == [
        trial["score"] for trial in alone["trials"]
    ]
