"""Run on every rank by test_cluster.py, as a subcommand of the real command line: cluster_scenarios.py NAME [ARG]."""

import errno
import os
import sys
import time

import click
import numpy as np
from numpy.testing import assert_array_equal

from trainctl.cli import main
from trainctl.core.errors import DataError, DivergenceError
from trainctl.core.failures import PeerError
from trainctl.runs import builder
from trainctl.runs.api import train
from trainctl.runs.setup import build_module
from trainctl.training import messenger
from trainctl.training.cluster import Cluster


def values(rank, count, dtype=np.float32):
    return (np.random.default_rng(rank).normal(size=count) * 10.0**rank).astype(dtype)


def in_rank_order(cluster, count, dtype=np.float32):
    total = values(0, count, dtype)
    for rank in range(1, cluster.size):
        total += values(rank, count, dtype)
    return total


def collectives(cluster):
    rank, size = cluster.rank, cluster.size
    assert cluster.local_size == size
    assert Cluster.join() is cluster
    for limit in (2**30, 1001):  # the small one cuts messages up as the count limit does, in the middle of values too
        messenger.MAX_MESSAGE_BYTES = limit
        for count, dtype in [(0, np.float32), (1, np.float64), (7, np.int64), (50_001, np.float32)]:
            array = values(rank, count, dtype)
            cluster.sum(array)
            assert_array_equal(array, in_rank_order(cluster, count, dtype))

        counts = [0, *[3000] * (size - 1)]
        array, start = values(rank, sum(counts)), sum(counts[:rank])
        total = in_rank_order(cluster, sum(counts))
        scatter, gather = cluster.plan_sum_scatter(array, counts), cluster.plan_gather(array, counts)
        for _ in range(2):  # a plan outlasts its call, and the guarded block
            array[:] = values(rank, sum(counts))
            with cluster.guard():
                scatter()
                assert_array_equal(array[start : start + counts[rank]], total[start : start + counts[rank]])
                gather()
            assert_array_equal(array, total)

        rows = cluster.gather_all(values(rank, 600 * rank).reshape(-1, 3))
        for peer in range(size):
            assert_array_equal(rows[peer], values(peer, 600 * peer).reshape(-1, 3))
        ids, joined = cluster.concatenate(np.full(200 * rank, rank), rows[rank])
        assert_array_equal(joined, np.concatenate(rows))
        assert_array_equal(ids, np.repeat(range(size), np.arange(size) * 200))

    strided = values(rank, 12).reshape(3, 4).T
    cluster.sum(strided)
    assert_array_equal(strided, in_rank_order(cluster, 12).reshape(3, 4).T)
    array = values(rank, 5000)
    cluster.share_array(array)
    assert_array_equal(array, values(0, 5000))
    assert cluster.share({"from": rank, "text": "é"}) == {"from": 0, "text": "é"}
    assert cluster.gather_json(["x"] * rank) == [["x"] * peer for peer in range(size)]

    before = cluster.bytes_sent
    cluster.sum(np.zeros(30_000 * size, np.float32))
    assert cluster.bytes_sent - before == 2 * (size - 1) * 30_000 * 4
    cluster.barrier()
    if rank == 0:
        print("all collectives agree")


def one_fails(cluster, rank):
    with cluster.guard(), cluster.guard():
        if cluster.rank == int(rank):
            raise DataError("the cause")
        cluster.sum(np.zeros(3_000_000, np.float32))
    print("went on")


def all_fail(cluster):
    with cluster.guard():
        raise DivergenceError("the cause")


def fails_last(cluster):
    with cluster.guard():
        if cluster.rank == 0:
            time.sleep(0.1)
            raise OSError(errno.ENOSPC, "the cause")
    print("went on")


def peer_is_stuck(cluster):
    messenger.GRACE_SECONDS = 0.3
    with cluster.guard():
        if cluster.rank == 1:
            raise DataError("the cause")
        time.sleep(600)


def unlike_ranks(cluster, setting):
    """The last rank has the setting."""
    if cluster.rank:
        os.environ.update([setting.split("=")])
    network = [
        {"type": "embedding", "input_dim": 30, "output_dim": 37, "sparse_grad": True},
        "last_step",
        {"type": "dense", "units": 45, "use_bias": False},
        "batch_norm",
        {"type": "dense", "units": 3},
    ]
    random, path, modules = np.random.default_rng(0), f"data{cluster.rank}.npz", []
    np.savez(path, x=random.integers(0, 30, (200, 4)), y=random.integers(0, 3, 200))
    config = {
        "data": {"source": "npz", "train": path},
        "network": network,
        "loss": "softmax_cross_entropy",
        "optimizer": {"type": "adam", "clip_global_norm": 0.01},
        "train": {"epochs": 2, "batch_size": 10, "threads": int(os.environ.get("THREADS", 1))},
    }
    builder.build_module = lambda *given, **named: modules.append(build_module(*given, **named)) or modules[0]
    train(config, "run")
    for name, tensor in modules[0].state_dict().items():
        assert_array_equal(*cluster.gather_all(np.atleast_1d(tensor)), err_msg=name)
    if cluster.rank == 0:
        print("all weights agree")


def recovers(cluster):
    try:
        with cluster.guard():
            if cluster.rank == 0:
                raise DataError("the cause")
            cluster.sum(np.full(4, 100.0))
    except (DataError, PeerError) as error:
        assert error.exit_code == 2
    with cluster.guard():
        array = np.ones(4)
        cluster.sum(array)
    assert_array_equal(array, np.full(4, cluster.size))
    if cluster.rank == 0:
        print("recovered")


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    scenario = click.Command("train", callback=lambda: globals()[name](Cluster.join(), *arguments))
    main.main.get_command = lambda *_: scenario
    sys.argv[1:] = ["train"]
    main.run()
