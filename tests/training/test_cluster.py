import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from launchers import MPIEXEC

from trainctl.training.cluster import Cluster

SCENARIOS = Path(__file__).with_name("cluster_scenarios.py")


def launch(ranks, *scenario):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, SCENARIOS, *scenario]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_alone_every_collective_is_the_identity():
    cluster, array = Cluster.join(), np.arange(4.0)
    with cluster.guard():
        cluster.sum(array)
        cluster.plan_sum(array)()
        cluster.plan_gather(array, [4])()
        cluster.share_array(array)
        cluster.barrier()
    assert (cluster.rank, cluster.size, cluster.local_size, cluster.bytes_sent) == (0, 1, 1, 0)
    assert cluster.concatenate(array)[0].tolist() == cluster.gather_all(array)[0].tolist() == [0, 1, 2, 3]
    assert cluster.share("x") == "x"
    assert cluster.gather_json(1) == [1]


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.ranks
def test_collectives_give_the_same_bits_on_every_rank(ranks):
    done = launch(ranks, "collectives")
    assert (done.returncode, done.stdout, done.stderr) == (0, "all collectives agree\n", "")


@pytest.mark.parametrize(
    ("scenario", "status", "message"),
    [
        (["one_fails", "0"], 2, "Error: the cause\n"),
        (["one_fails", "2"], 2, "Error: the cause (On rank 2, host"),
        (["all_fail"], 1, "Error: the cause\n"),
        (["fails_last"], 1, "Error: the cause.\n"),
    ],
)
@pytest.mark.ranks
def test_a_failure_ends_all_ranks_and_is_printed_once(scenario, status, message):
    done = launch(3, *scenario)
    assert (done.returncode, done.stdout) == (status, "")
    assert done.stderr.startswith(message)
    assert done.stderr.count("\n") == 1


@pytest.mark.ranks
def test_a_rank_that_does_not_answer_is_aborted():
    done = launch(3, "peer_is_stuck")
    assert done.returncode in (2, 9)  # MPICH's launcher reports the abort's code, or the SIGKILL of a stuck rank
    assert done.stderr.count("the cause") == 1


@pytest.mark.ranks
def test_collectives_work_again_after_a_caught_failure():
    done = launch(3, "recovers")
    assert (done.returncode, done.stdout, done.stderr) == (0, "recovered\n", "")


@pytest.mark.parametrize("setting", ["TRAINCTL_VECTOR_WIDTH=4", "NUMBA_CPU_NAME=generic", "THREADS=3"])
@pytest.mark.ranks
def test_unlike_ranks_keep_the_same_bits_under_clipping(setting):
    """A generic x86 has no fused multiply-add."""
    done = launch(2, "unlike_ranks", setting)
    assert (done.returncode, done.stdout) == (0, "all weights agree\n"), done.stderr
