"""What trainctl foresees, beside what happens: a run's memory, that of loading its data, and the cost of saving.

As a script it is the process that is measured. It reads Linux's /proc.
"""

import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measure import Bench, print_table, run


def dense(*units: int) -> list[Any]:
    return [*({"type": "dense", "units": each, "activation": "relu"} for each in units), {"type": "dense", "units": 10}]


WIDE = {"network": dense(4000, 4000), "train": {"epochs": 2, "batch_size": 64, "threads": 1}}
HELD_OUT = {"validation": 0.2, "test": "vectors.npz"}
CONVOLUTIONS = [{"type": "conv2d", "channels": 32, "kernel": 3, "padding": 1, "activation": "relu"}] * 4
RUNS: dict[str, tuple[dict[str, Any], list[str]]] = {
    "SGD": (WIDE, []),
    "Adam, validation and test": (WIDE | {"data": HELD_OUT}, ["optimizer=adam"]),
    "the same, resumed": (WIDE | {"data": HELD_OUT}, ["optimizer=adam", "train.max_updates=3"]),
    "three folds, early stopping and test": (
        WIDE | {"data": {"folds": 3, "test": "vectors.npz"}},
        ["train.early_stopping.patience=2"],
    ),
    "a refit in three folds": (WIDE | {"data": HELD_OUT | {"folds": 3}}, ["train.refit=true"]),
    "LoRA": (WIDE | {"data": HELD_OUT, "params": [{"match": "dense2.*", "lora": {"rank": 8}}]}, ["optimizer=adam"]),
    "two threads": (WIDE, ["train.threads=2"]),
    "two contexts, compressed": (WIDE | {"kvstore": {"contexts": 2, "compression": {"type": "2bit"}}}, []),
    "two ranks": (WIDE, ["optimizer=adam"]),
    "two ranks, sharded": (WIDE | {"kvstore": {"update_on_kvstore": True}}, ["optimizer=adam"]),
    "convolutions, batch 128": (
        {"network": [*CONVOLUTIONS, "global_avg_pool", *dense()], "data": {"train": "images.npz"}},
        ["train={epochs: 1, batch_size: 128, threads: 1}"],
    ),
    "a transformer, 1,024 steps": (
        {
            "network": [dense(128)[0], *[{"type": "transformer", "heads": 4}] * 3, "global_avg_pool", *dense()],
            "data": {"train": "sequences.npz"},
        },
        ["train={epochs: 1, batch_size: 16, threads: 1}"],
    ),
    "ten million examples": (
        {"network": dense(), "data": {"train": "many.npz"}},
        ["train={epochs: 2, batch_size: 4096, threads: 1}"],
    ),
}
FILES = {
    "numbers.csv": {"source": "table", "target": "y"},
    "numbers.parquet": {"source": "table", "target": "y"},
    "numbers.jsonl": {"source": "table", "target": "y"},
    "numbers.json": {"source": "table", "target": "y"},
    "numbers.xlsx": {"source": "table", "target": "y"},
    "texts.csv": {"source": "table", "target": "y", "text_columns": "text"},
    "lines.txt": {"source": "lines"},
    "characters.txt": {"source": "text", "tokens": "char"},
}


def training(bench: Bench) -> None:
    run(sys.executable, __file__, "write_arrays", bench.scratch)

    def rows() -> Iterator[list[str]]:
        for name in RUNS:
            launcher = [Path(sys.executable).with_name("mpiexec"), "-n", 2] * ("ranks" in name)
            words = sys.executable, __file__, "train", bench.scratch, name
            for resumes in ([], ["resume"]) if "resumed" in name else ([], []):  # the first may compile
                found = run(*launcher, *words, *resumes).json
            yield [name, *(f"{size / 2**20:,.0f} MiB" for size in found)]

    print_table(("run", "asked for", "taken"), rows())


def loading(bench: Bench) -> None:
    run(sys.executable, __file__, "write_tables", bench.scratch)
    found = {name: run(sys.executable, __file__, "load", bench.scratch, name).json for name in FILES}
    print_table(("file", "asked for", "taken"), ([n, *(f"{s / 2**20:,.0f} MiB" for s in found[n])] for n in found))


def saving(bench: Bench) -> None:
    run(sys.executable, __file__, "write_arrays", bench.scratch)
    rows = (run(sys.executable, __file__, "save", bench.scratch, *sizes).json for sizes in ((256, 35), (4000, 170)))
    print_table(("parameters", "saves by time", "each takes", "of the time"), rows)


