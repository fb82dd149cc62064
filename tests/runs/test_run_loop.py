"""Whole runs: the promise, the folder, early stopping and divergence."""

import logging
import os
import struct
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from small_runs import assert_same_bits, checkpoints, classifier, largest_difference, records, result, snapshot, tensors
from trained_runs import run_command

from trainctl.backend.cpu import precision
from trainctl.backend.jit.target import Target
from trainctl.backend.switches import switched
from trainctl.core.errors import DivergenceError, UsageError
from trainctl.runs import loop, saving
from trainctl.runs.api import train
from trainctl.runs.evaluate import evaluate_run
from trainctl.runs.observer import Observer
from trainctl.runs.outcome import outcome
from trainctl.runs.writer import RunWriter
from trainctl.store.folder import RunFolder, find_run


@pytest.mark.parametrize("rate", [0, 0.3])
def test_five_batches_of_20_equal_one_of_100(rate):
    dense = {"type": "dense", "activation": "tanh"}
    config = {
        "data": {"source": "mnist-sample", "limit": 2030, "test_limit": 100},
        "network": [
            dense | {"units": 128},
            {"type": "dropout", "rate": rate},
            dense | {"units": 64},
            {"type": "dense", "units": 10},
        ],
        "loss": "softmax_cross_entropy",
        "optimizer": {"type": "sgd", "learning_rate": 0.01, "momentum": 0.9},
    }
    train(config | {"train": {"epochs": 0}}, "start")
    whole = train(config | {"train": {"epochs": 1, "batch_size": 100}}, "whole")
    cut = train(config | {"train": {"epochs": 1, "batch_size": 20, "accumulation_steps": 5}}, "cut")
    assert whole.updates == cut.updates == 21
    assert largest_difference("whole", "cut") < 1e-4 < largest_difference("whole", "start") / 100


def test_the_folder_holds_what_the_manual_says():
    ending = train(classifier(), "run")
    names = {"config.yaml", "metrics.jsonl", "model.safetensors", "best.safetensors", "result.json", "checkpoints"}
    assert set(os.listdir("run")) == names | {".lock"}
    assert len(checkpoints("run")) == 2
    assert [(r["epoch"], r["updates"], r["examples"]) for r in records("run")] == [(n, 9 * n, 104) for n in (1, 2, 3)]
    assert ending.record == RunFolder(Path("run")).records()[-1] and ending.record["train_seconds"] > 0
    scores = {**ending.record, **ending.test, "baseline": ending.baseline}
    assert result("run") == {"run": "run", "status": "finished", "best_epoch": 3, **scores}
    assert ending.test["test_accuracy"] > 0.6
    shapes = {"hidden.weight": (9, 6), "hidden.bias": (9,), "out.weight": (3, 9), "out.bias": (3,)}
    assert {name: tensor.shape for name, tensor in tensors("run").items()} == shapes
    with safe_open("run/model.safetensors", "numpy") as file:
        assert file.metadata()["format_version"] == "3" and {"network", "preprocessing"} < file.metadata().keys()


def test_the_stored_config_repeats_the_run():
    train(classifier(), "first", ["optimizer.learning_rate=0.05"])
    train("first/config.yaml", "second")
    assert_same_bits("second", "first")


def test_runs_get_folders_of_their_own_and_the_newest_is_found():
    first, second = (train(classifier(train={"epochs": 0})).run for _ in range(2))
    assert first != second and first.parent == Path("runs")
    assert find_run().path == second
    assert records(second) == [] and not (second / "best.safetensors").exists()


def test_overwrite_is_needed_and_removes_only_the_runs_own_files():
    train(classifier(), "run")
    mine = [Path("run/notes.txt"), Path("run/checkpoints/mine.safetensors")]
    for path in mine:
        path.write_text("mine")
    before = snapshot("run")
    with pytest.raises(UsageError, match="--overwrite"):
        train(classifier(), "run")
    with pytest.raises(UsageError, match="labels go up to"):
        train(classifier(), "run", ["network.out.units=2"], overwrite=True)
    assert snapshot("run") == before
    train(classifier(train={"epochs": 1}, data={"validation": None}), "run", overwrite=True)
    assert all(path.read_text() == "mine" for path in mine)
    assert len(records("run")) == len(checkpoints("run")) == 1 and not Path("run/best.safetensors").exists()


def test_a_users_own_config_is_never_overwritten():
    Path("config.yaml").write_text("# mine")
    with pytest.raises(UsageError, match="not a run folder, and trainctl will not replace"):
        train(classifier(), ".", overwrite=True)


def test_two_writers_cannot_share_a_run():
    class Rival(Observer):
        refusals = 0

        def epoch_ended(self, record, is_best):
            for attempt in ({"config": config, "overwrite": True}, {"resume": True}):
                with pytest.raises(UsageError, match="in use"):
                    train(out="run", **attempt)
                self.refusals += 1

    config, rival = classifier(train={"epochs": 1}), Rival()
    assert train(config, "run", observer=rival).status == "finished"
    assert rival.refusals == 2


