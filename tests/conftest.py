"""Keeps every test away from the user's data, runs and network. Compiled kernels are shared, to compile each once."""

import os
from pathlib import Path

import pytest
from launchers import MPIEXEC

import trainctl.pretrained  # noqa: F401 (so that every test finds the same layer types)

# Set on import, since test modules import the kernels while they are collected.
os.environ.setdefault("TRAINCTL_CACHE_DIR", str(Path(__file__).parent.parent / ".pytest_cache" / "kernels"))
os.environ["TRAINCTL_CACHE_DIR"] = os.path.abspath(os.environ["TRAINCTL_CACHE_DIR"])
os.environ["HF_HUB_OFFLINE"] = "1"  # which the library reads on import
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin on the cores that the kernels need


def pytest_runtest_setup(item):
    if item.get_closest_marker("ranks") and MPIEXEC is None:
        pytest.skip('needs mpiexec: pip install ".[test]"')


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Session-wide, so that fixtures of any scope are covered."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINCTL_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        # An address that is no URL: a download that a test did not set up fails without reaching any host.
        patch.setenv("TRAINCTL_MIRROR", "no-mirror-in-tests:")
        patch.chdir(tmp_path_factory.mktemp("work"))
        yield


@pytest.fixture(autouse=True)
def private_working_directory(tmp_path_factory, monkeypatch):
    """Commands read and write ./runs."""
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))
