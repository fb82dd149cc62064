"""The manual on using models: the tutorial works as written, and the reference lacks no option."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from trained_runs import read_csv, run_command

from trainctl.cli.main import main
from trainctl.config.templates import template_titles

DOCS = Path(__file__).parents[2] / "docs"


def test_the_tutorial_goes_from_a_csv_to_onnx(capsys):
    shutil.copy(DOCS / "flats.csv", ".")
    shown = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (DOCS / "tutorial.md").read_text("utf-8"), re.DOTALL):
        if language == "text":
            assert Path("flats.csv").read_text().startswith(block)
        elif language == "csv":
            Path("new.csv").write_text(block)
        elif language == "python":
            exec(block, {})
        else:
            for program, *words in map(shlex.split, block.splitlines()):
                assert program == "trainctl"
                shown[words[0]] = run_command(*words).stdout

    assert json.loads(run_command("eval", "runs/first", "--json").stdout)["rmse"] < 50
    assert "optimizer.learning_rate" in shown["compare"]
    assert "Worst mistakes" in Path("report.html").read_text("utf-8")
    assert re.search(r"district = centre +\+\d", shown["explain"])
    assert re.search(r"area_m2 = 52 +-\d", shown["explain"])
    first, _ = read_csv("rents.csv")
    assert float(capsys.readouterr().out) == pytest.approx(float(first["prediction"]), rel=1e-5)


@pytest.mark.parametrize("name", ["predict", "explain", "generate", "serve", "export", "report", "compare"])
def test_every_option_is_in_the_manual(name):
    common, *sections = (DOCS / "using-models.md").read_text("utf-8").split("\n## ")
    (own,) = (section for section in sections if section.startswith(f"{name}\n"))
    options = {option for param in main.get_command(None, name).params for option in param.opts if option[0] == "-"}
    assert options <= set(re.findall(r"`(--[\w-]+)", common + own))


def test_every_example_has_its_scores():
    listed = re.findall(r"^\| `(\w+)` \|", (DOCS / "tutorial.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(template_titles())
