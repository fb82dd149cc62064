"""`trainctl compile`, and what later processes find."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import trained_runs
from servers import served
from trained_runs import fruit, run_command, write_csv

from trainctl.backend import ahead
from trainctl.backend.jit import cache, loader, target
from trainctl.backend.jit.loader import Kernel
from trainctl.ui import status

PRELUDE = """
import pathlib, sys
from trainctl.backend.jit import cache
cache.INSTALLED = pathlib.Path("installed")
"""
AVX2, AVX512 = target._X86_LEVELS.values()


@pytest.fixture
def installed(monkeypatch):
    """An empty installation. What the real one holds is still read, so as not to compile it again."""
    real, read = cache.INSTALLED, cache.read
    monkeypatch.setattr(cache, "read", lambda key: read(key) or cache.read_from(key, real))
    monkeypatch.setattr(cache, "INSTALLED", Path("installed").absolute())
    return cache.INSTALLED


def run_without_compiler(script, **settings):
    environment = os.environ | {"TRAINCTL_CACHE_DIR": "empty"} | settings
    script = f"{PRELUDE}{script}assert 'numba' not in sys.modules"
    ended = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert not Path("empty/kernels").exists()


def lacking(folder, *commands):
    """The kernels that the commands call, and the folder lacks."""
    with pytest.MonkeyPatch.context() as patch:
        used = set()
        patch.setattr(loader, "_loaded", {})
        patch.setattr(loader, "_is_found", lambda kernel, found=loader._is_found: used.add(kernel) or found(kernel))
        for words in commands:
            run_command(*words)
    assert len(used) > 3
    return {kernel for kernel in used if not cache.read_from(cache.key_of(*kernel), folder)}


def test_a_compiled_model_predicts_any_number_of_rows_without_a_compiler(installed):
    run = trained_runs.classifier()
    assert str(installed) in run_command("compile", run, "--only-this-cpu").stdout
    write_csv("rows.csv", fruit(3000))
    run_without_compiler(f"""
import trainctl
for threads in (1, 3):
    model, row = trainctl.load({str(run)!r}, threads=threads), {json.dumps(fruit(1)[0])}
    for data in ([row], [row] * 7, pathlib.Path("rows.csv")):
        assert model.predict(data).predictions[0] == row["kind"]
""")


def test_a_compiled_language_model_generates(installed):
    run_command("compile", run := trained_runs.gpt(), "--only-this-cpu")
    assert lacking(installed, ["generate", run, "--prompt", "abca", "--length", 14, "--threads", 2]) == set()


def test_a_compiled_model_reads_arrays_of_the_usual_types(installed):
    run_command("compile", run := trained_runs.pictures(), "--only-this-cpu")
    for kind in ("float32", "float64", "uint8"):
        np.savez(f"{kind}.npz", x=np.ones((200, 1, 6, 5), kind))
    assert lacking(installed, *(["predict", run, "--data", path] for path in Path().glob("*.npz"))) == set()


def test_the_common_networks_cover_the_quickstart_and_what_init_writes_for_a_table(installed):
    """This is what installing runs, which goes on if it fails."""
    assert "Warning" not in run_command("compile", "--only-this-cpu").output
    write_csv("fruit.csv", fruit(1100))
    commands = (
        ["train", Path(__file__).parents[2] / "configs/quickstart.yaml", "--set", "train.epochs=1"],
        ["init", "--data", "fruit.csv", "--target", "ripe"],
        ["train", "config.yaml", "--set", "train.epochs=1", "--threads", 2],
        ["predict", "--data", "fruit.csv", "--out", "found.csv"],
    )
    assert lacking(installed, *commands) == set()


def test_a_server_has_every_kernel_before_its_first_request(monkeypatch):
    run = trained_runs.classifier()
    monkeypatch.setattr(loader, "_loaded", {})
    monkeypatch.setattr(loader, "_contents", {})
    with served(run) as client:
        ready = {*loader._loaded, *loader._contents}
        for count in (1, 9, 3000):
            assert len(client.ask("/predict", fruit(count))) == count
    assert set(loader._loaded) <= ready


def test_another_cpu_runs_the_portable_kernels(installed, monkeypatch):
    if not (suited := target.usable_targets()[1:]):
        pytest.skip("no portable target suits this CPU")
    monkeypatch.setattr(ahead, "portable_targets", lambda: suited)
    ahead.store({Kernel("walker.walk"), Kernel("elementwise.add_column_sums")}, ahead.destination(), portable=True)
    addition = """
import numpy as np
from trainctl.backend.cpu.runtime.program import run_kernel
run_kernel("elementwise.add_column_sums", values := np.float32([1, 2, 3]), values, 1, 3)
assert values.tolist() == [2, 4, 6]
"""
    other = "znver2" if target.host_target().is_x86 else "cortex-a57"
    run_without_compiler(addition, NUMBA_CPU_NAME=other, NUMBA_CPU_FEATURES=suited[0].features)


@pytest.mark.parametrize(
    ("features", "portable"),
    [
        (f"{AVX2},-avx512f", ["x86-64-v3"]),
        (f"{AVX512},+avx512bf16", ["x86-64-v4"]),  # narrower vectors would lay data out otherwise
        (f"{AVX2},+avx512f", []),
        (AVX2.replace("+fma", "-fma"), []),
        ("", []),
    ],
)
def test_a_cpu_takes_only_portable_kernels_that_suit_it(features, portable, monkeypatch):
    monkeypatch.delenv("TRAINCTL_VECTOR_WIDTH", raising=False)
    monkeypatch.setattr(target, "host_target", lambda: target._target("x86_64-unknown-linux-gnu", "own", features))
    assert [each.cpu for each in target.usable_targets.__wrapped__()] == ["own", *portable]


def test_a_target_that_fails_is_an_error(installed, monkeypatch):
    monkeypatch.setattr(
        ahead, "as_program", lambda _: ([sys.executable, "-c", "exit('out of memory')"], {**os.environ})
    )
    assert "CPUs failed: out of memory" in run_command("compile", trained_runs.classifier(), status=1).stderr


def test_a_read_only_installation_leaves_them_in_the_cache(monkeypatch):
    Path("file").touch()
    monkeypatch.setattr(cache, "INSTALLED", Path("file/installed"))
    assert ahead.destination() == cache.folder()
    monkeypatch.setenv("TRAINCTL_CACHE_DIR", "file/cache")
    assert "Set TRAINCTL_CACHE_DIR" in run_command("compile", status=2).stderr


def test_piped_output_shows_the_compilers_progress(monkeypatch, capsys):
    handler, now = status.CompilingHandler(), [0]
    monkeypatch.setattr(status.time, "monotonic", lambda: now[0])
    for done, now[0] in enumerate((0, 1, 6, 7, 8)):
        handler.emit(logging.makeLogRecord({"msg": "%d of %d kernels", "args": (done, 4)}))
    assert capsys.readouterr().err == "compiling  50%  2 of 4 kernels\n"
