"""A run that cannot fit is refused before it begins, for what it would really take, with advice that helps."""

import gzip
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trainctl
from trainctl.core import machine
from trainctl.core.errors import UsageError
from trainctl.data import limits
from trainctl.runs import session, setup
from trainctl.runs.sweep.search import Request, SweepObserver, sweep

WEIGHTS = 16  # MiB, of `wide`


def free(monkeypatch, mebibytes):
    monkeypatch.setattr(machine, "available_memory", lambda: int(mebibytes * 2**20))


def wide(**data):
    np.savez("data.npz", x=np.ones((20, 1), np.float32), y=np.arange(20, dtype=np.float32))
    network = [{"type": "dense", "units": units} for units in (2048, 2048, 1)]
    sections = {
        "loss": "mse",
        "optimizer": {"type": "sgd", "learning_rate": 1e-6},
        "train": {"epochs": 1, "threads": 1},
    }
    return {"data": {"source": "npz", "train": "data.npz", **data}, "network": network} | sections


def refusal(config, *overrides):
    with pytest.raises(UsageError, match="would take about") as error:
        trainctl.train(config, "run", overrides)
    assert not Path("run").exists()
    return str(error.value)


def asked(said):
    return float(re.findall(r"about ([\d.]+) MiB", said)[0])


@pytest.mark.parametrize(
    ("data", "overrides", "copies"),
    [
        ({}, [], 2),
        ({}, ["optimizer=adam"], 4),
        ({"validation": 0.2}, [], 3),
        ({"folds": 3}, [], 9),
        ({"folds": 3, "test": "data.npz"}, [], 12),
        ({}, ["kvstore.contexts=3"], 4),
    ],
)
def test_every_copy_of_the_weights_is_counted(monkeypatch, data, overrides, copies):
    free(monkeypatch, 20)
    said = refusal(wide(**data), *overrides)
    assert copies <= asked(said) / WEIGHTS < copies + 1 and "batch_size" not in said


def test_a_refit_that_cannot_fit_is_refused_before_the_first_training(monkeypatch):
    free(monkeypatch, 5 * WEIGHTS)
    said = refusal(wide(validation=0.2, folds=3), "train.refit=true")
    assert said.startswith("The refit") and "fewer data.folds" in said


def test_a_checkpoint_in_memory_is_not_counted_twice(monkeypatch):
    trainctl.train(wide(validation=0.2), "run", ["optimizer=adam"])
    free(monkeypatch, 4 * WEIGHTS)  # beside the checkpoint's three copies, where a new run needs five
    assert trainctl.train(out="run", resume=True, overrides=["train.epochs=2"]).status == "finished"
    free(monkeypatch, 2 * WEIGHTS)
    with pytest.raises(UsageError, match=r"Reading run/checkpoints/.* would take about"):
        trainctl.train(out="run", resume=True, overrides=["train.epochs=3"])


def test_the_advice_names_the_weights_or_the_data_where_they_are_the_cause(monkeypatch):
    config = wide()
    free(monkeypatch, 10)
    assert "weights alone" in refusal(config)
    np.savez("data.npz", x=np.ones((20, 2**19), np.float32), y=np.ones(20, np.float32))
    monkeypatch.setattr(limits, "check_fits", lambda *_: None)
    said = refusal(config | {"network": [{"type": "dense", "units": units} for units in (2, 1)]}, "train.batch_size=2")
    assert "The data already takes 40.0 MiB" in said and "batch_size" not in said


def test_a_long_example_that_is_only_scored_is_counted(monkeypatch):
    for name, steps in (("short", 2), ("long", 20_000)):
        np.savez(name, x=np.ones((1, steps, 1), np.float32), y=np.ones(1, np.float32), lengths=[steps])
    network = [{"type": "dense", "units": 1000}, "global_avg_pool", {"type": "dense", "units": 1}]
    config = wide(train="short.npz", test="long.npz") | {"network": network}
    free(monkeypatch, 50)
    assert "data.max_length" in refusal(config)


def test_ranks_on_one_host_share_its_memory(monkeypatch):
    monkeypatch.setattr(machine, "_free_memory", lambda: 9000)
    assert [machine.memory_share(ranks) for ranks in (1, 3)] == [9000, 3000]


