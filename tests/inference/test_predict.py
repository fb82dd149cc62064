import json
import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import trained_runs
from click.testing import CliRunner
from PIL import Image
from safetensors.numpy import load_file
from trained_runs import dense, fruit, read_csv, run_command, write_csv

import trainctl
from trainctl.backend.lanes import Workload
from trainctl.cli.main import main
from trainctl.core.errors import DataError
from trainctl.inference.array_files import array_file
from trainctl.inference.model import Model
from trainctl.nn import batch_size
from trainctl.nn.runner import Runner
from trainctl.runs.evaluate import evaluate_run


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_model_file_alone_predicts_rows_with_other_columns():
    shutil.copy(trained_runs.classifier() / "model.safetensors", ".")
    rows = [
        {"id": number, "noise": 0, "FARM": farm, "weight": weight}
        for number, (farm, weight) in enumerate([("south", 205), ("unheard of", 95), ("north", ""), ("north", 100)])
    ]
    run_command("predict", "model.safetensors", "--data", write_csv("new.csv", rows), "--out", "out.csv")
    written = read_csv("out.csv")
    assert list(written[0]) == ["prediction", "p_apple", "p_melon", "p_pear"]
    assert [row.pop("prediction") for row in written] == ["pear", "apple", "melon", "apple"]
    probabilities = [[float(cell) for cell in row.values()] for row in written]
    np.testing.assert_allclose(np.sum(probabilities, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(probabilities, trainctl.load("model.safetensors").predict(rows).probabilities, atol=1e-6)


def test_every_format_says_the_same():
    command = "predict", trained_runs.classifier(), "--data", write_csv("new.csv", fruit(7, seed=1))
    for name in ("out.csv", "out.jsonl", "out.npz"):
        run_command(*command, "--out", name)
    assert run_command(*command).stdout == Path("out.csv").read_text()
    assert run_command(*command, "--format", "jsonl").stdout == Path("out.jsonl").read_text()
    scores = np.exp(np.load("out.npz")["outputs"])
    for row, line, own in zip(read_csv("out.csv"), json_lines(Path("out.jsonl").read_text()), scores, strict=True):
        assert row["prediction"] == line["prediction"]
        assert float(row["p_pear"]) == line["probabilities"]["pear"] == pytest.approx(own[2] / own.sum(), rel=1e-4)


def test_numbers_come_in_the_targets_own_units():
    rows = fruit(20, seed=1)
    run_command("predict", trained_runs.regressor(), "--data", write_csv("new.csv", rows), "--out", "out.csv")
    predicted = [float(row["prediction"]) for row in read_csv("out.csv")]
    np.testing.assert_allclose(predicted, [row["price"] for row in rows], atol=10)


def test_several_targets_get_a_column_each():
    config = trained_runs.fruit_config(Path.cwd(), ["price", "noise"]) | {"loss": "mse", "network": [dense(2)]}
    config["data"] |= {"train": "fruit.csv", "features": ["weight"]}
    trainctl.train(config | {"optimizer": "sgd", "train": {"epochs": 0}})
    run_command("predict", "--data", "fruit.csv", "--out", "out.csv")
    assert list(read_csv("out.csv")[0]) == ["prediction_price", "prediction_noise"]
    first = json_lines(run_command("predict", "--data", "fruit.csv", "--format", "jsonl").stdout)[0]
    assert first["prediction"]["price"] == float(read_csv("out.csv")[0]["prediction_price"]) > 500


def test_one_sigmoid_output_is_two_classes():
    model = trainctl.load(trained_runs.binary())
    found = model.predict({"weight": [90, 210], "farm": ["north"] * 2, "noise": [0, 0]})
    assert model.class_names == found.predictions.tolist() == ["no", "yes"]
    np.testing.assert_allclose(found.probabilities[:, 1], 1 / (1 + np.exp(-found.outputs[:, 0])), rtol=1e-5)
    np.testing.assert_allclose(found.probabilities.sum(axis=1), 1, rtol=1e-5)


def test_yes_or_no_outputs_list_those_that_hold():
    np.savez("new.npz", x=[[2, -2, 2], [-2, -2, -2]])
    command = "predict", trained_runs.multi_label(), "--data", "new.npz"
    assert [line.split(",")[0] for line in run_command(*command).stdout.splitlines()] == ["prediction", "0|2", ""]
    assert [row["prediction"] for row in json_lines(run_command(*command, "--format", "jsonl").stdout)] == [
        ["0", "2"],
        [],
    ]


def test_a_tagger_gives_one_row_for_each_sentence():
    Path("new.conll").write_text("so\ngreat\n\nfilm\n")
    command = "predict", trained_runs.tagger(), "--data", "new.conll"
    run_command(*command, "--out", "out.csv")
    assert [(row["prediction"], row["tokens"]) for row in read_csv("out.csv")] == [
        ("L2 L5", "so great"),
        ("L4", "film"),
    ]
    first = json_lines(run_command(*command, "--format", "jsonl").stdout)[0]
    assert (first["prediction"], first["tokens"], len(first["probability"])) == (["L2", "L5"], ["so", "great"], 2)
    found = trainctl.load(trained_runs.tagger()).predict(["so great", "film"])
    assert found.predictions.tolist() == [["L2", "L5"], ["L4", None]]
    assert not found.probabilities[1, 1].any()


def test_a_pipe_gets_utf_8_whatever_the_locale():
    Path("new.conll").write_text("São\nPaulo\n", "utf-8")
    result = CliRunner(charset="ascii").invoke(main, ["predict", str(trained_runs.tagger()), "--data", "new.conll"])
    assert result.stdout_bytes.endswith("São Paulo\n".encode())


def test_characters_are_written_as_text():
    Path("new.txt").write_text("abd\nabcab")
    run_command("predict", trained_runs.language_model(), "--data", "new.txt", "--out", "out.csv")
    (row,) = read_csv("out.csv")
    assert (row["tokens"], row["prediction"][2:], len(row["probability"].split())) == ("abd\nabcab", "\nabcabd", 9)


def test_python_threads_can_share_a_model():
    model = trainctl.load(trained_runs.tagger())
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda count: model.predict(["so " * count]).lengths[0], range(1, 200))
    assert list(found) == list(range(1, 200))


def test_sequences_of_a_new_length_get_what_they_would_alone(monkeypatch):
    monkeypatch.setattr(Model, "_capacity", lambda *_: 2)
    x, lengths = np.random.default_rng(0).normal(size=(5, 14, 2)), [3, 1, 12, 5, 2]
    np.savez("new.npz", x=x, lengths=lengths)
    run_command("predict", trained_runs.series(), "--data", "new.npz", "--out", "out.npz")
    outputs, model = np.load("out.npz")["outputs"], trainctl.load(trained_runs.series())
    assert outputs.shape == x.shape
    assert np.load("out.npz")["lengths"].tolist() == lengths
    np.testing.assert_array_equal(model.predict(x, lengths).outputs, outputs)
    for example, length, output in zip(x, lengths, outputs, strict=True):
        np.testing.assert_allclose(output[:length], model.predict(example[None, :length]).outputs[0], atol=1e-5)
        assert not output[length:].any()
    run_command("predict", trained_runs.series(), "--data", "new.npz", "--out", "out.csv")
    cell = read_csv("out.csv")[3]["prediction_1"].removeprefix("'")
    np.testing.assert_allclose([float(step) for step in cell.split()], outputs[3, :5, 1], rtol=1e-5)


def test_pictures_are_listed_with_their_files():
    Path("new").mkdir()
    for row in (2, 0):
        pixels = np.full((6, 5), 30, np.uint8)
        pixels[row] = 255
        Image.fromarray(pixels).save(f"new/row{row}.png")
    run_command("predict", trained_runs.pictures(), "--data", "new", "--out", "out.csv")
    assert [(Path(row["file"]).name, row["prediction"]) for row in read_csv("out.csv")] == [
        ("row0.png", "0"),
        ("row2.png", "2"),
    ]


def test_best_weights_are_another_model():
    run, rows = trained_runs.regressor(), fruit(3)
    tensors = load_file(run / "best.safetensors")
    model = trainctl.load(run, weights="best")
    unmoved = model.predict([{"weight": "", "farm": "unheard of", "noise": ""}])
    np.testing.assert_allclose(unmoved.outputs[0], tensors["dense1.bias"])
    np.testing.assert_array_equal(model.predict(write_csv("new.csv", rows)).outputs, model.predict(rows).outputs)


@pytest.mark.parametrize("suffix", [".csv", ".npz"])
def test_memory_does_not_grow_with_the_file(suffix):
    def peak(count):
        np.save("new.npy", np.zeros((count, 3), np.float32))
        tracemalloc.start()
        try:
            run_command("predict", trained_runs.multi_label(), "--data", "new.npy", "--out", f"out{suffix}")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(10)
    assert peak(60_000) < 1.5 * peak(20_000)


def test_array_files_pad_batches_of_different_widths():
    with array_file(Path("out.npz")) as arrays:
        arrays.append({"a": np.ones((2, 1), np.int64)})
        arrays.append({"a": np.full((1, 3), 2)})
    assert np.load("out.npz")["a"].tolist() == [[1, 0, 0], [1, 0, 0], [2, 2, 2]]
    assert os.listdir() == ["out.npz"]


def test_the_input_and_the_runs_files_are_never_overwritten():
    run = shutil.copytree(trained_runs.classifier(), "run")
    before = write_csv("new.csv", fruit(3)).read_bytes()
    Path("link.csv").symlink_to("new.csv")
    os.link("new.csv", "twin.csv")
    for name in ("new.csv", "./run/../new.csv", "link.csv", "twin.csv"):
        assert "overwrite" in run_command("predict", run, "--data", "new.csv", "--out", name, status=2).stderr
    assert Path("new.csv").read_bytes() == before
    assert (
        "own files" in run_command("predict", run, "--data", "new.csv", "--out", "run/metrics.jsonl", status=2).stderr
    )


@pytest.mark.parametrize(("name", "message"), [("out.xlsx", ".csv"), ("nowhere/out.csv", "does not exist")])
def test_a_bad_destination_is_refused(name, message):
    assert message in run_command("predict", "--data", "new.csv", "--out", name, status=2).stderr


def test_a_failure_keeps_the_earlier_output():
    Path("out.csv").write_text("prediction\nearlier")
    path = write_csv("new.csv", [*fruit(3), fruit(1)[0] | {"weight": "heavy"}])
    assert (
        "line 5"
        in run_command("predict", trained_runs.classifier(), "--data", path, "--out", "out.csv", status=2).stderr
    )
    assert Path("out.csv").read_text() == "prediction\nearlier"


def test_errors_count_examples_from_the_start_of_the_data(monkeypatch):
    np.savez("ids.npz", x=np.ones((4, 5), int), y=[0, 1, 0, 1])
    network = [{"type": "embedding", "input_dim": 3, "output_dim": 2}, "flatten", dense(2)]
    config = {"data": {"source": "npz", "train": "ids.npz"}, "network": network, "loss": "softmax_cross_entropy"}
    model = trainctl.load(trainctl.train(config | {"optimizer": "sgd", "train": {"epochs": 0}}).run)
    monkeypatch.setattr(Model, "_capacity", lambda *_: 2)
    with pytest.raises(DataError, match=r"Example 4 .* id 3"):
        model.predict([[1] * 5] * 3 + [[3] * 5])
    with pytest.raises(DataError, match="needs exactly 5"):
        model.predict([[1] * 6])


@pytest.mark.parametrize("threads", [1, 2])
def test_predict_takes_batches_at_least_as_large_as_evals(monkeypatch, threads):
    x = np.zeros((40, 1, 160, 160), np.float32)
    np.savez("data.npz", x=x, y=np.arange(len(x)) % 2)
    config = {"data": {"source": "npz", "train": "data.npz"}, "network": ["flatten", dense(2)], "optimizer": "sgd"}
    run = trainctl.train(config | {"loss": "softmax_cross_entropy", "train": {"epochs": 0}}).run
    sizes, workload = [], Workload.of
    monkeypatch.setattr(batch_size, "_VALUES_AT_ONCE", 2 * x[0].size)  # as if the network were large
    monkeypatch.setattr(Workload, "of", lambda *given, **more: sizes.append(given[1]) or workload(*given, **more))
    evaluate_run(run, threads=threads)
    trainctl.load(run, threads=threads).predict(x)
    assert sizes[0] == sizes[1] == 8 * threads


@pytest.mark.parametrize("command", ["predict", "explain"])
@pytest.mark.parametrize("long_every", [10, 150])
def test_short_sentences_are_not_padded_to_a_long_one(command, long_every, monkeypatch):
    def forward(module, examples, real=trainctl.Module.forward):
        outputs = real(module, examples)
        steps.append((outputs[..., 0].size, module.output_lengths.sum()))
        return outputs

    def outputs_alone(runner, examples, real=Runner.run):
        ((outputs, lengths, _),) = (results := real(runner, examples)).values()
        steps.append((outputs[..., 0].size, lengths.sum()))
        return results

    words = [["good", "film"] * (1 if at % long_every else 500) for at in range(1, 200)]
    Path("new.conll").write_text("\n".join("".join(f"{word}\n" for word in own) for own in words))
    run, steps = trained_runs.tagger(), []
    monkeypatch.setattr(trainctl.Module, "forward", forward)
    monkeypatch.setattr(Runner, "run", outputs_alone)
    run_command(command, run, "--data", "new.conll", "--out", "out.npz", *["--steps", 2] * (command == "explain"))
    padded, real = np.sum(steps, axis=0)
    assert padded < 7 * real and len(steps) < len(words) / 2
    if command == "explain":
        assert np.load("out.npz")["attributions"].shape == (199, 1000)
        return
    model = trainctl.load(run)
    whole, alone = model.predict(words), [model.predict([own]) for own in (words[0], words[149])]
    np.testing.assert_array_equal(np.load("out.npz")["outputs"], whole.outputs)
    for at, own in zip((0, 149), alone, strict=True):
        length = len(words[at])
        np.testing.assert_allclose(whole.probabilities[at, :length], own.probabilities[0], atol=1e-6)
        assert whole.predictions[at].tolist() == [*own.predictions[0], *[None] * (1000 - length)]
        assert not whole.probabilities[at, length:].any()


def test_a_result_that_is_mostly_padding_is_an_ordinary_array():
    model = trainctl.load(trained_runs.tagger())
    found, alone = model.predict([["good"]] * 299 + [["good"] * 4000]), model.predict([["good"]])
    for array, wanted in ((found.outputs, alone.outputs), (found.probabilities, alone.probabilities)):
        assert array.shape[:2] == (300, 4000) and array.flags.writeable and not array[:-1, 1:].any()
        np.testing.assert_allclose(array[:, :1], np.repeat(wanted, 300, axis=0), atol=1e-6)
