"""Real MPI ranks, started by mpiexec on this host."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import filelock
import numpy as np
import pytest
from launchers import MPIEXEC
from small_runs import (
    PATIENCE,
    TRAINCTL,
    assert_same_bits,
    checkpoints,
    classifier,
    largest_difference,
    records,
    run_process,
    tagger,
    wait_for,
    write_config,
    write_vectors,
)

from trainctl.core.machine import available_cpus
from trainctl.runs.api import train

pytestmark = pytest.mark.ranks


def on_ranks(count, *arguments):
    return run_process(MPIEXEC, "-n", count, *TRAINCTL, "train", *arguments)


def on_two_hosts(*arguments):
    """Each rank works in a folder of its own, and so sees only its own files."""
    first, second = (["-n", 1, "-wdir", Path(host).absolute(), *TRAINCTL, "train", *arguments] for host in "ab")
    return run_process(MPIEXEC, *first, ":", *second)


def make_hosts(config):
    for host in "ab":
        Path(host).mkdir()
        write_vectors(f"{host}/data.npz")
        write_config(config | {"data": config["data"] | {"train": "data.npz", "test": "data.npz"}}, f"{host}/c.yaml")


@contextmanager
def endless_run(**settings):
    """Yields the launcher of three ranks, and the last one's process id, once an epoch is done."""
    config = write_config(classifier(train={"epochs": 10**6} | settings))
    noting_pid = ["sh", "-c", 'echo $$ > "pid$PMI_RANK$OMPI_COMM_WORLD_RANK"; exec "$@"', "sh"]
    command = [MPIEXEC, "-n", "3", *noting_pid, *TRAINCTL, "train", config, "--out", "run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: len(records("run")) > 1, process)
            yield process, int(Path("pid2").read_text())
        finally:
            process.terminate()
    # Open MPI's launcher may end before the ranks that it has killed, one of which has the run's lock.
    with filelock.FileLock("run/.lock", timeout=PATIENCE):
        pass


def assert_same_records(run, other):
    assert records(run) == [pytest.approx(record, abs=1e-4) for record in records(other)]


def test_threads_contexts_and_ranks_agree():
    config = write_config(tagger(train={"threads": None}, metrics=["accuracy", "macro_f1"]))
    alone = train(config, "1 thread", ["train.threads=1"])
    train(config, "start", ["train.epochs=0"])
    train(config, "5 threads", ["train.threads=5"])
    train(config, "3 contexts", ["kvstore.contexts=3"])
    ranks = on_ranks(3, config, "--out", "3 ranks", "--json")
    assert ranks.returncode == 0, ranks.stderr
    for run in ("5 threads", "3 contexts", "3 ranks"):
        assert largest_difference(run, "1 thread") < 1e-4 < largest_difference(run, "start") / 100
        assert_same_records(run, "1 thread")
    assert json.loads(ranks.stdout)["test_loss"] == pytest.approx(alone.test["test_loss"], abs=1e-4)
    assert ranks.stderr.count("epoch 2/2") == ranks.stderr.count("lazy updates") == 1
    assert f"3 ranks, {max(1, available_cpus() // 3)} thread" in ranks.stderr


def test_only_rank_0_needs_the_run_folder_and_init_from():
    store = {"update_on_kvstore": True, "compression": {"threshold": 0.1}}
    make_hosts(classifier(init_from="trunk", kvstore=store))
    train(classifier(train={"epochs": 1}), "a/trunk")
    for arguments in (
        ["c.yaml", "--out", "unbroken"],
        ["c.yaml", "--out", "run", "--set", "train.max_updates=13"],
        ["--resume", "run"],
    ):
        done = on_two_hosts(*arguments)
        assert done.returncode == 0, done.stderr
        assert done.stderr.count("compression changes") == 1
    assert sorted(os.listdir("b")) == ["c.yaml", "data.npz"]
    assert_same_bits("a/run", "a/unbroken")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: write_vectors("b/data.npz", seed=1), "different data"),
        (lambda: Path("b/c.yaml").write_text(Path("b/c.yaml").read_text().replace("seed: 3", "seed: 4")), "seed from"),
        (lambda: os.remove("b/data.npz"), "On rank 1"),
    ],
)
def test_a_rank_that_differs_ends_all_at_the_start(spoil, cause):
    make_hosts(classifier())
    spoil()
    done = on_two_hosts("c.yaml", "--out", "run")
    assert (done.returncode, done.stderr.count("Error:"), done.stderr.count(cause)) == (2, 1, 1), done.stderr
    assert not Path("a/run").exists()


def test_a_nan_on_one_rank_ends_all_and_is_said_once():
    np.savez("huge.npz", x=np.float32([[1], [1], [1], [3e38]]), y=np.zeros((4, 1), np.float32))
    data = {"source": "npz", "train": "huge.npz"}
    config = classifier(
        network=["scale"], loss="mse", train={"shuffle": False, "batch_size": 2, "accumulation_steps": 1}
    )
    done = on_ranks(2, write_config(config | {"data": data}))
    assert (done.returncode, done.stderr.count("Error:")) == (1, 1), done.stderr
    assert "update 2" in done.stderr and "scale1.weight" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_after_a_signal_to_one_rank_the_run_resumes_on_another_number(number):
    with endless_run() as (process, last_rank):
        os.kill(last_rank, number)
        errors = process.communicate(timeout=PATIENCE)[1]
    if number == signal.SIGTERM:
        assert (process.returncode, errors.count("--resume run")) == (143, 1), errors
    epochs = f"train.epochs={len(records('run')) + 2}"
    done = on_ranks(2, "--resume", "run", "--set", epochs)
    assert done.returncode == 0, done.stderr
    train("config.yaml", "unbroken", [epochs])
    assert largest_difference("run", "unbroken") < 1e-4
    assert_same_records("run", "unbroken")


def test_checkpoints_by_time_outlast_a_kill():
    with endless_run(checkpoint_every=0, checkpoint_seconds=0.05) as (process, last_rank):
        wait_for(lambda: any(path.stem != "checkpoint-000000" for path in checkpoints("run")), process)
        os.kill(last_rank, signal.SIGKILL)
        process.communicate(timeout=PATIENCE)
    epochs = f"train.epochs={len(records('run')) + 2}"
    train(out="run", resume=True, overrides=[epochs, "train.checkpoint_seconds=null"])
    train("config.yaml", "unbroken", [epochs])
    assert json.loads(Path("run/resumes.jsonl").read_text())["updates"] > 0
    assert largest_difference("run", "unbroken") < 1e-4
