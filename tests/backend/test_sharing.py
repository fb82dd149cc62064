"""Threads that divide each operation give what one thread gives, and the planner picks them where they pay."""

import json
from pathlib import Path

import numpy as np
import pytest
from compiled import conv, dense, normal, noting_programs, training_program
from plain_networks import check_network
from trained_runs import run_command

from trainctl import Module
from trainctl.backend.plan import describe
from trainctl.backend.switches import switched
from trainctl.core import machine
from trainctl.core.errors import UsageError

NETWORKS = {
    "by rows and by columns": ([dense(200), dense(3), dense(131, activation="softmax")], (1, 43, 70), None),
    "fewer rows than threads": ([dense(300), "layer_norm", dense(5)], (2, 9), None),
    "patches that overlap": (
        [conv(5, 5, dilation=2, padding=3), conv(70, stride=2, activation="tanh"), "batch_norm"],
        (1, 3, 41, 6),
        None,
    ),
    "groups": ([conv(6, groups=3, padding=1), conv(6, groups=6), {"type": "scale"}], (2, 3, 23, 5), None),
    "pooling": ([{"type": "max_pool2d", "size": 2}, {"type": "avg_pool2d", "size": 2}, dense(4)], (7, 5, 9, 8), None),
    "ragged steps": (
        [
            {"type": "conv1d", "channels": 9, "kernel": 4, "padding": 2},
            {"type": "dropout", "rate": 0.3},
            {"type": "gru", "hidden_size": 45, "bidirectional": True},
            "global_avg_pool",
        ],
        (3, 37, 5),
        [37, 1, 11],
    ),
}


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("name", NETWORKS)
def test_divided_operations_are_right(name, threads):
    layers, shape, lengths = NETWORKS[name]
    with switched(sharing="operations"), noting_programs() as programs:
        check_network(layers, normal(*shape), lengths, threads=threads)
    assert {program.job.lanes.threads_each for program in programs} == {threads}


WIDE, SMALL = [dense(4096)] * 3, [dense(128), dense(64), dense(10)]


@pytest.mark.parametrize(
    ("layers", "dims", "batch_size", "threads", "sharing"),
    [
        ([dense(1024)] * 3, (1024, 1024), 1, 2, "operations"),  # one long example
        ([dense(1024)] * 3, (256, 1024), 3, 2, "operations"),  # three do not halve
        ([dense(256)] * 3, (256, 256), 8, 2, "examples"),
        (WIDE, (4096,), 2048, 8, "operations"),  # a large gradient
        (WIDE, (4096,), 2048, 1, "examples"),
        ([conv(512)] * 3, (512, 16, 16), 1, 2, "operations"),
        ([conv(512)] * 3, (512, 16, 16), 8, 2, "operations"),
        ([conv(512)] * 3, (512, 16, 16), 8, 8, "examples"),  # not all of a convolution is divided
        (SMALL, (784,), 100, 2, "examples"),
        (SMALL, (784,), 1, 2, "examples"),  # too little work for the barriers
        ([{"type": "lstm", "hidden_size": 1024}], (64, 1024), 32, 8, "examples"),  # one thread would take the steps
    ],
)
def test_the_planner_chooses_from_the_sizes(layers, dims, batch_size, threads, sharing):
    assert describe(training_program(layers, dims, batch_size, threads))["sharing"] == sharing


@pytest.mark.parametrize(
    ("layers", "dims", "batch_size", "threads"),
    [
        ([dense(16), dense(10)], (8,), 4, 1),
        (SMALL, (784,), 100, 4),
        ([dense(256)] * 12, (64, 256), 16, 8),  # nine would repay, but each of eight has as few examples
        ([conv(32)] * 3, (32, 32, 32), 64, 16),
        ([dense(1024)] * 3, (1024, 1024), 1, 16),  # they divide each operation
    ],
)
def test_training_takes_only_the_threads_that_repay(monkeypatch, layers, dims, batch_size, threads):
    monkeypatch.setattr(machine, "usable_cpus", lambda cores: 16)
    np.savez("data.npz", x=np.zeros((batch_size, *dims), np.float32), y=np.arange(batch_size) * 1.0)
    pool = ["global_avg_pool"] * (len(dims) > 1)
    config = {"data": {"source": "npz", "train": "data.npz"}, "network": [*layers, *pool, dense(1)], "loss": "mse"}
    Path("c.yaml").write_text(json.dumps(config | {"optimizer": "sgd", "train": {"batch_size": batch_size}}))

    def planned(*options):
        return json.loads(run_command("summary", "c.yaml", "--plan", "--json", *options).stdout)["plan"]["threads"]

    assert planned() == threads
    assert planned("--threads", 3) == 3


def test_threads_that_divide_share_one_gradient_and_one_set_of_buffers():
    one, eight = (describe(training_program(WIDE, (4096,), 2048, threads)) for threads in (1, 8))
    assert eight["gradient_bytes"] < 1.01 * one["gradient_bytes"]
    assert eight["buffer_bytes"] < 1.05 * one["buffer_bytes"]


def test_an_unknown_way_of_sharing_is_refused(monkeypatch):
    monkeypatch.setenv("TRAINCTL_SHARING", "rows")
    with pytest.raises(UsageError, match="examples or operations"):
        Module(SMALL, (3,)).forward(np.ones((1, 3)))
