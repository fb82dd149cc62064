import os
import subprocess
import sys

import pytest

from trainctl.core import machine
from trainctl.core.errors import UsageError
from trainctl.core.extras import require


@pytest.fixture
def system(tmp_path, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("cgroups are Linux's")
    monkeypatch.setattr(machine, "PROC", tmp_path / "proc")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)

    def write(files):
        for name, text in {"proc/meminfo": "MemAvailable: 8000 kB", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def test_without_cgroups_the_hardware_is_the_limit(system):
    system({})
    assert (machine.available_cpus(), machine.available_memory()) == (16, 8000 * 1024)


def test_a_version_2_ancestor_limits_its_children(system):
    system(
        {
            "proc/self/cgroup": "0::/job/step",
            "cgroup/job/step/cpu.max": "max 100000",
            "cgroup/job/step/memory.max": "max",
            "cgroup/job/cpu.max": "350000 100000",
            "cgroup/job/memory.max": "5000",
            "cgroup/job/memory.stat": "anon 1000\nfile 3000",
        }
    )
    assert (machine.available_cpus(), machine.available_memory()) == (3, 4000)


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/", {"memory.max": "9000", "memory.high": "max", "memory.stat": "anon 1000\nfile 6000\nshmem 4000"}),
        ("0::/", {"memory.max": "9000", "memory.high": "5000", "memory.stat": "anon 1000"}),
        ("0::/", {"memory.max": "max", "memory.high": "5000", "memory.stat": "anon 1000"}),
        (
            "3:memory:/",
            {"memory/memory.limit_in_bytes": "9000", "memory/memory.stat": "shmem 1\ntotal_rss 1000\ntotal_shmem 4000"},
        ),
    ],
)
def test_shared_memory_and_the_high_mark_count(system, group, files):
    system({"proc/self/cgroup": group} | {f"cgroup/{name}": text for name, text in files.items()})
    assert machine.available_memory() == 4000


@pytest.mark.parametrize(("quota", "cpus"), [("50000", 1), ("-1", 16)])
def test_version_1_in_a_container(system, quota, cpus):
    system(
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc",
            "cgroup/cpu/cpu.cfs_quota_us": quota,
            "cgroup/cpu/cpu.cfs_period_us": "100000",
            "cgroup/memory/memory.limit_in_bytes": "7000",
        }
    )
    assert (machine.available_cpus(), machine.available_memory()) == (cpus, 7000)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_an_address_space_limit_counts():
    code = (
        "import resource, trainctl.core.machine as m; resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29));"
        "print(m.available_memory())"
    )
    assert 0 < int(subprocess.check_output([sys.executable, "-c", code])) < 2**29


def test_a_missing_library_names_its_extra():
    with pytest.raises(
        UsageError, match=r'pip install "\.\[plots\]", or anywhere: pip install "matplotlib>='
    ) as caught:
        require("no_such_library.pyplot", "plots")
    assert isinstance(caught.value, ImportError)


def test_a_folder_that_starts_with_a_tilde_is_in_the_home(monkeypatch, tmp_path):
    monkeypatch.setenv("USERPROFILE" if sys.platform == "win32" else "HOME", str(tmp_path))
    monkeypatch.setenv("TRAINCTL_CACHE_DIR", "~/kept")
    assert machine.user_folder("TRAINCTL_CACHE_DIR") == tmp_path / "kept"
