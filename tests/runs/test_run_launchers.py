"""Which processes make up a run, and which cores they use, whatever the environment has inherited."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from launchers import MPIEXEC
from small_runs import PATIENCE, TRAINCTL, classifier, records, run_process, wait_for, write_config

import trainctl
from trainctl.core.errors import UsageError
from trainctl.core.failures import PeerError
from trainctl.runs import ranks
from trainctl.training.launcher import Launch, find_launch

SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
SRUN_PTY = {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0", "PMI_SIZE": "1", "PMI_RANK": "0"}
OPEN_MPI = "openmpi" in (MPIEXEC or "")
two_cores = pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="binds to cores")


@pytest.fixture
def environment(monkeypatch):
    """Sets variables, for a process without mpi4py."""
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    return lambda variables: [monkeypatch.setenv(*item) for item in variables.items()]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, None),  # the script of sbatch
        (SRUN_PTY | {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"}, Launch(2, 1)),
        (SRUN | {"PMI_SIZE": "4", "OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_RANK": "0"}, Launch(1, 0)),
        (SRUN | {"PMI_SIZE": "1", "PMI_RANK": "0", "MPI_LOCALNRANKS": "1"}, Launch(1, 0)),
        (SRUN | {"PMI_SIZE": "8", "PMI_RANK": "5"}, Launch(8, 5)),
        (SRUN_PTY | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "PMIX_RANK": "3"}, Launch(4, 3)),
        (SRUN, Launch(4, 0)),
        ({"PMIX_RANK": "2"}, Launch(None, 2)),
    ],
)
def test_the_innermost_launcher_counts(environment, variables, expected):
    environment(variables)
    assert find_launch() == expected


@pytest.mark.parametrize(
    ("variables", "store", "error"),
    [
        (SRUN, "dist_sync", UsageError),
        (SRUN, None, UsageError),
        (SRUN | {"SLURM_PROCID": "1"}, None, PeerError),
        (SRUN | {"PMI_SIZE": "4", "PMI_RANK": "0"}, None, UsageError),
        (SRUN | {"PMI_SIZE": "4", "PMI_RANK": "1"}, None, PeerError),
    ],
)
def test_separate_runs_never_pass_for_one_and_a_single_rank_says_why(environment, variables, store, error):
    environment(variables)
    with pytest.raises(error, match=r"\[mpi\].*kvstore.type: local"):
        trainctl.train(classifier(kvstore={"type": store}), "run")


def test_a_local_kvstore_opts_out(environment):
    environment(SRUN | {"PMI_SIZE": "4", "PMI_RANK": "3"})
    assert trainctl.Trainer([trainctl.Parameter("weight", (3,))], kvstore="local").cluster.size == 1
    trainctl.train(classifier(kvstore={"type": "local"}), "run")
    trainctl.train(out="run", resume=True, overrides=["train.epochs=4"])
    assert len(records("run")) == 4


@pytest.mark.parametrize("command", ["grad-check --mode eval", "profile"])
def test_other_commands_ignore_a_launcher(command):
    variables = os.environ | {"PMI_SIZE": "4", "PMI_RANK": "0"}
    done = run_process(*TRAINCTL, *command.split(), write_config(classifier()), env=variables)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a terminal")
@pytest.mark.parametrize(("has_terminal", "found"), [(True, "None"), (False, "size=4")])
def test_the_shell_of_srun_pty_is_no_rank_but_what_it_launches_is(has_terminal, found):
    variables = os.environ | SRUN | {"PMI_SIZE": "4", "SLURM_PTY_PORT": "1"}
    script = "import os; from trainctl.training.launcher import find_launch; "
    script += "os.login_tty(os.openpty()[1]); " if has_terminal else "os.setsid(); "
    run_process(sys.executable, "-c", script + "open('found', 'w').write(str(find_launch()))", env=variables)
    assert found in Path("found").read_text()


@pytest.mark.ranks
def test_inherited_variables_do_not_split_a_run():
    done = run_process(MPIEXEC, "-n", 2, *TRAINCTL, "train", write_config(classifier()), env=os.environ | SRUN_PTY)
    assert (done.returncode, len(os.listdir("runs"))) == (0, 1), done.stderr
    assert "2 ranks" in done.stderr


@pytest.mark.ranks
def test_with_a_local_kvstore_each_process_has_a_run_and_reports_it():
    config = write_config(classifier(kvstore={"type": "local"}))
    done = run_process(MPIEXEC, "-n", 2, *TRAINCTL, "train", config, "--json")
    assert (done.returncode, len(os.listdir("runs")), done.stdout.count('"status"')) == (0, 2, 2), done.stderr


@pytest.mark.ranks
def test_a_launcher_that_mpi_does_not_recognise_is_an_error():
    config = write_config(classifier(kvstore={"type": "dist_sync"}))
    done = run_process(*TRAINCTL, "train", config, env=os.environ | SRUN)
    assert (done.returncode, "started 4 processes, but MPI connects 1" in done.stderr) == (2, True), done.stderr


@pytest.mark.ranks
def test_a_missing_mpi_library_is_not_taken_for_a_missing_extra():
    variables = os.environ | {"PMI_SIZE": "2", "MPI4PY_LIBMPI": "absent.so"}
    done = run_process(*TRAINCTL, "train", write_config(classifier()), env=variables)
    assert (done.returncode, "cannot load an MPI library" in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("hosts", "warning"),
    [
        ([("a", [0], None), ("b", [0], None)], "on a are bound to 1 of its 16 cores"),  # Open MPI, up to two ranks
        ([("a", range(16), None), ("b", range(8), None)], "on b are bound to 8 of its 16 cores"),  # more: a socket each
        ([("a", [0], 16), ("b", [0], 16)], "on a are bound to 1 of"),
        ([("a", range(8), None), ("a", range(8, 16), None)], None),
        ([("a", range(8), 8)], None),
    ],
)
def test_cores_that_binding_leaves_idle_are_reported(hosts, warning, caplog):
    ranks._warn_of_idle_cores([ranks._Binding(host, list(cores), 16, threads) for host, cores, threads in hosts])
    assert [warning in message for message in caplog.messages] == [True] * (warning is not None)


@pytest.mark.ranks
@two_cores
def test_ranks_bound_to_one_core_are_warned_once():
    config, core = write_config(classifier(train={"threads": None})), min(os.sched_getaffinity(0))
    bound = run_process(MPIEXEC, "-n", 2, "taskset", "-c", core, *TRAINCTL, "train", config)
    free = run_process(MPIEXEC, "-n", 2, "--bind-to", "none", *TRAINCTL, "train", config)
    assert [(done.returncode, done.stderr.count("stay idle")) for done in (bound, free)] == [(0, 1), (0, 0)]


@pytest.mark.ranks
@pytest.mark.skipif(not OPEN_MPI, reason="make test-mpi")
@two_cores
def test_open_mpi_binds_unless_it_is_told_not_to():
    config = write_config(classifier(train={"threads": None}))
    for flags, warnings in (([], 1), (["--map-by", "ppr:1:node", "--bind-to", "none"], 0)):
        done = run_process(MPIEXEC, "-n", 1, *flags, *TRAINCTL, "train", config)
        assert (done.returncode, done.stderr.count("stay idle")) == (0, warnings), done.stderr


ONE_SLOW_UPDATE = """
import os, pathlib, time, trainctl

class Slow(trainctl.Optimizer):
    def update(self, *arguments, **named):
        if os.environ["OMPI_COMM_WORLD_RANK"] == "0" and os.path.exists("slow") and not os.path.exists("updating"):
            pathlib.Path("updating").touch()
            time.sleep(7)

trainctl.train("config.yaml", "run", optimizer=Slow())
"""


@pytest.mark.ranks
@pytest.mark.skipif(not OPEN_MPI, reason="make test-mpi")
@pytest.mark.parametrize(("flags", "is_saved"), [([], False), (["--mca", "odls_base_sigkill_timeout", "5"], True)])
def test_open_mpi_waits_for_a_slow_update_only_if_it_is_told_to(flags, is_saved):
    write_config(classifier(train={"epochs": 10**6, "checkpoint_every": 0}))
    with subprocess.Popen([MPIEXEC, "-n", "2", *flags, sys.executable, "-c", ONE_SLOW_UPDATE]) as process:
        wait_for(lambda: records("run"), process)
        Path("slow").touch()
        wait_for(Path("updating").exists, process)
        process.terminate()
        process.wait(PATIENCE)
    assert Path("run/checkpoints/checkpoint-000001.safetensors").exists() == is_saved
