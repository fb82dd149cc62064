"""The manual's links, and the README's commands."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from trainctl.cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`.*?`", "", prose(page))):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


@pytest.mark.parametrize("heading", ["Predict a column of a table", "Check the gradients"])
def test_the_readme_commands_run(heading):
    section = PAGES[0].read_text("utf-8").split(f"## {heading}\n")[1].split("\n## ")[0]
    shutil.copytree(ROOT / "docs", "docs")
    Path("digits.yaml").write_text("".join(re.findall(r"(?s)```yaml\n(.*?)```", section)))
    commands = re.findall(r"(?m)^trainctl (.*)", section)
    assert commands
    for command in commands:
        done = CliRunner().invoke(main, shlex.split(command, comments=True), catch_exceptions=False)
        assert done.exit_code == 0, done.output
