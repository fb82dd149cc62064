"""The examples in the pages on training, runs and clusters work as printed."""

import json
import os
import re
import shlex
import shutil
import sys
import zlib
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from launchers import MPIEXEC
from safetensors import safe_open
from small_runs import checkpoints, records, run_process, write_config

from trainctl.cli.main import main
from trainctl.runs.api import train

DOCS = Path(__file__).parents[2] / "docs"
PROGRAMS = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def blocks(language, *pages):
    text = "".join((DOCS / f"{page}.md").read_text(encoding="utf-8") for page in pages)
    found = re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)
    assert found
    return found


@pytest.fixture(autouse=True)
def config():
    Path("new.csv").write_text("size,label\n" + "".join(f"{n % 4 + n / 99},{'abcd'[n % 4]}\n" for n in range(40)))
    config = {
        "data": {"source": "table", "train": "new.csv", "target": "label", "validation": 0.2},
        "network": [{"type": "dense", "name": "fc1", "units": 8}, {"type": "dense", "units": "auto"}],
        "loss": "softmax_cross_entropy",
        "optimizer": "adam",
        "train": {"epochs": 3},
    }
    write_config(config)
    return config


@pytest.mark.parametrize("section", blocks("yaml", "training", "clusters"), ids=lambda text: text.split(":")[0])
def test_each_config_section_trains(config, section):
    train(config, "runs/base")
    ending = train(config | yaml.safe_load(section), "run")
    assert (ending.last_epoch or ending.record["epoch"]) >= 3


def test_the_commands_run_in_order_and_the_model_loads():
    for line in "".join(blocks("sh", "training", "runs")).splitlines():
        if "model.safetensors" in line:
            shutil.copy("runs/wide/model.safetensors", ".")
        done = CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)
        assert done.exit_code == 0, done.output
    assert len(records("runs/wide")) == 20
    names = {}
    exec(*blocks("python", "runs"), names)
    assert names["tensors"]["fc1.weight"].shape == (256, 1)


@pytest.mark.ranks
def test_the_mpi_commands_run():
    for line in "".join(blocks("sh", "clusters")).splitlines():
        if line.startswith("mpiexec"):
            done = run_process(MPIEXEC, *shlex.split(line.removeprefix("mpiexec")), env=os.environ | {"PATH": PROGRAMS})
            assert done.returncode == 0, done.stderr
    assert len(records("runs/two")) == 20


def test_the_slurm_script_starts_a_run_and_then_resumes_it():
    (script,) = blocks("bash", "clusters")
    one_task = 'srun() { [ "$1" = --kill-on-bad-exit ] && shift 2 && "$@"; }\n'
    first, second = (run_process("bash", "-c", one_task + script, env=os.environ | {"PATH": PROGRAMS}) for _ in "12")
    assert "Finished 3 epochs" in first.stdout and "already finished" in second.stdout


def test_the_checksum_is_as_described(config):
    train(config, "run")
    with safe_open(checkpoints("run")[-1], "numpy") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in list(file.keys())}
        names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
        layout = [[name, file.get_slice(name).get_dtype(), tensors[name].shape] for name in names]
    stored = metadata.pop("checksum")
    text = json.dumps([metadata, layout], sort_keys=True, separators=(",", ":")).encode()
    assert stored == f"crc32:{zlib.crc32(text + b''.join(tensors[name].tobytes() for name in names)):08x}"
