import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from small_runs import (
    assert_same_bits,
    checkpoints,
    classifier,
    largest_difference,
    records,
    snapshot,
    tagger,
    write_vectors,
)
from trained_runs import run_command

from trainctl.core.errors import DataError, TrainctlError, UsageError
from trainctl.runs.api import train
from trainctl.runs.observer import Observer
from trainctl.store.folder import RunFolder
from trainctl.store.tensor_file import read_tensors, write_tensors


def resume(*overrides, run="run"):
    return train(out=run, overrides=overrides, resume=True)


def damage(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 4
    path.write_bytes(content)


def with_everything():
    config = classifier(
        optimizer={"lr_scheduler": {"type": "cosine", "warmup_updates": 3}, "wd": 0.01, "clip_global_norm": 1},
        params=[{"match": "hidden.*", "grad_req": None, "from_epoch": 2, "until_epoch": 2}],
        metrics=["macro_f1", {"type": "top_k_accuracy", "k": 2}],
        train={"threads": 2},
    )
    config["network"].insert(1, "batch_norm")
    return config


def stopping_early():
    return classifier(train={"epochs": 60, "early_stopping": {"patience": 2}}, optimizer={"learning_rate": 0.2})


def compressed():
    return classifier(kvstore={"contexts": 2, "update_on_kvstore": True, "compression": {"threshold": 0.1}})


def with_auc():
    return classifier(metrics=["auc"], data={"label_map": {"2": "1"}})


@pytest.mark.parametrize("make", [with_everything, stopping_early, compressed, with_auc, tagger])
def test_stopping_anywhere_in_an_epoch_changes_no_bit(make):
    config = make()
    total = train(config, "unbroken").updates
    assert train(config, "run", ["train.max_updates=0"]).status == "max_updates"
    for stop in sorted({1, 5, 9, total - 4}):
        assert resume(f"train.max_updates={stop}").updates == stop
    resume()
    assert_same_bits("run", "unbroken")


def test_a_table_resumes_on_its_stored_preprocessing():
    random = np.random.default_rng(2)
    rows = [f"{random.normal():.3f},{random.choice(['a', 'b', ''])},{random.normal(50, 9):.1f}" for _ in range(60)]
    Path("table.csv").write_text("\n".join(["size,kind,price", *rows]))
    data = {"source": "table", "train": "table.csv", "test": "table.csv", "validation": 0.2, "target": "price"}
    config = classifier(loss="huber") | {"data": data}
    train(config, "unbroken")
    train(config, "run", ["train.max_updates=6"])
    resume()
    assert_same_bits("run", "unbroken")


def test_several_yes_or_no_outputs_keep_their_scores_across_a_resume():
    x = np.random.default_rng(3).normal(size=(50, 4)).astype(np.float32)
    np.savez("flags.npz", x=x, y=(x[:, :3] > 0).astype(np.float32))
    config = classifier(loss="sigmoid_cross_entropy", metrics=["auc"], data={"train": "flags.npz", "test": "flags.npz"})
    train(config, "unbroken")
    train(config, "run", ["train.max_updates=2"])
    resume()
    assert_same_bits("run", "unbroken")


def test_only_the_checkpoint_and_the_data_are_needed():
    train(classifier(train={"epochs": 1}), "trunk")
    train(classifier(init_from="trunk"), "unbroken")
    train(classifier(init_from="trunk", train={"epochs": 0}), "first")
    shutil.rmtree("trunk")
    shutil.copytree("first/checkpoints", "run/checkpoints")
    resume("train.epochs=3")
    assert_same_bits("run", "unbroken")


def test_more_epochs_another_rate_and_another_layout_are_honoured_and_recorded():
    train(classifier(train={"epochs": 4}), "unbroken")
    train(classifier(train={"epochs": 2}), "run")
    resume(
        "train.epochs=4", "train.threads=3", "train.batch_size=12", "train.accumulation_steps=1", "kvstore.contexts=2"
    )
    assert largest_difference("run", "unbroken") < 1e-4
    resume("train.epochs=5", "optimizer.learning_rate=0.001")
    assert [record["learning_rate"] for record in records("run")] == pytest.approx([0.02] * 4 + [0.001])
    first, second = map(json.loads, Path("run/resumes.jsonl").read_text().splitlines())
    assert (first["updates"], first["threads"], first["changes"]["train.threads"]) == (18, 3, [1, 3])
    assert second["changes"] == {"train.epochs": [4, 5], "optimizer.learning_rate": [0.02, 0.001]}
    assert RunFolder(Path("run")).config().optimizer.learning_rate == 0.001


def test_more_patience_goes_on_from_the_last_weights_and_not_the_best():
    train(stopping_early(), "unbroken", ["train.early_stopping.patience=4"])
    train(stopping_early(), "run")
    resume("train.early_stopping.patience=4")
    assert_same_bits("run", "unbroken")


def test_a_finished_run_is_left_alone_even_without_its_data():
    ending = train(classifier(), "run")
    before = snapshot("run")
    os.remove("data.npz")
    assert resume() == resume("train.threads=2") == ending
    assert snapshot("run") == before


@pytest.mark.parametrize("name", ["model.safetensors", "best.safetensors", "metrics.jsonl", "result.json"])
def test_resuming_repairs_a_finished_runs_files(name):
    train(classifier(), "unbroken")
    shutil.copytree("unbroken", "run")
    os.truncate(f"run/{name}", 50)
    resume()
    assert_same_bits("run", "unbroken")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("network.hidden.units=10", "network.hidden.units from 9 to 10"),
        ("network.hidden.activation=relu", 'from "tanh" to "relu"'),
        ("seed=4", "seed from 3 to 4"),
        ("optimizer.type=adamw", "optimizer.type"),
        ("data.split_seed=1", "data.split_seed"),
        ("data.validation=0.5", "data has changed"),
        ("metrics=[macro_f1]", "metrics"),
        ("train.shuffle=false", "train.shuffle"),
        ("train.batch_size=5", "from 12 to 15"),
        ("train.early_stopping.metric=validation_accuracy", "early_stopping.metric"),
        ("train.epochs=1", "already reached epoch 2"),
        ("train.max_updates=3", "already made 12"),
    ],
)
def test_a_change_that_cannot_be_honoured_is_refused_and_alters_nothing(override, message):
    train(classifier(train={"max_updates": 12}), "run")
    before = snapshot("run")
    with pytest.raises(UsageError, match=message):
        resume(override)
    assert snapshot("run") == before


