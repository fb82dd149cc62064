import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from trainctl.backend.cpu.runtime.program import Program
from trainctl.cli.main import main
from trainctl.config import load_config
from trainctl.config.templates import template_titles


def trainctl(*arguments, status=0):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_init_writes_the_quickstart_linked_to_its_schema():
    trainctl("init")
    link = Path("config.yaml").read_text().splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    assert Path(link).read_text() == trainctl("schema").stdout
    summary = json.loads(trainctl("summary", "config.yaml", "--json").stdout)
    assert summary["examples"] == {"train": 5400, "validation": 600, "test": 1000}
    assert (summary["parameters"], summary["updates_per_epoch"]) == (109_386, 54)


def test_init_overwrites_nothing():
    for name in ("config.yaml", "trainctl.schema.json"):
        Path(name).write_text("mine")
    assert "--out" in trainctl("init", status=2).stderr
    trainctl("init", "--out", "other.yaml")
    assert Path("config.yaml").read_text() == Path("trainctl.schema.json").read_text() == "mine"


@pytest.mark.parametrize("template", template_titles())
def test_a_copied_template_stands_alone(template):
    trainctl("init", template, "--out", "my project/config.yaml")
    config = load_config("my project/config.yaml").config
    assert config.init_from is None or Path(config.init_from.path).is_file()


def test_init_suggests_a_template():
    assert "Did you mean 'penguins'?" in trainctl("init", "penguin", status=2).stderr
    assert not Path("config.yaml").exists()


@pytest.mark.parametrize("path", ["config.yaml", "elsewhere/config.yaml"])
def test_init_for_a_table_finds_it_again(path):
    Path("my data.csv").write_text("size,kind\n" + "".join(f"{i % 7}.5,{'ab'[i % 2]}\n" for i in range(60)))
    trainctl("init", "--data", "my data.csv", "--target", "kind", "--out", path)
    summary = json.loads(trainctl("summary", path, "--json").stdout)
    assert sum(summary["examples"].values()) == 60


def test_summary_shows_sharing_branches_and_freezing():
    np.savez("data.npz", x=np.zeros((10, 4), np.float32), y=np.arange(10) % 3)
    Path("config.yaml").write_text("""
        data: {source: npz, train: data.npz}
        network:
          - {type: dense, name: "[red]", units: 4}
          - {type: dense, units: 4, share: "[red]"}
          - batch_norm
          - {type: add, inputs: [data, batch_norm1]}
          - {type: dense, name: out, units: auto}
        loss: softmax_cross_entropy
        optimizer: sgd
        params: [{match: out.bias, grad_req: null}]
    """)
    lines = [" ".join(line.split()) for line in trainctl("summary", "config.yaml").stdout.splitlines()]
    assert "[red] dense vector (4) 20" in lines
    assert "dense2 dense vector (4) shares [red]" in lines
    assert "add1 add vector (4) reads data, batch_norm1" in lines
    assert "out dense vector (3) 15 partly frozen" in lines
    assert "Parameters: 43 (172 bytes), of which 40 train in epoch 1" in lines

    refusal = trainctl("summary", "config.yaml", "--set", "network.dense2.units=5", status=2).stderr
    assert refusal.startswith("Error: config.yaml:5: network.dense2.share: ")


def test_the_plan_shows_what_will_run_and_compiles_nothing(monkeypatch):
    monkeypatch.setattr(Program, "link", None)
    trainctl("init")
    words = "summary", "config.yaml", "--plan", "--threads", "1", "--set", "params=[{match: fc1.*, grad_req: 'null'}]"
    plan = json.loads(trainctl(*words, "--json").stdout)["plan"]
    assert (plan["sharing"], plan["threads"], plan["examples_per_lane"]) == ("examples", 1, 20)
    assert "fuse_relu" in plan["rewrites"] and plan["buffer_bytes"] < plan["unshared_buffer_bytes"]
    assert {row["layer"] for row in plan["operations"] if row["phase"] == "backward"} == {"loss", "fc2", "fc3"}
    lines = [" ".join(line.split()) for line in trainctl(*words).stdout.splitlines()]
    assert "fc3 Product vector (10) matmul.multiply" in lines
    assert "fc3 BiasGradient ∂fc3.bias elementwise.add_column_sums" in lines
    assert "plan" not in json.loads(trainctl("summary", "config.yaml", "--json").stdout)


def test_the_architecture_pages_trace_is_the_real_plan():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")
    config, shown = (page.partition(f"```{kind}\n")[2].partition("```")[0] for kind in ("yaml", "text"))
    Path("config.yaml").write_text(config)
    printed = trainctl("summary", "config.yaml", "--plan").stdout.replace("─", "")
    assert " ".join(shown.split()) + " Threads: 2, each with up to 10" in " ".join(printed.split())