def test_trials_that_fit_only_alone_take_turns(monkeypatch):
    def train(*arguments, real=session.Session._train):
        events.append(1)
        ending = real(*arguments)
        events.append(-1)
        return ending

    events = []
    Path("config.yaml").write_text(json.dumps(wide(validation=0.2)))
    free(monkeypatch, 5 * WEIGHTS)
    monkeypatch.setattr(session.Session, "_train", train)
    sweep(Request("config.yaml", ["seed=1,2,3"], parallel=3), SweepObserver())
    assert events == [1, -1] * 3


def write_table(name, rows):
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 99, (rows, 10))).add_prefix("c")
    if name.endswith(".parquet"):
        frame.to_parquet(name)
    elif ".json" in name:
        frame.to_json(name, orient="records", lines=name.endswith("l"))
    else:
        frame.to_csv(name, index=False)
    return {"source": "table", "train": name, "target": "c0"}


def write_text(name, line, **data):
    content = "".join(line.format(number) for number in range(120_000)).encode()
    Path(name).write_bytes(gzip.compress(content, 1) if name.endswith(".gz") else content)
    return {"train": name, **data}


WORDS = "a b c d e f g h i j k l m n o p {}"
LARGE = {
    **{kind: lambda kind=kind: write_table(f"d.{kind}", 200_000) for kind in ("csv", "parquet", "jsonl", "json")},
    "text column": lambda: write_text(
        "d.csv", f"1,{WORDS}\n", source="table", columns=["y", "t"], target="y", text_columns="t"
    ),
    "lines": lambda: write_text("d.txt", f"1 {WORDS}\n", source="lines"),
    "gzip": lambda: write_text("d.txt.gz", f"1 {WORDS}\n", source="lines"),
    "characters": lambda: write_text("d.txt", "some more words {}", source="text", tokens="char"),
    "conll": lambda: write_text("d.conll", "a X\n" * 8 + "{} Y\n\n", source="conll"),
}


@pytest.mark.parametrize("kind", LARGE)
def test_a_table_or_text_is_refused_before_it_is_loaded(monkeypatch, kind):
    config = wide() | {"data": LARGE[kind]()}
    free(monkeypatch, 17)
    monkeypatch.setattr(setup, "load_dataset", None)
    said = refusal(config)
    assert said.startswith("Loading") and asked(said) < 100 and "batch_size" not in said


def test_columns_that_are_not_read_take_no_memory(monkeypatch):
    data = write_table("d.csv", 200_000) | {"features": ["c1"]}
    free(monkeypatch, 20)
    config = wide() | {"data": data, "network": [{"type": "dense", "units": 1}]}
    assert trainctl.train(config, "run", ["train.epochs=0"]).status == "finished"


def test_loading_stops_once_it_has_taken_most_of_the_memory(monkeypatch):
    config, left = wide() | {"data": write_table("d.csv", 50_000)}, (2**40 >> 2 * look for look in itertools.count())
    monkeypatch.setattr(limits, "WATCH_SECONDS", 0)
    monkeypatch.setattr(machine, "available_memory", lambda: next(left))
    assert refusal(config).startswith("Loading the rest of")


def test_running_out_of_memory_while_loading_is_blamed_on_the_data(monkeypatch):
    def load(*_, **__):
        raise MemoryError

    monkeypatch.setattr(setup, "load_dataset", load)
    with pytest.raises(UsageError, match="not enough memory to load the data"):
        trainctl.train(wide())


@pytest.mark.parametrize(
    ("sections", "advice"),
    [
        ({"kvstore": {"contexts": 1000}}, "fewer threads or contexts"),
        ({"train": {"threads": 1000, "batch_size": 1000}}, "fewer threads or contexts"),
        ({"train": {"threads": 1, "batch_size": 1000}}, "accumulation_steps"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_the_advice_that_helps(monkeypatch, sections, advice):
    monkeypatch.setattr(machine, "available_memory", lambda: 100 << 20)
    np.savez("data.npz", x=np.ones((1000, 1), np.float32), y=np.ones(1000, np.float32))
    network = [{"type": "dense", "units": 50_000}, {"type": "dense", "units": 1}]
    config = {"data": {"source": "npz", "train": "data.npz"}, "network": network, "loss": "mse", "optimizer": "sgd"}
    with pytest.raises(UsageError, match=advice):
        trainctl.train(config | sections)
