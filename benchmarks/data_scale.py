"""Time and peak memory of loading data, at a usual size and at ten times that.

    python benchmarks/data_scale.py [CASE...]

Each measurement runs in a process of its own, on seeded files in a temporary folder. A time is the best of three and
leaves out imports; memory is the growth of the peak resident size. Tables are also read with pandas, if it is
installed, in turn with trainctl. `memory-mapped` is a whole `trainctl train` of one epoch, and its own peak memory.
"""

import importlib
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TABLE = {"source": "table", "target": "label", "validation": 0.1}


def write_table(path: Path, rows: int, quote: str = "", delimiter: str = ",", decimal: str = ".") -> None:
    """15 columns: 8 decimals (two with gaps), 3 whole numbers, 3 categories and the label."""
    rng = np.random.default_rng(0)
    count = min(rows, 50_000)
    columns = [[f"{value:.5f}".replace(".", decimal) for value in rng.normal(0, 30, count)] for _ in range(8)]
    for column, gap in zip(columns, ("", "NA"), strict=False):
        column[::50] = [gap] * len(column[::50])
    columns += [list(map(str, rng.integers(0, 10**digits, count))) for digits in (1, 3, 6)]
    columns += [[f"{quote}kind{code}{quote}" for code in rng.integers(0, size, count)] for size in (3, 8, 12, 4)]
    header = delimiter.join([*(f"column{number}" for number in range(14)), "label"])
    body = "".join(delimiter.join(row) + "\n" for row in zip(*columns, strict=True))
    path.write_text(header + "\n" + body * (rows // count))


def write_lines(path: Path, lines: int, vocabulary: int, words: int = 20) -> None:
    rng = np.random.default_rng(0)
    names = np.array([f"w{number}" for number in range(vocabulary)], object)
    with path.open("w") as file:
        for number in range(lines):
            file.write(f"class{number % 5} {' '.join(names[rng.integers(0, vocabulary, words)])}\n")


def write_arrays(path: Path, rows: int) -> None:
    path.mkdir()
    np.save(path / "x.npy", np.ones((rows, 256), np.float32))
    np.save(path / "y.npy", np.arange(rows) % 10)


LINES = {"source": "lines", "min_count": 1}
CASES = {  # name: (what grows, the usual size, writer, data settings)
    "table": ("rows", 100_000, write_table, TABLE),
    "table-quoted": ("rows", 100_000, lambda path, rows: write_table(path, rows, quote='"'), TABLE),
    "table-semicolons": ("rows", 100_000, lambda path, rows: write_table(path, rows, "", ";", ","), TABLE),
    "table-predict": ("rows", 100_000, write_table, TABLE),
    "lines": ("lines", 20_000, lambda path, lines: write_lines(path, lines, 10_000), LINES),
    "vocabulary": ("words", 50_000, lambda path, words: write_lines(path, words // 5, words), LINES),
    "text": (
        "lines",
        20_000,
        lambda path, lines: write_lines(path, lines, 10_000),
        {"source": "text", "tokens": "char"},
    ),
    "memory-mapped": ("rows", 50_000, write_arrays, {"source": "npz"}),
}


def status_megabytes(field: str, process: int | str = "self") -> float:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith(field)), 0) / 1024


def train_mapped(path: Path) -> list[float]:
    """Mapped pages belong to the system's file cache, so only the process's own memory is counted, every 5 ms."""
    data, network = {"source": "npz", "train": str(path)}, [{"type": "dense", "units": 10}]
    config = {"data": data, "network": network, "loss": "softmax_cross_entropy", "optimizer": "sgd"}
    (file := path.with_name("config.yaml")).write_text(json.dumps(config | {"train": {"epochs": 1}}))
    command = [sys.executable, "-m", "trainctl", "train", file, "--out", path.with_name("run"), "--overwrite"]
    start, peak = time.perf_counter(), 0.0
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, status_megabytes("RssAnon", process.pid))
        time.sleep(0.005)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return [time.perf_counter() - start, peak]


def measure(case: str, path: str, reader: str) -> None:
    from trainctl.data.loading import load_dataset
    from trainctl.data.needs import DataNeeds
    from trainctl.data.new_data import read_examples
    from trainctl.data.settings import DataSettings

    settings = DataSettings(train=path, **CASES[case][3])
    importlib.import_module(f"trainctl.data.{'infer_table' if settings.format == 'table' else 'infer'}")
    importlib.import_module("llvmlite.binding")  # which links a large table's kernels, and every network's
    if reader == "pandas":
        import pandas
    elif case == "table-predict":
        write_table(small := Path(f"{path}.small"), 1000)
        preprocessing = load_dataset(DataSettings(train=str(small), **TABLE), DataNeeds()).preprocessing
    before, start = status_megabytes("VmHWM"), time.perf_counter()
    if reader == "pandas":
        result = pandas.read_csv(path, **({"sep": ";", "decimal": ","} if "semicolons" in case else {}))
    elif case == "table-predict":
        result = sum(len(chunk.examples) for chunk in read_examples(path, preprocessing, labels=False))
    else:
        result = load_dataset(settings, DataNeeds())
    print(json.dumps([time.perf_counter() - start, status_megabytes("VmHWM") - before]))
    del result


def run(case: str, path: Path, reader: str) -> list[float]:
    if case == "memory-mapped":
        return train_mapped(path)
    command = [sys.executable, __file__, "--measure", case, str(path), reader]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main(cases: list[str]) -> None:
    for case in cases:
        unit, usual, write, _ = CASES[case]
        for size in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, "data"), size)
                compared = case.startswith("table") and case != "table-predict" and importlib.util.find_spec("pandas")
                readers = ["trainctl", "pandas"] if compared else ["trainctl"]
                rounds = [[run(case, path, reader) for reader in readers] for _ in range(3)]
                (seconds, megabytes), *peers = map(min, zip(*rounds, strict=True))
                line = f"{case:<17}{size:>10,} {unit:<13}{seconds:6.2f} s{megabytes:6.0f} MB"
                for peer_seconds, peer_megabytes in peers:
                    line += f"   pandas {peer_seconds:.2f} s, {peer_megabytes:.0f} MB: {seconds / peer_seconds:.1f}x"
                print(line, flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        main(sys.argv[1:] or list(CASES))