def test_an_edit_of_the_stored_config_is_checked_too():
    train(classifier(train={"max_updates": 2}), "run")
    stored = Path("run/config.yaml")
    stored.write_text(stored.read_text().replace("rate: 0.2", "rate: 0.5"))
    with pytest.raises(UsageError, match=r"rate from 0\.2 to 0\.5"):
        resume()


def test_compression_needs_the_same_number_of_replicas():
    train(compressed(), "run", ["train.max_updates=2"])
    with pytest.raises(UsageError, match="on 3 replicas"):
        resume("kvstore.contexts=3")


def test_data_may_move_but_not_change():
    train(classifier(), "unbroken")
    train(classifier(train={"max_updates": 4}), "run")
    os.rename("data.npz", "moved.npz")
    write_vectors(seed=1)
    with pytest.raises(DataError, match=r"data has changed.*\(test inputs, test labels\)"):
        resume("data.train=moved.npz")
    resume("data.train=moved.npz", "data.test=moved.npz")
    assert_same_bits("run", "unbroken")


def test_a_damaged_checkpoint_gives_way_to_the_one_before(caplog):
    train(classifier(), "unbroken")
    train(classifier(train={"max_updates": 20, "checkpoint_every": 7}), "run")
    older, newest = checkpoints("run")
    damage(newest)
    resume("train.max_updates=21")
    assert f"{newest} is damaged" in caplog.text and "at update 14" in caplog.text
    assert checkpoints("run")[0] == older and not newest.exists()
    resume()
    assert_same_bits("run", "unbroken")


@pytest.mark.parametrize("spoil", [damage, Path.unlink])
def test_no_sound_checkpoint_is_an_error_and_never_a_restart(spoil):
    train(classifier(train={"max_updates": 12}), "run")
    for path in checkpoints("run"):
        spoil(path)
    with pytest.raises(DataError, match="no valid checkpoint"):
        resume()


def test_a_newer_checkpoint_format_is_not_skipped_as_damage():
    train(classifier(train={"max_updates": 12}), "run")
    newest = checkpoints("run")[-1]
    newest.write_bytes(newest.read_bytes().replace(b'"format_version":"3"', b'"format_version":"9"'))
    with pytest.raises(DataError, match="format version 9"):
        resume()


@pytest.mark.parametrize("syncs_that_succeed", range(5))
def test_a_disk_that_fills_up_loses_no_checkpoint(monkeypatch, syncs_that_succeed):
    room = iter(range(syncs_that_succeed))

    def sync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    class Filler(Observer):
        def epoch_ended(self, record, is_best):
            patch.setattr(os, "fsync", sync)

    train(classifier(), "unbroken")
    with monkeypatch.context() as patch, pytest.raises(TrainctlError, match=r"(?s)disk is full.*--resume run") as error:
        train(classifier(), "run", observer=Filler())
    assert error.value.exit_code == 1 and not list(Path("run").rglob("*.partial"))
    resume()
    assert_same_bits("run", "unbroken")


def test_a_run_that_began_from_another_on_windows_resumes_here():
    train(classifier(train={"epochs": 0}), "trunk")
    train(classifier(init_from="trunk", train={"max_updates": 2}), "run")
    here, there, config = os.path.abspath("trunk"), r"C:\project\trunk", Path("run/config.yaml")
    config.write_text(config.read_text().replace(here, there))
    for path in checkpoints("run"):
        tensors, metadata = (file := read_tensors(path, "checkpoint")).tensors, file.metadata
        metadata["config"] = metadata["config"].replace(json.dumps(here), json.dumps(there))
        write_tensors(path, "checkpoint", tensors, metadata)
    assert resume("train.max_updates=3").updates == 3
    os.renames("run", "elsewhere/run")
    assert resume("train.max_updates=4", run="elsewhere/run").updates == 4


@pytest.mark.parametrize("command", [["eval", "run"], ["train", "--resume", "run", "--set", "train.epochs=2"]])
def test_the_advice_for_moved_data_works(command):
    train(classifier(train={"epochs": 1}), "run")
    os.rename("data.npz", "moved.npz")
    advice = "--set data.train=PATH --set data.test=PATH"
    assert advice in run_command(*command, status=2).stderr
    run_command(*command, *advice.replace("PATH", "moved.npz").split())


def test_an_old_checkpoint_that_is_in_use_goes_at_a_later_save(monkeypatch):
    def unlink(path, missing_ok=False):
        if path.name.startswith("checkpoint-"):
            raise PermissionError(errno.EACCES, "in use", str(path))
        real(path, missing_ok)

    real = Path.unlink
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink)
        train(classifier(), "run")
    assert len(checkpoints("run")) > 2
    resume("train.epochs=4")
    assert len(checkpoints("run")) == 2