@pytest.mark.parametrize(("metric", "choose"), [("validation_loss", min), ("validation_accuracy", max)])
def test_early_stopping_keeps_the_best_epoch(metric, choose):
    stopping = {"epochs": 60, "early_stopping": {"metric": metric, "patience": 2}}
    ending = train(classifier(train=stopping, optimizer={"learning_rate": 0.1}), "run")
    best = choose(records("run"), key=lambda record: record[metric])
    assert (ending.status, ending.best_epoch) == ("early_stopped", best["epoch"])
    assert (ending.record["epoch"], ending.last_epoch) == (best["epoch"], best["epoch"] + 2)
    np.testing.assert_equal(tensors("run"), tensors("run", "best"))
    assert evaluate_run("run", "validation").metrics["loss"] == pytest.approx(best["validation_loss"], rel=1e-6)
    assert evaluate_run("run").metrics["loss"] == pytest.approx(ending.test["test_loss"], rel=1e-6)


def test_a_run_that_is_far_worse_than_its_best_stops_before_its_patience_is_out():
    stopping = {"epochs": 60, "early_stopping": {"patience": 60}}
    train(config := classifier(train=stopping, optimizer={"learning_rate": 0.1}), "whole")
    losses = np.array([record["validation_loss"] for record in records("whole")])
    excess = losses - np.minimum.accumulate(losses)
    margin = float(np.median(excess))
    last = next(epoch for epoch in range(3, 60) if (excess[epoch - 3 : epoch] > margin).all())
    config["train"]["early_stopping"]["worse_by"] = margin
    ending = train(config, "run")
    assert (ending.status, ending.last_epoch, ending.best_epoch) == ("early_stopped", last, losses[:last].argmin() + 1)
    said = run_command("train", "--resume", "run", "--set", "train.early_stopping.patience=99")
    assert "patience and worse_by" in " ".join(said.stdout.split())
    run_command("train", "--resume", "run", "--set", "train.early_stopping.worse_by=1000")
    np.testing.assert_equal(tensors("run"), tensors("whole"))


@pytest.mark.parametrize("pause", [None, 4, 9])
def test_the_starting_weights_are_kept_if_no_epoch_beats_them(pause):
    good = train(classifier(train={"early_stopping": {}}), "good")
    stopping = {"epochs": 9, "early_stopping": {"patience": 2, "from_start": True}}
    config = classifier(train=stopping, init_from="good", optimizer={"learning_rate": 3.0})
    ending = train(config | {"train": config["train"] | {"max_updates": pause}}, "run")
    ending = train(out="run", resume=True) if pause else ending
    assert (ending.status, ending.best_epoch, ending.last_epoch) == ("early_stopped", 0, 2)
    assert ending.record["validation_loss"] == pytest.approx(good.record["validation_loss"], rel=1e-6)
    np.testing.assert_equal(tensors("run"), tensors("good"))
    np.testing.assert_equal(tensors("run", "best"), tensors("good"))
    assert outcome(RunFolder(Path("run")))["validation_loss"] == ending.record["validation_loss"]
    before = snapshot("run")
    assert train(out="run", resume=True).to_dict() == ending.to_dict() and snapshot("run") == before


def test_judging_the_starting_weights_changes_no_update():
    train(classifier(train={"early_stopping": {}}), "plain")
    assert train(classifier(train={"early_stopping": {"from_start": True}}), "run").best_epoch > 0
    np.testing.assert_equal(tensors("run"), tensors("plain"))


@pytest.mark.parametrize(("every", "expected"), [(None, [18, 27]), (0, [27]), (4, [24, 27]), (9, [18, 27])])
def test_checkpoints_come_as_often_as_asked(every, expected):
    train(classifier(train={"checkpoint_every": every}), "run")
    for path, updates in zip(checkpoints("run"), expected, strict=True):
        with safe_open(path, "numpy") as file:
            assert f'"updates":{updates},' in file.metadata()["position"]


@pytest.mark.parametrize("data", [{}, {"folds": 2, "validation": None}], ids=["one", "folds"])
def test_checkpoints_by_time_come_inside_epochs_and_change_no_bit(data, monkeypatch):
    """Each update takes a minute by the clock, and an epoch has 9, or 6 in a fold."""
    now, saves, save = [0], [], RunWriter.save

    class Clock(Observer):
        def advanced(self, position, loss):
            now[0] += 60

    train(classifier(data=data), "plain")
    monkeypatch.setattr(loop, "CHUNK_SECONDS", 0)
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(RunWriter, "save", lambda *arguments: saves.append(now[0]) or save(*arguments))
    train(classifier(data=data, train={"checkpoint_every": 0, "checkpoint_seconds": 200}), "run", observer=Clock())
    *gaps, last = np.diff([0, *saves])
    assert len(gaps) >= 5 and min(gaps) >= 200 and max(*gaps, last) <= 360
    assert Path("run/model.safetensors").read_bytes() == Path("plain/model.safetensors").read_bytes()


