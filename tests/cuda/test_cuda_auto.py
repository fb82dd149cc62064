"""`auto` takes a GPU for large jobs, and says why it does or does not."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from emulator import Emulator
from test_cuda_errors import no_library
from test_cuda_training import config

import trainctl
from trainctl.backend import choice
from trainctl.cli.main import main


@pytest.fixture
def small_jobs_gain(monkeypatch):
    monkeypatch.setattr(choice, "_LEAST_WORK", 10_000)
    monkeypatch.setattr(choice, "_LEAST_IN_A_BATCH", 1000)


def layout(*overrides):
    Path("config.yaml").write_text(json.dumps(config(train={"epochs": 1, "threads": 1})))
    arguments = ["train", "config.yaml", "--out", "run", "--overwrite", *(f"--set={each}" for each in overrides)]
    return " ".join(CliRunner().invoke(main, arguments, catch_exceptions=False).output.split()).partition("Layout ")[2]


def test_a_small_job_stays_on_the_cpu():
    assert layout().startswith("1 thread on the CPU: the job is too small")


@pytest.mark.usefixtures("small_jobs_gain")
@pytest.mark.parametrize(
    ("library", "overrides", "wanted"),
    [
        (Emulator, [], "cuda:0 on a GPU: the job is large enough"),
        (Emulator, ["train.batch_size=1"], "1 thread on the CPU: a batch is too small"),
        (Emulator, ["kvstore.contexts=2"], "2 contexts, 1 thread on the CPU: a batch is too small"),
        (no_library, [], "1 thread on the CPU: A GPU needs NVIDIA's driver, which is not installed"),
        (lambda: Emulator(capability=(7, 5)), [], "1 thread on the CPU: cuda:0 (Emulator) has compute capability 7.5"),
        (lambda: Emulator(memory=1 << 20), [], "1 thread on the CPU: The job needs"),
    ],
)
def test_a_large_job_takes_a_gpu_that_can_take_it(library, overrides, wanted, other_driver):
    other_driver(library)
    assert layout(*overrides).startswith(wanted)


@pytest.mark.usefixtures("small_jobs_gain")
def test_a_model_moves_there_for_many_rows(other_driver):
    trainctl.train(config(), "run", ["train.device=cpu"])
    emulator, x = Emulator(memory=3 << 30), np.ones((300, 5), np.float32)
    other_driver(lambda: emulator)
    model = trainctl.load("run")
    few = model.predict(x[:2]).outputs
    assert not emulator.launches
    np.testing.assert_allclose(model.predict(x).outputs[:2], few, rtol=1e-5)
    assert emulator.launches
    other_driver(no_library)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(x[:2]).outputs, few)


@pytest.mark.usefixtures("small_jobs_gain")
def test_a_wide_output_counts_towards_the_memory(other_driver):
    other_driver(lambda: Emulator(memory=300 << 20))
    wide = "network.dense2.units=200000", "network.dense1.units=1", "train.batch_size=45"
    assert layout(*wide).startswith("1 thread on the CPU: The job needs")
