"""These run on every platform. Where one cannot be had, its answers are played by a stand-in."""

import ctypes
import os
import shlex
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from trainctl.core import machine, system
from trainctl.core.files import replace_file
from trainctl.core.locks import try_lock


def test_a_lock_keeps_others_out_until_its_file_is_closed():
    first, second = (os.open("lock", os.O_RDWR | os.O_CREAT) for _ in range(2))
    assert (try_lock(first), try_lock(second)) == (True, False)
    os.close(first)
    assert try_lock(second)
    os.close(second)


def test_a_file_that_is_being_read_is_replaced_once_it_is_closed(tmp_path):
    (path := tmp_path / "model").write_bytes(b"old")
    reader = threading.Timer(0.2, path.open("rb").close)
    reader.start()
    replace_file(path, b"new")
    reader.join()
    assert path.read_bytes() == b"new"


@pytest.mark.parametrize("size", [1, system.HUGE_PAGE, 3 * system.HUGE_PAGE + 1])
def test_mapped_memory_is_zero_and_writable(size):
    pages = system.map_huge_pages(size)
    assert pages == bytes(size)
    pages[-1] = 7
    assert pages[-1] == 7


def test_too_much_memory_is_a_memory_error():
    with pytest.raises(MemoryError):
        system.map_huge_pages(2**60)


def test_a_shell_reads_back_the_quoted_words():
    words = ["my run", r"runs\one", "a&b", "network.0.kernel=[3, 3]", "it's", 'say "so"', ""]
    line = system.shell_words(sys.executable, "-c", "import sys; print(sys.argv[1:])", *words)
    assert subprocess.check_output(line, shell=True, text=True).strip() == str(words)


def test_windows_paths_get_no_single_quotes(monkeypatch):
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="win32"))
    line = system.shell_words(r"runs\one", r"C:\My runs\two")
    assert line == r'runs\one "C:\My runs\two"' != shlex.join([r"runs\one", r"C:\My runs\two"])


def test_looking_past_the_binding_leaves_it_as_it_was():
    bound = system.allowed_cores()
    assert system.unbound_cores() >= bound == system.allowed_cores()


@pytest.mark.parametrize(("fast_cores", "cpus"), [(4, 4), (None, 10)])
def test_a_mac_uses_its_performance_cores(monkeypatch, tmp_path, fast_cores, cpus):
    """An Intel Mac may not know the question."""

    def sysctlbyname(name, value, size, new_value, new_size):
        if name != b"hw.perflevel0.logicalcpu" or fast_cores is None:
            return -1
        ctypes.cast(value, ctypes.POINTER(ctypes.c_int32))[0] = fast_cores
        return 0

    monkeypatch.setattr(system, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(system, "_system", SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    monkeypatch.setattr(machine, "PROC", tmp_path)
    assert machine.available_cpus() == cpus


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_free_memory_is_not_all_memory(monkeypatch, tmp_path, platform):
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(machine, "PROC", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16_000, available=5_000))
    assert machine.available_memory() == 5_000