def test_divergence_names_the_update_and_leaves_a_checkpoint_to_go_on_from():
    x = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    np.savez("line.npz", x=x, y=x.sum(1, keepdims=True))
    config = {
        "data": {"source": "npz", "train": "line.npz"},
        "network": [{"type": "dense", "name": "line", "units": 1}],
        "loss": "mse",
        "optimizer": {"type": "sgd", "learning_rate": 0.1},
        "params": [{"match": "*", "lr_mult": 1e8, "from_epoch": 2}],
        "train": {"epochs": 3, "batch_size": 4},
    }
    with pytest.raises(DivergenceError, match=r"(?s)update 1\d.*line\..*checkpoint of update 10 is intact"):
        train(config, "run")
    assert len(records("run")) == 1 and not Path("run/model.safetensors").exists()
    assert train(out="run", resume=True, overrides=["optimizer.learning_rate=1e-9"]).record["train_loss"] < 0.1


def test_weights_that_overflow_in_an_epochs_last_update_are_not_saved():
    np.savez("huge.npz", x=np.full((2, 1), 1e10, np.float32))
    save_file({"scale1.weight": np.ones(1, np.float32)}, "start.safetensors")
    config = {
        "data": {"source": "npz", "train": "huge.npz"},
        "network": ["scale"],
        "loss": "output_sum",
        "optimizer": {"type": "sgd", "learning_rate": 1e30},
        "init_from": "start.safetensors",
    }
    with pytest.raises(DivergenceError, match=r"scale1\.weight"):
        train(config, "run")
    assert tensors("run/checkpoints", "checkpoint-000000")["model/scale1.weight"] == 1


@pytest.mark.parametrize("sparse", [False, True])
def test_a_row_that_overflows_is_found_and_a_sound_table_is_not_searched(sparse, monkeypatch):
    searched, search = [], loop.first_not_finite
    monkeypatch.setattr(loop, "first_not_finite", lambda weights: searched.extend(weights) or search(weights))
    np.savez("ids.npz", x=np.full((4, 3), 98))
    table = {"type": "embedding", "name": "table", "input_dim": 99, "output_dim": 5, "sparse_grad": sparse}
    config = {"data": {"source": "npz", "train": "ids.npz"}, "network": [table], "loss": "output_sum"}
    config["train"] = {"epochs": 1, "threads": 3}
    train(config | {"optimizer": "sgd"}, "sound")
    assert searched == []
    with pytest.raises(DivergenceError, match=r"table\.weight is NaN or infinite after update 1"):
        train(config | {"optimizer": {"type": "sgd", "learning_rate": 1e30, "rescale_grad": 1e10}}, "run")


def test_a_run_trains_in_bfloat16_and_resumes_in_either_precision():
    def run(name, first, second):
        train(classifier(train={"epochs": 1, "precision": first}), name)
        return train(out=name, resume=True, overrides=["train.epochs=2", f"train.precision={second}"])

    with switched(emulate_bfloat16=True):
        for name, *precisions in (("plain", 32, 32), ("up", 16, 32), ("down", 32, 16), ("rounded", 16, 16)):
            ending = run(name, *({16: "bfloat16", 32: "float32"}[bits] for bits in precisions))
        train(classifier(train={"epochs": 2, "precision": "bfloat16"}), "whole")
    assert_same_bits("whole", "rounded")
    assert all(1e-6 < largest_difference("plain", name) < 0.05 for name in ("up", "down", "rounded"))
    scored = evaluate_run("rounded", "test").tally  # in float32, as the run's own scores are
    assert scored.loss_sum / scored.targets == pytest.approx(ending.test["test_loss"])


def test_without_the_instructions_bfloat16_says_so_and_is_float32(monkeypatch, caplog):
    monkeypatch.setattr(Target, "has_bfloat16", False)
    monkeypatch.setattr(precision, "_has_sound_instruction", cache(precision._has_sound_instruction.__wrapped__))
    train(classifier(), "plain")
    train(classifier(train={"precision": "bfloat16"}), "wanted")
    assert caplog.text.count("so training uses float32") == 1
    assert_same_bits("plain", "wanted")


def test_settings_that_change_the_maths_are_said_once(caplog):
    config = classifier(kvstore={"contexts": 2, "compression": {"type": "2bit"}})
    config["network"].insert(1, {"type": "batch_norm", "name": "norm"})

    def warnings(**sections):
        caplog.clear()
        train(config | sections)
        return [record.getMessage().split()[0] for record in caplog.records if record.levelno == logging.WARNING]

    assert warnings() == ["batch_norm", "Gradient"]
    assert warnings(kvstore={}, params=[{"match": "norm.*", "grad_req": None}]) == []


def test_tensorboard_gets_each_epoch_once_across_a_resume():
    from tensorboardX.proto.event_pb2 import Event

    train(classifier(train={"tensorboard": True, "max_updates": 12}), "run")
    train(out="run", resume=True)
    (log,) = Path("run/tensorboard").iterdir()
    content, points = log.read_bytes(), []
    while content:  # a length, its checksum, an event, its checksum
        (length,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        points += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "loss/validation"]
    assert points == [(record["epoch"], pytest.approx(record["validation_loss"])) for record in records("run")]