def _status(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _config(folder: str, sections: dict[str, Any]) -> dict[str, Any]:
    data = {"source": "npz", "train": "vectors.npz"} | sections.get("data", {})
    data |= {split: f"{folder}/{data[split]}" for split in ("train", "test") if split in data}
    return {"loss": "softmax_cross_entropy", "optimizer": "sgd"} | sections | {"data": data}


def write_arrays(folder: str) -> None:
    import numpy as np

    shapes = {"vectors": (160, 8), "images": (128, 3, 64, 64), "sequences": (16, 1024, 8), "many": (10**7, 2)}
    for name, shape in shapes.items():
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        np.savez(f"{folder}/{name}.npz", x=x, y=np.arange(len(x)) % 10)


def write_tables(folder: str) -> None:
    import numpy as np
    import pandas as pd

    random, count = np.random.default_rng(0), 400_000
    labels = random.choice(["a", "b"], count)
    frame = pd.DataFrame(random.normal(size=(count, 30)).round(3)).add_prefix("c").assign(y=labels)
    frame.to_csv(f"{folder}/numbers.csv", index=False)
    frame.to_parquet(f"{folder}/numbers.parquet")
    frame.to_json(f"{folder}/numbers.jsonl", orient="records", lines=True)
    frame[: count // 2].to_json(f"{folder}/numbers.json", orient="records")
    frame[: count // 8].to_excel(f"{folder}/numbers.xlsx", index=False)
    words = np.array([f"w{number}" for number in range(50_000)], object)
    texts = list(map(" ".join, words[random.zipf(1.2, (count, 30)) % len(words)]))
    pd.DataFrame({"text": texts, "y": labels}).to_csv(f"{folder}/texts.csv", index=False)
    Path(folder, "lines.txt").write_text("".join(f"__label__{y} {x}\n" for x, y in zip(texts, labels, strict=True)))
    Path(folder, "characters.txt").write_text("\n".join(texts[: count // 2]))


def train(folder: str, name: str, resumes: str = "") -> None:
    """The most that a check asked for, and the growth in peak memory from the first check on."""
    import trainctl
    from trainctl.runs import loop, memory  # noqa: F401 (imports are not the run's)

    def check(budget: Any, buffers: int | None, real: Any = memory.Budget.check_compiled) -> None:
        if not start:
            Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
            start.extend([_status("RssAnon"), budget._cluster.rank])
        asked[budget._what] = budget._total(budget._parts(buffers))
        real(budget, buffers)

    start, asked, (sections, overrides) = list[int](), dict[str, int](), RUNS[name]
    memory.Budget.check_compiled = check  # type: ignore[method-assign]
    if resumes:
        trainctl.train(out=f"{folder}/run", resume=True)
    else:
        trainctl.train(_config(folder, sections), f"{folder}/run", overrides, overwrite=True)
    if not start[1]:
        print(json.dumps([max(asked.values()), _status("VmHWM") - _status("RssFile") - start[0]]))


def load(folder: str, name: str) -> None:
    from trainctl.config import load_config
    from trainctl.runs.data_size import loading_bytes
    from trainctl.runs.setup import prepare

    embedding = {"type": "embedding", "output_dim": 4} | ({"inputs": ["text"]} if name == "texts.csv" else {})
    layers = [] if "numbers" in name else [embedding, *["global_avg_pool"] * (name != "characters.txt")]
    sections = {"data": FILES[name] | {"train": name}, "network": [*layers, {"type": "dense", "units": "auto"}]}
    loaded, before = load_config(_config(folder, sections)), _status("RssAnon")
    prepare(loaded)
    taken = _status("VmHWM") - _status("RssFile") - before
    print(json.dumps([loading_bytes(loaded.config.data, f"{folder}/{name}", is_wanted=True), taken]))


def save(folder: str, units: str, seconds: str) -> None:
    """So many seconds of an epoch that does not end."""
    import signal

    import trainctl
    from trainctl.runs.writer import RunWriter

    def timed(*arguments: Any, real: Any = RunWriter.save) -> None:
        started = time.perf_counter()
        real(*arguments)
        saves.append((started, time.perf_counter()))

    saves, sections = list[tuple[float, float]](), {"data": {"train": "many.npz"}, "network": dense(*[int(units)] * 2)}
    RunWriter.save = timed  # type: ignore[method-assign]
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.alarm(int(seconds))
    began = time.perf_counter()
    try:
        trainctl.train(
            _config(folder, sections), f"{folder}/run", ["optimizer=adam", "train.batch_size=2"], overwrite=True
        )
    except KeyboardInterrupt:
        count, spent = len(saves) - 1, sum(end - start for start, end in saves[:-1])
        share = spent / (saves[-2][1] - began)
        print(json.dumps([f"{int(units) ** 2:,}", str(count), f"{spent / count:.3f} s", f"{share:.2%}"]))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
