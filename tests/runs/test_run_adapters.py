"""Transformers as whole runs: any cut of the window, resuming, LoRA rules, and frozen weights stored once."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from small_runs import assert_same_bits, checkpoints, classifier, largest_difference, tagger, tensors, write_config
from trained_runs import run_command

import trainctl
from trainctl.backend.switches import switched
from trainctl.core import machine
from trainctl.core.errors import TrainctlError, UsageError
from trainctl.store.folder import RunFolder
from trainctl.store.tensor_file import read_tensors

LORA = {"match": "*.in_proj_weight", "lora": {"rank": 2}}


def transformer(**sections):
    """With shuffling, buckets, and dropout on the attention weights and elsewhere."""
    rotary = {"type": "attention", "heads": 4, "kv_heads": 2, "rotary": 100, "causal": True, "dropout": 0.2}
    network = [
        {"type": "embedding", "input_dim": 50, "output_dim": 8, "sparse_grad": True},
        {"type": "position", "max_length": 11},
        {"type": "transformer", "name": "enc", "heads": 2, "dropout": 0.2},
        {"type": "block", "name": "mix", "repeat": 2, "residual": True, "layers": ["rms_norm", rotary]},
        {"type": "dense", "name": "out", "units": 4},
    ]
    return tagger(optimizer={"epsilon": 0.01}, **sections) | {"network": network}


def test_every_cut_gives_the_same_weights():
    def run(name, batch_size, threads, contexts=1):
        train = {"batch_size": batch_size, "accumulation_steps": 10 // batch_size, "threads": threads}
        return trainctl.train(transformer(params=[LORA], train=train, kvstore={"contexts": contexts}), name).run

    whole = run("whole", 10, 1)
    assert largest_difference(whole, run("cut", 2, 2)) < 1e-5
    assert largest_difference(whole, run("contexts", 5, 3, contexts=3)) < 1e-5
    with switched(sharing="operations", poison=True):
        assert largest_difference(whole, run("divided", 5, 3)) < 1e-5


def test_resuming_gives_the_same_bits():
    config = transformer(params=[LORA])
    run_command("train", write_config(config), "--out", "run", "--set", "train.max_updates=7")
    assert (
        "lora.rank from 2 to 3"
        in run_command("train", "--resume", "run", "--set", "params.0.lora.rank=3", status=2).stderr
    )
    run_command("train", "--resume", "run")
    assert_same_bits("run", trainctl.train(config, "unbroken").run)


def test_adapters_start_fresh_and_train_in_place_of_their_matrices():
    base = tensors(trainctl.train(transformer(), "base").run)
    rules = [{"match": "*", "grad_req": "null"}, LORA | {"match": "enc.*"}]
    config = transformer(init_from="base", params=rules)
    trainctl.train(config | {"train": config["train"] | {"epochs": 0}}, "start")
    x = {"x": np.arange(9)[None]}
    np.testing.assert_array_equal(*(trainctl.load(run).predict(x).outputs for run in ("start", "base")))

    tuned, start = tensors(trainctl.train(config, "tuned").run), tensors("start")
    matrices = ("self_attn.in_proj_weight", "self_attn.out_proj.weight", "linear1.weight", "linear2.weight")
    adapters = {f"enc.layers.0.{matrix}.lora_{part}" for matrix in matrices for part in "ab"}
    assert tuned.keys() - base.keys() == adapters == {n for n in tuned if not np.array_equal(tuned[n], start[n])}
    with pytest.raises(UsageError, match="repeat its `lora` rules"):
        trainctl.train(transformer(init_from="tuned"))


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([{"match": "*.lora_b", "lr_mult": 2}, LORA], "move this one down"),
        ([LORA | {"match": "*.bias"}], "nothing that lora can adapt"),
        ([LORA | {"match": "embedding1.*"}], "nothing that lora can adapt"),
        ([LORA | {"from_epoch": 2}], "applies to the whole run"),
    ],
)
def test_bad_rules_are_refused(rules, message):
    with pytest.raises(UsageError, match=message):
        trainctl.train(transformer(params=rules))


def mostly_frozen(**sections):
    wide = [{"type": "dense", "name": name, "units": 520, "activation": "tanh"} for name in ("first", "wide")]
    network = [*wide, {"type": "dense", "name": "out", "units": 3}]
    return classifier(network=network, params=[{"match": "wide.*", "grad_req": "null"}], **sections)


def stored_names(run):
    return {name for path in checkpoints(run) for name in read_tensors(path).tensors}


@pytest.mark.parametrize("stop", [0, 4, 13])
def test_frozen_weights_are_written_once_and_the_run_resumes(stop):
    config = mostly_frozen(optimizer={"learning_rate": 0.3}, train={"early_stopping": {"patience": 5}})
    run_command("train", write_config(config), "--out", "run", "--set", f"train.max_updates={stop}")
    frozen = RunFolder(Path("run")).frozen_file
    written = frozen.stat()
    run_command("train", "--resume", "run")
    assert_same_bits("run", trainctl.train(config, "unbroken").run)
    assert (frozen.stat().st_ino, frozen.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)
    assert read_tensors(frozen).tensors.keys() == {"wide.weight", "wide.bias"}
    assert {name for name in stored_names("run") if "wide" in name} == {
        "trainer/wide.weight.count",
        "trainer/wide.bias.count",
    }

    run_command("train", write_config(classifier()), "--out", "run", "--overwrite")
    assert not frozen.exists()


def test_a_weight_that_thaws_on_resuming_is_kept_even_when_frozen_again():
    config = mostly_frozen()
    run_command("train", write_config(config), "--out", "run", "--set", "train.max_updates=9")
    run_command("train", "--resume", "run", "--set", "params.0.until_epoch=1", "--set", "train.max_updates=18")
    for stop in (20, "null"):
        run_command(
            "train", "--resume", "run", "--set", "params.0.until_epoch=null", "--set", f"train.max_updates={stop}"
        )
    config["params"].append({"match": "wide.*", "grad_req": "add", "from_epoch": 2, "until_epoch": 2})
    assert_same_bits("run", trainctl.train(config, "unbroken").run)


def test_a_lost_or_foreign_file_of_frozen_weights_is_an_error():
    for seed in (1, 2):
        trainctl.train(mostly_frozen(seed=seed, train={"max_updates": 1}), f"run{seed}")
    frozen = RunFolder(Path("run1")).frozen_file
    shutil.copy(RunFolder(Path("run2")).frozen_file, frozen)
    assert "another run" in run_command("train", "--resume", "run1", status=2).stderr
    frozen.write_text("mine")
    assert "frozen weights" in run_command("train", "--resume", "run1", status=2).stderr
    run_command("train", write_config(classifier()), "--out", "run1", "--overwrite", status=2)
    assert frozen.read_text() == "mine"


def test_a_model_that_cannot_fit_is_refused_with_advice_that_works(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 40 << 20)
    network = [
        {"type": "block", "repeat": 5, "layers": [{"type": "dense", "units": 1000}]},
        {"type": "dense", "units": 3},
    ]
    config = classifier(network=network, train={"epochs": 1})
    with pytest.raises(TrainctlError, match="lora"):
        trainctl.train(config, "run")
    assert not Path("run").exists()
    assert trainctl.train(config | {"params": [{"match": "block1.*", "lora": {"rank": 8}}]}, "run").status == "finished"
