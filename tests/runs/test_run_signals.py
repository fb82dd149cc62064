"""Ctrl-C, SIGTERM and SIGKILL lose nothing."""

import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from small_runs import PATIENCE, TRAINCTL, assert_same_bits, classifier, records, run_process, wait_for, write_config

from trainctl.runs.api import train
from trainctl.runs.observer import Observer

STUCK_IN_COMPILED_CODE = """
import ctypes
from trainctl.runs.signals import Signals

signals, libc, mutex = Signals(), ctypes.CDLL(None), ctypes.create_string_buffer(256)
libc.pthread_mutex_init(mutex, None)
with signals.watching():
    signals.defer_to(lambda: print("asked to stop", flush=True))
    libc.pthread_mutex_lock(mutex)
    print("stuck", flush=True)
    libc.pthread_mutex_lock(mutex)
"""


def test_sigkill_at_seeded_moments_changes_no_bit():
    config = write_config(classifier(train={"epochs": 4, "checkpoint_every": 2}, optimizer={"learning_rate": 0.2}))
    train(config, "unbroken")
    killed = run_process(sys.executable, Path(__file__).with_name("killed_runs.py"), config, "run", 1)
    assert killed.returncode == 0, killed.stderr
    assert set(killed.stdout.split()) == {"training", "writing", "syncing", "renaming", "removing"}
    assert_same_bits("run", "unbroken")
    assert [path.name for path in Path("run").rglob(".*")] == [".lock"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_and_prints_how_to_resume(number, status):
    config = write_config(classifier(train={"epochs": 10**6, "checkpoint_every": 0}))
    command = [*TRAINCTL, "train", config, "--out", "my run", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: records("my run"), process)
            process.send_signal(number)
            printed, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert (process.returncode, printed) == (status, "")
    assert "trainctl train --resume 'my run'" in errors and "Traceback" not in errors
    epochs = [f"train.epochs={len(records('my run')) + 2}"]
    train(out="my run", overrides=epochs, resume=True)
    train(config, "unbroken", epochs)
    assert_same_bits("my run", "unbroken")


@pytest.mark.parametrize("moment", ["began", "advanced", "validation", "test"])
def test_a_signal_in_any_phase_raises_keyboard_interrupt_and_changes_no_bit(moment):
    class Interrupter(Observer):
        def at(self, name):
            if name == moment:
                signal.raise_signal(signal.SIGINT)

        def began(self, plan):
            self.at("began")

        def advanced(self, position, loss):
            self.at("advanced")

        def evaluating(self, split):
            self.at(split)

    handler = signal.getsignal(signal.SIGINT)
    train(classifier(), "unbroken")
    with pytest.raises(KeyboardInterrupt, match="--resume run"):
        train(classifier(), "run", observer=Interrupter())
    assert signal.getsignal(signal.SIGINT) is handler
    train(out="run", resume=True)
    assert_same_bits("run", "unbroken")


def test_a_second_ctrl_c_exits_even_from_compiled_code():
    with subprocess.Popen([sys.executable, "-c", STUCK_IN_COMPILED_CODE], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "stuck\n"
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "asked to stop\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.1)
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == 130
        finally:
            process.kill()


WITH_A_POOL = """
import multiprocessing, os, signal, sys, time, trainctl
from trainctl.runs import signals

fork, kept = multiprocessing.get_context("fork"), []

def in_a_pool(record):
    with fork.Pool(2) as pool:  # which ends by sending SIGTERM to its workers
        assert pool.apply(signal.getsignal, [signal.SIGTERM]) == signal.SIG_DFL
    with fork.Pool(2):  # and here before they have begun
        pass

def in_a_pool_that_stays(record):
    kept.append(fork.Pool(1))
    kept[-1].apply(abs, [1])

def in_a_pool_that_gets_the_signal_too(record):
    signals.CALLBACK_SECONDS = 0.05
    with fork.Pool(1) as pool:
        pool.apply(os.killpg, [0, signal.SIGTERM])

try:
    print(trainctl.train("config.yaml", "run", callbacks=[globals()[sys.argv[1]]]).status)
except KeyboardInterrupt as stop:
    print(stop)
print(trainctl.train(out="run", resume=True).status)
"""


@pytest.mark.parametrize(
    ("callback", "said"),
    [
        ("in_a_pool", "finished"),
        ("in_a_pool_that_stays", "finished"),
        ("in_a_pool_that_gets_the_signal_too", "Interrupted, and saved"),
    ],
)
def test_forked_workers_have_neither_the_runs_signals_nor_its_lock(callback, said):
    train(write_config(classifier()), "unbroken")
    done = run_process(sys.executable, "-c", WITH_A_POOL, callback, start_new_session=True)
    assert done.stdout.startswith(said) and done.stdout.endswith("\nfinished\n"), done.stderr
    assert_same_bits("run", "unbroken")


def test_training_works_off_the_main_thread():
    thread = threading.Thread(target=train, args=(classifier(), "run"))
    thread.start()
    thread.join()
    assert len(records("run")) == 3
