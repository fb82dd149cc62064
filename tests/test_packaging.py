import shutil
import subprocess
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def test_windows_gets_a_database_of_time_zones():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "tzdata; sys_platform == 'win32'" in project["dependencies"]


@pytest.mark.skipif(not shutil.which("git"), reason="needs Git")
def test_a_checkout_on_windows_keeps_line_endings():
    shutil.copy(ROOT / ".gitattributes", ".")
    Path("table.csv").write_bytes(b"a\n1\n")
    for words in (["init", "-q"], ["add", "."], ["checkout-index", "--all", "--prefix=out/"]):
        subprocess.run(["git", "-c", "core.autocrlf=true", *words], check=True)
    assert Path("out/table.csv").read_bytes() == b"a\n1\n"


def allows(name, release, **platform):
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    applying = (each for each in listed if each.name == name and (not each.marker or each.marker.evaluate(platform)))
    return all(release in each.specifier for each in applying)


@pytest.mark.parametrize(
    ("name", "last_for_intel_macs", "next_one"), [("numba", "0.62.1", "0.63"), ("llvmlite", "0.45.1", "0.46")]
)
def test_the_compiler_is_capped(name, last_for_intel_macs, next_one):
    assert allows(name, version(name)) and not allows(name, "0.999")
    intel, apple = ({"sys_platform": "darwin", "platform_machine": machine} for machine in ("x86_64", "arm64"))
    assert allows(name, last_for_intel_macs, **intel) and not allows(name, next_one, **intel)
    assert allows(name, next_one, **apple)
