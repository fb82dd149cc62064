import json

import numpy as np
import pytest
from click.testing import CliRunner

from trainctl.cli.main import main

CONFIG = """
data: {source: npz, train: data.npz}
network:
  - {type: dense, name: first, units: 40, activation: relu}
  - {type: dropout, rate: 0.1}
  - {type: dense, name: second, units: 30}
  - {type: dense, name: last, units: 3}
loss: softmax_cross_entropy
optimizer: sgd
params: [{match: "first.*", grad_req: null}]
train: {batch_size: 8, accumulation_steps: 2}
"""


@pytest.fixture
def profile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=np.random.default_rng(0).normal(size=(48, 20)), y=np.arange(48) % 3)
    (tmp_path / "config.yaml").write_text(CONFIG)
    return lambda *words: CliRunner().invoke(main, ["profile", "config.yaml", "--seconds", "0.02", *words])


def test_every_part_is_timed_and_its_operations_are_counted(profile, tmp_path):
    result = json.loads(profile("--json", "--threads", "2").stdout)
    parts = {(part["name"], part["phase"]): part for part in result["parts"]}
    assert {("data", "reading"), ("optimizer", "update"), ("dropout1", "forward")} <= parts.keys()
    assert ("first", "backward") not in parts
    assert sum(part["share"] for part in parts.values()) == pytest.approx(1)
    assert result["examples"] == 16 * result["updates"]
    operations = {key: part["gflops"] * 1e9 * part["seconds"] / 16 for key, part in parts.items() if part["gflops"]}
    assert operations == pytest.approx(
        {
            ("first", "forward"): 2 * 20 * 40,
            ("second", "forward"): 2 * 40 * 30,
            ("second", "backward"): 2 * 40 * 30,  # nothing before it needs a gradient
            ("last", "forward"): 2 * 30 * 3,
            ("last", "backward"): 4 * 30 * 3,
        }
    )
    assert not (tmp_path / "runs").exists()


def test_the_table_names_layers_and_other_work(profile):
    result = profile()
    assert result.exit_code == 0
    assert all(word in result.stdout for word in ("second", "GFLOP/s", "optimizer: update", "examples/s"))
