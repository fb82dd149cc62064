"""Mangled metadata under a valid checksum gives a result or a clear error. TRAINCTL_FUZZ_CASES makes a long run."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from small_runs import checkpoints, classifier, result, tagger

from trainctl.cli.main import main
from trainctl.core.errors import TrainctlError
from trainctl.runs.api import train
from trainctl.runs.evaluate import evaluate_run
from trainctl.store.tensor_file import read_tensors, write_tensors
from trainctl.ui.evaluation import evaluation_json

CASES = int(os.environ.get("TRAINCTL_FUZZ_CASES", "40"))
ODD_VALUES = [None, True, -1, 0, 1, 2, 7, 2**31 - 1, 2**64, 0.5, 1e308, "", "auto", "data", "\0", [], [0], [[1]], {}]


def table():
    generator = np.random.default_rng(0)
    rows = [f"{generator.normal():.2f},{'abc'[n % 3]},{'xy'[n % 2]}" for n in range(40)]
    Path("table.csv").write_text("\n".join(["size,kind,label", *rows]))
    data = {"source": "table", "train": "table.csv", "validation": 0.2, "target": "label"}
    loss = {"type": "softmax_cross_entropy", "class_weight": "balanced"}
    return classifier(loss=loss, metrics=["auc", "top_k_accuracy"]) | {"data": data}


def mangled_json(value, chance):
    if not isinstance(value, dict | list) or not value or chance.random() < 0.08:
        return chance.choice(ODD_VALUES)
    value, key = value.copy(), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.15:
        del value[key]
    else:
        value[key] = mangled_json(value[key], chance)
    return value


def mangled_tensor(tensor, chance):
    changes = [
        lambda: tensor.ravel()[1:],
        lambda: tensor[None],
        lambda: np.tile(tensor, 2),
        lambda: tensor.astype(np.float64),
        lambda: np.ones(tensor.shape, np.int8),
        lambda: np.full_like(tensor, 100),
        lambda: np.full(tensor.shape, -5).astype(tensor.dtype),
        lambda: np.full(tensor.shape, np.nan, np.float32),
    ]
    return chance.choice(changes)()


def mangle(path, kind, chance):
    file = read_tensors(path, kind)
    part = file.tensors if chance.random() < (0.5 if kind == "checkpoint" else 0.1) else file.metadata
    key, way = chance.choice(sorted(part.keys() - {"kind"})), chance.random()
    if way < 0.1:
        del part[key]
    elif part is file.tensors:
        part[key] = mangled_tensor(part[key], chance)
    elif way < 0.2:
        part[key] = chance.choice([part[key][: len(part[key]) // 2], "[" * 10**5, "NaN", "9" * 5000, '"\\ud800"'])
    else:
        part[key] = json.dumps(mangled_json(json.loads(part[key]), chance))
    write_tensors(path, kind, file.tensors, file.metadata)


@pytest.mark.parametrize("kind", ["model", "checkpoint"])
@pytest.mark.parametrize("make", [table, tagger])
def test_mangled_files_give_a_result_or_a_clear_error(monkeypatch, make, kind):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    train(make(), "sound", ["train.epochs=2", f"train.max_updates={4 if make is table else 7}"])
    checkpoints("sound")[0].unlink()
    refusals = 0
    for case in range(CASES):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("sound", "run")
        mangle(
            checkpoints("run")[0] if kind == "checkpoint" else Path("run/model.safetensors"), kind, random.Random(case)
        )
        try:
            evaluation_json(evaluate_run("run")) if kind == "model" else train(out="run", resume=True)
        except TrainctlError as error:
            assert str(error)
            refusals += 1
        except Exception as error:
            error.add_note(f"case {case}")
            raise
    assert 0 < refusals < CASES


@pytest.mark.parametrize("name", ["tally/scores", "tally/truth", "tally/hits"])
@pytest.mark.parametrize("change", [lambda a: a[1:], lambda a: a[None], lambda a: np.full(a.shape, np.nan)])
def test_running_metrics_of_another_layout_are_refused(name, change):
    train(table(), "run", ["train.max_updates=2"])
    file = read_tensors(path := checkpoints("run")[-1], "checkpoint")
    write_tensors(path, "checkpoint", file.tensors | {name: change(file.tensors[name])}, file.metadata)
    with pytest.raises(TrainctlError, match="does not fit the run's metrics"):
        train(out="run", resume=True)


def test_resuming_a_finished_run_restores_a_mangled_result(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    train(classifier(train={"epochs": 1}), "run")
    sound = result("run")
    for case in range(CASES):
        Path("run/result.json").write_text(json.dumps(mangled_json(sound, random.Random(case))))
        done = CliRunner().invoke(main, ["train", "--resume", "run", "--json"], catch_exceptions=False)
        found = json.loads(done.stdout)
        assert all(found[key] == sound[key] for key in sound if not key.startswith(("test_", "baseline"))), case
        assert all(isinstance(score, int | float | None) for score in found.get("baseline", {}).values()), case
        assert all(isinstance(found[key], int | float | None) for key in found if key.startswith("test_")), case
