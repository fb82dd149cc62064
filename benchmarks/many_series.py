"""From a file of 10,000 daily series of 1,000 steps to their forecasts, beside statsforecast's AutoETS.

As a script, it writes that file, or times AutoETS on some of its series.
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from measure import TRAINCTL, Bench, Process, print_table, run

SERIES, STEPS, HORIZON = 10_000, 1_000, 14
SAMPLE = 50  # series for AutoETS, whose time is in proportion to their number


def forecasts(bench: Bench) -> None:
    data, config, folder, found = (bench.scratch / name for name in ("sales.csv", "sales.yaml", "sales", "found.csv"))
    run(sys.executable, __file__, "write", data)

    def commands() -> dict[str, Process]:
        config.unlink(missing_ok=True)
        words = {
            "init": ("--data", data, "--target", "sold", "--forecast", HORIZON, "--out", config),
            "train": (config, "--out", folder, "--overwrite"),
            "predict": (folder, "--data", data, "--future", "--out", found, "--overwrite"),
        }
        return {name: run(*TRAINCTL, name, *own) for name, own in words.items()}

    best = min((commands() for _ in range(bench.rounds)), key=lambda found: sum(own.seconds for own in found.values()))
    peer = run(sys.executable, "-W", "ignore", __file__, "compare", found).json

    def rows() -> Iterator[list[str]]:
        for name, own in best.items():
            yield [name, f"{own.seconds:.1f}", f"{own.mebibytes:,.0f}", ""]
        seconds, mebibytes = sum(own.seconds for own in best.values()), max(own.mebibytes for own in best.values())
        yield ["from file to forecast", f"{seconds:.1f}", f"{mebibytes:,.0f}", f"{peer['our error']:.4f}"]
        yield ["AutoETS on every core, without reading", f"{peer['seconds']:.0f}", "", f"{peer['error']:.4f}"]

    print_table((f"{SERIES:,} series of {STEPS:,} steps", "seconds", "MiB", f"error on {SAMPLE}"), rows())


def sales(series: int):
    """A level that wanders, a week's pattern and noise. The last HORIZON steps are not in the file."""
    import numpy as np

    random, days = np.random.default_rng(series), np.arange(STEPS + HORIZON)
    level = random.uniform(2, 8) + random.normal(0, random.uniform(0, 0.03), len(days)).cumsum()
    return np.exp(level + random.normal(0, 0.2, 7)[days % 7] + random.normal(0, 0.1, len(days))).round(2)


def write(path: Path) -> None:
    import numpy as np

    days = (np.datetime64("2021-01-01") + np.arange(STEPS)).astype(str).tolist()
    with path.open("w") as file:
        file.write("item,day,sold\n")
        for series in range(SERIES):
            file.writelines(f"item{series},{day},{n}\n" for day, n in zip(days, sales(series).tolist(), strict=False))


def compare(path: Path) -> None:
    import numpy as np
    import pandas as pd
    from statsforecast.models import AutoETS

    from trainctl.core.machine import available_cpus

    past, actual = np.hsplit(np.array([sales(series) for series in range(SAMPLE)]), [STEPS])
    AutoETS(season_length=7).forecast(past[0], HORIZON)  # which may compile
    started = time.process_time()
    theirs = np.array([AutoETS(season_length=7).forecast(own, HORIZON)["mean"] for own in past])
    seconds = (time.process_time() - started) * SERIES / SAMPLE / available_cpus()
    found = pd.read_csv(path).pivot(index="item", columns="day", values="prediction")
    ours = found.loc[[f"item{series}" for series in range(SAMPLE)]].to_numpy()
    errors = (np.abs(guess / actual - 1).mean() for guess in (ours, theirs))
    print(json.dumps({"seconds": seconds, **dict(zip(("our error", "error"), errors, strict=True))}))


if __name__ == "__main__":
    {"write": write, "compare": compare}[sys.argv[1]](Path(sys.argv[2]))
