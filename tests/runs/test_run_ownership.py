"""trainctl replaces or deletes only what it can prove it wrote."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import trained_runs
from safetensors.numpy import save
from small_runs import classifier, snapshot, write_config
from trained_runs import fruit, run_command, write_csv

from trainctl import TrainctlError, train
from trainctl.runs.sources import lands_on
from trainctl.store import ownership

FOREIGN = {
    "config.yaml": b"my: notes\n",
    "metrics.jsonl": b'{"epoch": 1, "mine": 1}\n',
    "result.json": b'{"score": 3}',
    "resumes.jsonl": b'{"name": "a CV"}\n',
    "model.safetensors": save({"w": np.ones(2)}),
    "best.safetensors": b"mine",
    "checkpoints/checkpoint-000500.safetensors": save({"w": np.ones(2)}),
    "frames/train.parquet": b"PAR1 mine",
}


def plant(name):
    Path("run", name).parent.mkdir(parents=True, exist_ok=True)
    Path("run", name).write_bytes(FOREIGN[name])


@pytest.mark.parametrize("name", FOREIGN)
@pytest.mark.parametrize("in_a_run", [False, True])
def test_overwrite_spares_a_foreign_file(name, in_a_run):
    if in_a_run:
        train(classifier(train={"epochs": 0}), "run")
    plant(name)
    before = snapshot("run")
    with pytest.raises(TrainctlError, match=name):
        train(classifier(), "run", overwrite=True)
    assert snapshot("run") == before


@pytest.mark.parametrize("name", [name for name in FOREIGN if name != "config.yaml"])
def test_resuming_loses_no_foreign_file(name):
    train(classifier(train={"epochs": 1}), "run")
    plant(name)
    train(out="run", overrides=["train.epochs=4"], resume=True)
    assert FOREIGN[name] in snapshot("run").values()


def test_notes_in_a_runs_config_are_kept():
    train(classifier(train={"max_updates": 2}), "run")
    path = Path("run/config.yaml")
    path.write_text(noted := path.read_text().replace("max_updates: 2", "max_updates: 4") + "# my notes\n")
    assert train(out="run", resume=True).updates == 4 and path.read_text() == noted
    train(out="run", resume=True)
    assert Path("run/config.yaml.old").read_text() == noted


def test_a_run_of_format_1_can_be_replaced_from_its_own_config():
    shutil.copytree(Path(__file__).parent / "format_1", "kept")
    assert train("kept/run/config.yaml", "kept/run", ["train.max_updates=1"], overwrite=True).updates == 1


@pytest.mark.parametrize(
    "change", [{"init_from": "run"}, {"init_from": "link/best.safetensors"}, {"extends": "run/config.yaml"}]
)
def test_overwrite_spares_what_the_new_run_reads(change):
    train(classifier(train={"epochs": 1}), "run")
    Path("link").symlink_to("run")
    before = snapshot("run")
    with pytest.raises(TrainctlError, match=r"This run reads run/.*would replace it"):
        train(write_config(classifier() | change), "run", overwrite=True)
    assert snapshot("run") == before


def test_no_output_lands_on_the_runs_data_even_with_overwrite():
    config = classifier(train={"epochs": 0})
    train(config, "run")
    shutil.copy("data.npz", "new.npz")
    Path("link.npz").symlink_to("data.npz")
    before = Path("data.npz").read_bytes()
    for command, run, out in [("predict", "run", "data.npz"), ("explain", "run/model.safetensors", "link.npz")]:
        said = run_command(command, run, "--data", "new.npz", "--out", out, "--overwrite", status=2).stderr
        assert "input" in said and Path("data.npz").read_bytes() == before


@pytest.mark.parametrize(
    ("command", "out"),
    [
        ("predict", "a.csv"),
        ("predict", "a.jsonl"),
        ("predict", "a.npz"),
        ("explain", "a.npz"),
        ("explain", "a.html"),
        ("explain", "a.png"),
        ("report", "a.html"),
        ("export", "a.onnx"),
    ],
)
def test_a_result_replaces_only_a_result(command, out):
    words = [command, trained_runs.classifier(), "--out", out]
    words += ["--data", write_csv("new.csv", fruit(3)), "--keep", "farm"] * (command == "predict")
    Path(out).write_text('{"mine": 1}')
    assert "--overwrite" in run_command(*words, status=2).stderr
    assert Path(out).read_text() == '{"mine": 1}'
    run_command(*words, "--overwrite")
    run_command(*words)


@pytest.mark.parametrize(
    "header", ["prediction,actual", "prediction_date,value", "prediction_id", "prediction,p_a,note"]
)
def test_a_table_that_only_starts_like_a_result_is_spared(header):
    Path("mine.csv").write_text(f"{header}\n1,2\n")
    new = write_csv("new.csv", fruit(3))
    run_command("predict", trained_runs.classifier(), "--data", new, "--out", "mine.csv", status=2)
    assert Path("mine.csv").read_text() == f"{header}\n1,2\n"


def test_arrays_beside_a_results_are_spared():
    np.savez("mine.npz", outputs=np.ones(2), inputs=np.ones(2))
    new = write_csv("new.csv", fruit(3))
    run_command("predict", trained_runs.classifier(), "--data", new, "--out", "mine.npz", status=2)
    assert "inputs" in np.load("mine.npz")


def on_table(**data):
    return classifier(train={"epochs": 0}) | {"data": {"source": "table", "target": "kind", **data}}


def test_overwrite_spares_the_frame_that_the_new_run_reads_through_a_link():
    train(on_table(train=pd.DataFrame(fruit(30))), "real/run")
    Path("link").symlink_to("real")
    before = Path("real/run/frames/train.parquet").read_bytes()
    train(on_table(train="link/run/frames/train.parquet"), "link/run", overwrite=True)
    assert Path("real/run/frames/train.parquet").read_bytes() == before
    assert "train: frames/train.parquet" in Path("real/run/config.yaml").read_text()


def test_a_new_frame_does_not_replace_one_that_the_run_reads():
    train(on_table(train=pd.DataFrame(fruit(30))), "run")
    before = snapshot("run")
    with pytest.raises(TrainctlError, match="This run reads"):
        train(on_table(train=pd.DataFrame(fruit(30, 1)), test="run/frames/train.parquet"), "run", overwrite=True)
    assert snapshot("run") == before


def test_a_folder_is_known_under_another_spelling(monkeypatch):
    Path("pets").mkdir()
    Path("other").symlink_to("pets")
    monkeypatch.setattr(os.path, "realpath", lambda path, **_: os.path.abspath(path))  # as for PETS on macOS
    assert lands_on(Path("other/cat.png"), Path("pets"))


def predict(out, *more, status=0):
    new = write_csv("new.csv", fruit(3))
    return run_command("predict", trained_runs.classifier(), "--data", new, "--out", out, *more, status=status)


@pytest.mark.parametrize("out", ["a.csv", "a.jsonl", "a.npz"])
def test_a_file_that_only_looks_like_a_result_is_kept(out):
    Path("a.csv").write_text("farm,prediction\nnorth,mine\n")
    Path("a.jsonl").write_text('{"prediction": "mine"}\n')
    np.savez("a.npz", outputs=np.ones(2))
    mine = Path(out).read_bytes()
    predict(out, "--keep", "farm", "--layer", "absent", status=2)
    assert Path(out).read_bytes() == mine
    assert f"kept as {out}.old" in predict(out, "--keep", "farm").stderr
    predict(out)  # its own result, whatever the columns
    Path(out).write_bytes(mine)
    predict(out, "--overwrite")
    assert [path.read_bytes() for path in Path().glob("*.old*")] == [mine] != [Path(out).read_bytes()]


def test_a_look_alike_stays_in_place_until_the_result_is_whole():
    Path("mine.csv").write_text("prediction\nmine\n")
    Path("link.csv").symlink_to("mine.csv")
    with pytest.raises(KeyboardInterrupt), ownership.result_file(Path("link.csv"), False):
        raise KeyboardInterrupt
    assert sorted(os.listdir()) == ["link.csv", "mine.csv"]
    predict("link.csv")
    assert Path("link.csv").is_symlink() and Path("mine.csv.old").read_text() == "prediction\nmine\n"


@pytest.mark.parametrize("cache", [None, Path("new.csv")])
def test_results_need_no_cache(monkeypatch, cache):
    monkeypatch.setattr(ownership, "user_folder", lambda _: cache)
    predict("a.csv")
    predict("a.csv")
    assert Path("a.csv.old").read_bytes() == Path("a.csv").read_bytes()
