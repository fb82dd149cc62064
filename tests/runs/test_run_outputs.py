"""Several outputs, examples' weights, and the contrastive loss: what they train, against plain NumPy."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from launchers import MPIEXEC
from small_runs import TRAINCTL, largest_difference, records, run_process, tensors, write_config

import trainctl
from trainctl.backend.switches import switched
from trainctl.cli.main import main
from trainctl.core.errors import ConfigError, DataError, UsageError
from trainctl.nn.contrast import contrast

COUNT, WINDOW = 31, 12


def dense(name, units, **more):
    return {"type": "dense", "name": name, "units": units, **more}


def two_outputs(**sections):
    """Some examples lack each label, and the last window has no class at all."""
    random = np.random.default_rng(0)
    kinds = np.where(random.random(COUNT) < 0.4, -1, np.arange(COUNT) % 3)
    kinds[:3], kinds[24:] = [0, 1, 2], -1
    sizes = np.where(random.random((COUNT, 1)) < 0.3, np.nan, random.normal(size=(COUNT, 2))).astype("f")
    x, trust = random.normal(size=(COUNT, 5)).astype("f"), random.uniform(0, 5, COUNT) * (np.arange(COUNT) != 4)
    np.savez("d.npz", x=x, kinds=kinds, sizes=sizes, trust=trust)
    return {
        "data": {"source": "npz", "train": "d.npz", "weight": "trust"},
        "network": [
            dense("trunk", 7, activation="tanh"),
            dense("kind", "auto"),
            dense("size", "auto", inputs=["trunk"]),
        ],
        "outputs": [
            {"layer": "kind", "target": "kinds", "loss": "softmax_cross_entropy"},
            {"layer": "size", "target": "sizes", "loss": "mse", "weight": 0.3},
        ],
        "optimizer": {"type": "sgd", "learning_rate": 0.1},
        "train": {"epochs": 1, "batch_size": WINDOW, "shuffle": False, "threads": 1},
    } | sections


def pairs(**sections):
    random = np.random.default_rng(1)
    np.savez(
        "d.npz", x=random.normal(size=(COUNT, 5)), other=random.normal(size=(COUNT, 8)), trust=random.random(COUNT)
    )
    return {
        "data": {"source": "npz", "train": "d.npz", "weight": "trust"},
        "network": [dense("query", 4), dense("answer", 4, inputs=["other"])],
        "loss": {"type": "contrastive", "layers": ["query", "answer"], "scale": 5},
        "optimizer": {"type": "sgd", "learning_rate": 0.1},
        "train": {"epochs": 1, "batch_size": WINDOW, "shuffle": False, "threads": 1},
    } | sections


def with_dropout(config):
    """After the first layer, whose readers then read the dropout."""
    first, *rest = config["network"]
    early = first | {"name": "early"}
    return config | {"network": [early, {"type": "dropout", "name": first["name"], "rate": 0.3}, *rest]}


def layer(w, name, x):
    return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]


def cross_entropy(scores, classes):
    return np.log(np.exp(scores).sum(1)) - scores[np.arange(len(scores)), classes]


def loss_of_two(w, data, rows):
    x, kinds, sizes = (data[name][rows] for name in ("x", "kinds", "sizes"))
    hidden, trust = np.tanh(layer(w, "trunk", x)), (data["trust"] / data["trust"].mean())[rows]
    first = (cross_entropy(layer(w, "kind", hidden), kinds) * trust)[kinds >= 0]
    second = (np.square(layer(w, "size", hidden) - sizes).mean(1) * trust)[~np.isnan(sizes[:, 0])]
    return first.sum() / max(len(first), 1) + 0.3 * second.mean()


def loss_of_pairs(w, data, rows):
    a, b = layer(w, "query", data["x"][rows]), layer(w, "answer", data["other"][rows])
    cosines = a @ b.T / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    return (cross_entropy(5 * cosines, np.arange(len(a))) * (data["trust"] / data["trust"].mean())[rows]).mean()


def plain_epoch(loss_of, start):
    """SGD by central differences."""
    w, data = {name: own.astype(np.float64) for name, own in start.items()}, dict(np.load("d.npz"))
    for first in range(0, COUNT, WINDOW):
        slopes = {name: np.zeros_like(own) for name, own in w.items()}
        for name, own in w.items():
            for at in np.ndindex(own.shape):
                for sign in (1, -1):
                    own[at] += sign * 1e-6
                    slopes[name][at] += sign * loss_of(w, data, slice(first, first + WINDOW)) / 2e-6
                    own[at] -= sign * 1e-6
        w = {name: own - 0.1 * slopes[name] for name, own in w.items()}
    return w


def passes_grad_check(config, overrides=()):
    words = ["grad-check", write_config(config), "--json", *(word for own in overrides for word in ("--set", own))]
    return json.loads(CliRunner().invoke(main, words).stdout)["passed"]


def cut(batch, threads=1):
    return [f"train.batch_size={batch}", f"train.accumulation_steps={WINDOW // batch}", f"train.threads={threads}"]


@pytest.mark.parametrize(("make", "loss_of"), [(two_outputs, loss_of_two), (pairs, loss_of_pairs)])
def test_training_follows_the_loss_of_each_window(make, loss_of):
    config = make()
    expected = plain_epoch(loss_of, tensors(trainctl.train(config, overrides="train.epochs=0").run))
    found = tensors(trainctl.train(config, overrides=cut(3, threads=2)).run)
    for name, own in expected.items():
        np.testing.assert_allclose(found[name], own, atol=2e-6)


@pytest.mark.parametrize("make", [two_outputs, pairs])
def test_with_dropout_no_layout_changes_the_result(make):
    config = with_dropout(make())
    config["train"] |= {"epochs": 2, "shuffle": True}
    whole = trainctl.train(config).run
    assert largest_difference(trainctl.train(config, overrides=cut(1)).run, whole) < 2e-6
    assert largest_difference(trainctl.train(config, overrides=[*cut(4, 3), "kvstore.contexts=2"]).run, whole) < 2e-6
    with switched(sharing="operations", poison=True):
        assert largest_difference(trainctl.train(config, overrides=cut(6, 2)).run, whole) < 2e-6
    assert largest_difference(trainctl.train(config, overrides="train.batch_size=6").run, whole) > 1e-3


@pytest.mark.ranks
@pytest.mark.parametrize("make", [two_outputs, pairs])
def test_ranks_share_a_window(make):
    config = with_dropout(make())
    config["data"] |= {"test": "d.npz"}
    alone = trainctl.train(config)
    options = [word for option in (*cut(4), "kvstore.type=dist_sync") for word in ("--set", option)]
    done = run_process(MPIEXEC, "-n", 2, *TRAINCTL, "train", write_config(config), "--out", "two", *options)
    assert done.returncode == 0, done.stderr
    assert largest_difference("two", alone.run) < 2e-6
    result = json.loads(Path("two/result.json").read_text())
    scores = {name: value for name, value in alone.test.items() if name == "test_loss" or name.endswith("recall")}
    assert {name: result[name] for name in scores} == pytest.approx(scores, 1e-5)


@pytest.mark.parametrize("make", [two_outputs, pairs])
def test_a_run_resumes_within_an_epoch(make):
    config = with_dropout(make())
    config["data"] |= {"validation": "d.npz", "test": "d.npz"}
    config["train"] |= {"epochs": 2, "shuffle": True}
    if "outputs" in config:
        config["outputs"][0]["metrics"] = ["accuracy", {"type": "top_k_accuracy", "k": 2}]
    unbroken = trainctl.train(config).run
    run = trainctl.train(config, overrides="train.max_updates=4").run
    trainctl.train(out=run, resume=True, overrides="train.max_updates=null")
    assert largest_difference(run, unbroken) == 0
    for found, expected in zip(records(run), records(unbroken), strict=True):
        assert found == pytest.approx(expected, rel=1e-12)


def test_scores_are_weighted_means_of_each_output():
    config = two_outputs()
    config["data"]["test"] = "d.npz"
    result, data = trainctl.train(config), np.load("d.npz")
    w, trust, kinds, sizes = tensors(result.run), data["trust"], data["kinds"], data["sizes"]
    hidden = np.tanh(layer(w, "trunk", data["x"]))
    right, known = layer(w, "kind", hidden).argmax(1) == kinds, ~np.isnan(sizes[:, 0])
    squares = np.average(np.square(layer(w, "size", hidden) - sizes)[known], 0, trust[known])
    assert result.test["test_loss"] == pytest.approx(loss_of_two(w, data, slice(None)), 1e-5)
    assert result.test["test_kind_accuracy"] == pytest.approx(np.average(right[kinds >= 0], weights=trust[kinds >= 0]))
    assert result.test["test_size_rmse"] == pytest.approx(np.sqrt(squares).mean(), 1e-5)
    shares = np.bincount(kinds[kinds >= 0], trust[kinds >= 0])
    assert result.baseline["test_kind_accuracy"] == pytest.approx(shares.max() / shares.sum())
    assert result.baseline["test_size_r2"] == pytest.approx(0, abs=1e-6)


def test_an_output_for_each_step_beside_one_for_the_example():
    random = np.random.default_rng(2)
    x, lengths = random.integers(0, 20, (COUNT, 9)), random.integers(1, 10, COUNT)
    tags = np.where(random.random(x.shape) < 0.3, -1, x % 3)
    np.savez("d.npz", x=x, lengths=lengths, tags=tags, intent=x[:, 0] % 2, trust=random.random(COUNT))
    config = {
        "data": {"source": "npz", "train": "d.npz", "weight": "trust"},
        "network": [
            {"type": "embedding", "name": "words", "input_dim": 20, "output_dim": 5},
            dense("tag", "auto"),
            {"type": "global_avg_pool", "inputs": ["words"]},
            dense("intent_of", "auto"),
        ],
        "outputs": [
            {"layer": "tag", "target": "tags", "loss": "softmax_cross_entropy"},
            {"layer": "intent_of", "target": "intent", "loss": "sigmoid_cross_entropy", "weight": 2},
        ],
        "optimizer": {"type": "sgd", "learning_rate": 0.1},
        "train": {"epochs": 1, "batch_size": 4, "accumulation_steps": 3, "threads": 2},
    }
    assert passes_grad_check(config)


@pytest.mark.parametrize("make", [two_outputs, pairs])
def test_grad_check_sees_a_wrong_share(make, monkeypatch):
    config = with_dropout(make())
    assert passes_grad_check(config, cut(4))
    if make is pairs:  # the negatives of a micro-batch alone

        def halves(a, b, scale, factors):
            parts = [contrast(a[i : i + 4], b[i : i + 4], scale, factors[i : i + 4]) for i in range(0, len(a), 4)]
            return [np.concatenate(own) for own in zip(*parts, strict=True)]

        monkeypatch.setattr("trainctl.training.contrast.contrast", halves)
    else:  # every example taken for a target
        monkeypatch.setattr(
            "trainctl.nn.objective.Objective.target_counts", lambda _, labels, rows, steps: rows * 0 + 1
        )
    assert not passes_grad_check(config, cut(4))


@pytest.mark.parametrize("count", [1, 2, 17, 700])
def test_the_contrastive_loss_in_blocks(count):
    random = np.random.default_rng(count)
    a, b, factors = random.normal(size=(count, 3)), random.normal(size=(count, 3)), random.random(count)

    def plain(a, b):
        cosines = a @ b.T / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
        return cross_entropy(20 * cosines, np.arange(count))

    losses, da, db = contrast(a.astype("f"), b.astype("f"), 20, factors)
    np.testing.assert_allclose(losses, plain(a, b), atol=2e-5)
    u, v = random.normal(size=(2, count, 3)) * 1e-6
    slope = (plain(a + u, b + v) - plain(a - u, b - v)) @ factors / 2
    assert (da * u + db * v).sum() == pytest.approx(slope, rel=1e-3, abs=1e-12)


def test_a_module_has_the_config_s_gradients():
    config = two_outputs()
    data = dict(np.load("d.npz"))
    layers = [config["network"][0], dense("kind", 3), dense("size", 2, inputs=["trunk"])]
    outputs = [{key: own[key] for key in own if key != "target"} for own in config["outputs"]]
    module = trainctl.Module(layers, (5,), outputs=outputs)
    data["kinds"], data["sizes"] = np.arange(COUNT) % 3, np.nan_to_num(data["sizes"])
    found = module.forward(data["x"], train_mode=True)
    assert {name: own.shape for name, own in found.items()} == {"kind": (COUNT, 3), "size": (COUNT, 2)}
    weights = data["trust"] / data["trust"].mean()
    loss, targets = module.backward(labels={"kind": data["kinds"], "size": data["sizes"]}, weights=weights)
    w = {name: own.astype(np.float64) for name, own in module.state_dict().items()}
    assert loss / targets == pytest.approx(loss_of_two(w, data, slice(None)), 1e-5)
    step = {name: np.random.default_rng(0).normal(size=own.shape) * 1e-6 for name, own in w.items()}
    ends = [loss_of_two({name: w[name] + sign * step[name] for name in w}, data, slice(None)) for sign in (1, -1)]
    slope = sum((module.parameters[name].grad * step[name]).sum() for name in w) / targets
    assert slope == pytest.approx((ends[0] - ends[1]) / 2, 1e-4)

    module.forward(data["x"], train_mode=True)
    module.backward({"size": np.ones((COUNT, 2))})
    assert not module.parameters["kind.bias"].grad.any() and (module.parameters["size.bias"].grad == COUNT).all()
    with pytest.raises(DataError, match="must be a dict"):
        module.backward(labels=data["kinds"])


def test_a_module_s_batch_is_a_contrastive_window():
    config = pairs()
    data = dict(np.load("d.npz")) | {"trust": np.ones(COUNT)}
    module = trainctl.Module(config["network"], {"data": (5,), "other": (8,)}, loss=config["loss"])
    module.forward({"data": data["x"], "other": data["other"]}, train_mode=True)
    loss, targets = module.backward()
    assert loss / targets == pytest.approx(loss_of_pairs(module.state_dict(), data, slice(None)), 1e-5)
    assert module.parameters["answer.weight"].grad.any()


def write_table(path="t.csv", rows=60, spoil=None):
    random = np.random.default_rng(3)
    lines = ["a,b,kind,mass,tags,trust"]
    for row, (a, b) in enumerate(random.normal(size=(rows, 2)).round(3)):
        cells = [a, b, "up" if a > 0 else "down", round(1000 + 100 * b, 1), "x|y" if a > b else "y", 1 + row % 3]
        cells[2 + row % 4 : 3 + row % 4] = [""] if row % 4 < 3 else cells[5:]
        lines.append(",".join(map(str, cells)))
    Path(path).write_text("\n".join((spoil or list)(lines)) + "\n")
    return {
        "data": {"source": "table", "train": path, "weight": "trust", "label_separator": "|"},
        "network": [dense("trunk", 8), *(dense(name, "auto", inputs=["trunk"]) for name in ("kind", "mass", "tags"))],
        "outputs": [
            {"layer": "kind", "target": "kind", "loss": "softmax_cross_entropy", "metrics": ["accuracy", "auc"]},
            {"layer": "mass", "target": "mass", "loss": "huber"},
            {"layer": "tags", "target": "tags", "loss": "sigmoid_cross_entropy"},
        ],
        "optimizer": {"type": "adam", "learning_rate": 0.05},
        "train": {"epochs": 25, "batch_size": 16, "threads": 1},
    }


def test_a_row_with_some_targets_missing_teaches_the_others():
    config = write_table()
    config["data"]["folds"] = 3
    config["train"]["early_stopping"] = {"metric": "validation_mass_rmse", "patience": 30}
    config["outputs"][0]["threshold"] = "f1"
    result = trainctl.train(config)
    assert result.record["examples"] == 60 and result.threshold.keys() == {"kind"}
    assert result.record["validation_kind_auc"] > 0.95 and result.record["validation_tags_accuracy"] > 0.9
    assert result.record["validation_mass_rmse"] < 10 < result.baseline["validation_mass_rmse"]


def command(*words, status=0):
    done = CliRunner().invoke(main, list(map(str, words)))
    assert done.exit_code == status, done.output
    return done.stdout if not status else done.output


def test_every_command_follows_the_outputs():
    onnxruntime = pytest.importorskip("onnxruntime")
    config = write_table()
    config["data"]["folds"] = 3
    result, run = trainctl.train(config, "run"), "run"
    scores = json.loads(command("eval", run, "--json"))
    assert scores["loss"] == pytest.approx(result.record["validation_loss"])
    assert scores["loss"] == pytest.approx(sum(own["loss"] for own in scores["outputs"].values()))
    assert scores["outputs"]["mass"]["rmse"] == pytest.approx(result.record["validation_mass_rmse"])
    assert [own["targets"] for own in scores["outputs"].values()] == [45, 45, 45]
    assert "mass: 45 targets" in command("eval", run)

    command("predict", run, "--data", "t.csv", "--out", "found.csv")
    found, table = (list(csv.DictReader(Path(name).read_text().splitlines())) for name in ("found.csv", "t.csv"))
    classes = ["kind_prediction", "kind_p_down", "kind_p_up", "mass_prediction", "tags_prediction"]
    assert list(found[0]) == [*classes, "tags_p_x", "tags_p_y"]
    known = [(own, row) for own, row in zip(found, table, strict=True) if row["mass"]]
    squares = [(float(own["mass_prediction"]) - float(row["mass"])) ** 2 for own, row in known]
    for weights, option in (([float(row["trust"]) for _, row in known], ()), (None, ("--set", "data.weight=null"))):
        on_file = json.loads(command("eval", run, "--data", "t.csv", "--json", *option))["outputs"]["mass"]
        assert on_file["rmse"] == pytest.approx(np.average(squares, weights=weights) ** 0.5, 1e-4)
    Path("new.csv").write_text(Path("t.csv").read_text().replace("trust", "other"))
    assert "--set data.weight=null" in command("eval", run, "--data", "new.csv", status=2)
    assert command("predict", run, "--split", "validation").startswith("line,fold,kind_prediction,")

    predictions = trainctl.load(run).predict([{"a": 1, "b": -1}, {"a": -1, "b": 1}])
    assert predictions["kind"].predictions.tolist() == ["up", "down"]
    assert predictions.to_arrow().column_names == list(found[0])
    assert predictions["mass"].predictions == pytest.approx([900, 1100], abs=10)

    command("export", run, "--out", "m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    scales = json.loads(metadata["preprocessing"])["features"]
    x = (np.array([[1, -1], [-1, 1]]) - [own["mean"] for own in scales]) / [own["std"] for own in scales]
    for name, outputs in zip(
        predictions, session.run([f"output_{n}" for n in predictions], {"data": x.astype("f")}), strict=True
    ):
        np.testing.assert_allclose(outputs, predictions[name].outputs, atol=1e-4)
    assert json.loads(metadata["class_names_kind"]) == ["down", "up"]

    assert "--output kind" in command("explain", run, status=2)
    command("explain", run, "--output", "mass", "--out", "why.npz")
    by_a, by_b = np.abs(np.load("why.npz")["attributions"]).mean(0)
    assert by_b > 10 * by_a
    command("report", run)
    assert all(f"{name}: importance" in Path("run/report.html").read_text() for name in predictions)


def test_a_contrastive_model_is_scored_in_its_windows_and_embeds_one_side(monkeypatch):
    trainctl.train(pairs(), "run")
    w, data = tensors("run"), dict(np.load("d.npz"))
    windows = [slice(first, first + WINDOW) for first in range(0, COUNT, WINDOW)]
    expected = sum(loss_of_pairs(w, data, rows) * len(data["x"][rows]) for rows in windows) / COUNT
    monkeypatch.setattr("trainctl.data.limits.examples_per_block", lambda values: 5)
    for source in ((), ("--data", "d.npz")):
        assert json.loads(command("eval", "run", "--json", *source))["loss"] == pytest.approx(expected, 1e-5)
    command("predict", "run", "--data", "d.npz", "--out", "both.npz")
    np.savez("one.npz", other=data["other"])
    command("predict", "run", "--data", "one.npz", "--layer", "answer", "--out", "found.npz")
    for found in (np.load("both.npz")["outputs_answer"], np.load("found.npz")["outputs"]):
        np.testing.assert_allclose(found, layer(w, "answer", data["other"]), atol=1e-5)


def test_an_autoencoder_needs_no_labels():
    config = write_table()
    config["data"] = {"source": "table", "train": "t.csv", "features": ["a", "b"], "test": "t.csv"}
    config["network"] = [dense("code", 2), dense("back", "auto")]
    config["outputs"] = [{"layer": "back", "target": "data", "loss": "mse"}]
    assert trainctl.train(config).test["test_r2"] > 0.99
    with pytest.raises(ConfigError, match="back ends in sigmoid"):
        trainctl.train(config, overrides="network.back.activation=sigmoid")
    with pytest.raises(ConfigError, match="targets from 0 to 1"):
        trainctl.train(config, overrides="outputs.0.loss=sigmoid_cross_entropy")


def test_an_autoencoder_of_shares_predicts_numbers():
    x = np.random.default_rng(0).random((60, 1)).repeat(3, 1)
    np.savez("d.npz", x=x)
    config = write_table() | {"data": {"source": "npz", "train": "d.npz"}, "network": [dense("back", "auto")]}
    config["outputs"] = [{"layer": "back", "target": "data", "loss": "sigmoid_cross_entropy"}]
    assert trainctl.train(config, "run").record["train_r2"] > 0.9
    np.testing.assert_allclose(trainctl.load("run").predict(x).predictions, x, atol=0.15)


def test_init_from_keeps_a_head_s_classes_and_scale_wherever_it_stands():
    config = write_table()
    trunk, kind, mass, _ = config["network"]
    after = {"type": "dropout", "name": "late", "inputs": ["mass"], "rate": 0}
    config["outputs"] = [config["outputs"][0], config["outputs"][1] | {"layer": "late"}]
    config["data"] = {"source": "table", "train": "t.csv", "features": ["a", "b"]}
    first = trainctl.train(config | {"network": [trunk, kind, mass, after]}).run
    write_table(spoil=lambda lines: [line for line in lines if "down" not in line])
    config |= {"network": [trunk, mass, kind, after], "init_from": str(first)}
    second = trainctl.train(config, overrides="train.epochs=0").run
    old, new = (trainctl.load(run).predict([{"a": -1, "b": 1}]).to_arrow() for run in (first, second))
    assert old == new


@pytest.mark.parametrize("source", ["table", "npz"])
@pytest.mark.parametrize("init", ["xavier", "least_squares"])
def test_rows_that_are_weighted_down_do_not_set_the_scale(source, init):
    x = np.random.default_rng(0).normal(size=90).round(3)
    y, w = np.r_[1e6, -1e5, 3 * x[2:]], np.r_[0, 1e-14, np.ones(88)]
    np.savez("d.npz", x=x[:, None], y=y, w=w)
    Path("t.csv").write_text("\n".join(["x,y,w", *(",".join(map(str, row)) for row in zip(x, y, w, strict=True))]))
    data = {"train": "t.csv", "target": "y"} if source == "table" else {"train": "d.npz", "standardize": True}
    config = {
        "data": {"source": source, "weight": "w", "folds": 2, **data},
        "network": [dense("out", 1)],
        "loss": "mse",
    }
    config |= {
        "optimizer": {"type": "adam", "learning_rate": 0.1},
        "params": [{"match": "out.*" if init == "least_squares" else "*.weight", "init": init}],
    }
    trainctl.train(config | {"train": {"epochs": 60 * (init == "xavier"), "threads": 1}}, "run")
    new = [{"x": 1}] if source == "table" else np.ones((1, 1))
    assert trainctl.load("run").predict(new).predictions == pytest.approx([3], abs=0.1)


def test_every_class_output_is_held_out_in_proportion():
    rows = [f"{row},{'abc'[row % 3]},{'rare' if row % 20 == 7 else 'usual'}" for row in range(100)]
    Path("t.csv").write_text("\n".join(["x,kind,flag", *rows]))
    config = write_table("other.csv") | {"network": [dense("kind", "auto"), dense("flag", "auto", inputs=["data"])]}
    config["outputs"] = [{"layer": name, "target": name, "loss": "softmax_cross_entropy"} for name in ("kind", "flag")]
    for seed in range(6):
        config["data"] = {"source": "table", "train": "t.csv", "validation": 0.4, "split_seed": seed}
        trainctl.train(config, "run", ["train.epochs=1", "outputs.flag.threshold=f1"], overwrite=True)
    config["data"] |= {"order_by": "x", "validation": 0.1}
    with pytest.raises(ConfigError, match=r"outputs\.1\.threshold.*lack one of the two answers"):
        trainctl.train(config, overrides="outputs.flag.threshold=f1")


def test_early_stopping_needs_its_output_s_targets():
    config = write_table()
    write_table("v.csv", spoil=lambda lines: [lines[0], *lines[2::4]])  # those without a mass
    config["data"]["validation"] = "v.csv"
    with pytest.raises(ConfigError, match="no held-out example has that target"):
        trainctl.train(config, overrides="train.early_stopping.metric=validation_mass_rmse")


def test_a_data_frame_keeps_its_targets_and_weights():
    pandas = pytest.importorskip("pandas")
    config = write_table()
    config["data"] |= {"train": pandas.read_csv("t.csv"), "features": ["a", "b"], "validation": 0.3}
    trainctl.train(config, "run", "train.epochs=1")
    assert command("predict", "run", "--split", "validation", "--keep", "trust").startswith(
        "example,trust,kind_prediction"
    )


def test_init_settles_each_target_by_itself():
    rows = [
        f"{row % 7},{'x' * (row % 2)},{['NA', 'EU'][row % 2]},{['NA', 'low', 'high'][row % 3]},{row % 5}"
        for row in range(60)
    ]
    Path("t.csv").write_text("\n".join(["a,flag,region,level,stars_given", *rows]))
    targets = (word for name in ("flag", "region", "level", "stars_given") for word in ("--target", name))
    command("init", "--data", "t.csv", *targets, "--interval", 0.5)
    trainctl.train("config.yaml", "run", ["train.epochs=1", "data.folds=2", "train.threads=1"])
    names = {"flag": ["not x", "x"], "region": ["EU", "NA"], "level": ["high", "low"], "stars_given": None}
    assert trainctl.load("run").class_names == names


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("outputs.1.layer=mas", r"outputs\.1\.layer.*no layer 'mas'. Did you mean 'mass'"),
        ("outputs.1.layer=kind", "already gives an earlier output"),
        ("outputs.1.target=weight", r"outputs\.1\.target.*no column 'weight'"),
        ("outputs.1.target=null", "name the label column with `target`"),
        ("outputs.1.metrics=[accuracy]", r"outputs\.1\.metrics.*cannot be used with the loss huber"),
        ("outputs.1.threshold=f1", r"outputs\.1\.threshold"),
        ("outputs.1.weight=-1", r"outputs\.1\.weight"),
        ("network.kind.units=5", "kind gives 5 outputs, but the data has 2 classes"),
        ("network.trunk.units=auto", "trunk has units: auto"),
        ("data.features=[a, mass]", "'mass' is also listed under `target`"),
        ("data.features=[a, trust]", "'trust' is also listed under `weight`"),
        ("data.weight=mass", "'mass' is also listed under `target`"),
        ("data.target=kind", "cannot be used with `outputs`"),
        ("loss=mse", "cannot be used with `outputs`"),
        ("outputs.0.loss={type: contrastive, layers: [kind, mass]}", "stands alone"),
    ],
)
def test_a_bad_output_is_refused_at_its_key(override, message):
    with pytest.raises(UsageError, match=message):
        trainctl.train(write_table(), overrides=override)


@pytest.mark.parametrize(("cell", "problem"), [("-2", "is -2"), ("", "is missing")])
def test_a_bad_weight_is_refused_at_its_line(cell, problem):
    config = write_table(spoil=lambda lines: [*lines[:6], lines[6][:-1] + cell, *lines[7:]])
    with pytest.raises(DataError, match=f"t.csv(, line |:)7.*'trust', {problem}"):
        trainctl.train(config)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("network.answer.units=3", "two vectors of one size"),
        ("loss.layers=[query, query]", "two different layers"),
        ("loss.layers=[query, answers]", "Did you mean 'answer'"),
        ("data.folds=3", "cannot be averaged"),
        ("train.batch_size=1", "must be 2 or more"),
    ],
)
def test_a_bad_contrastive_loss_is_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        trainctl.train(pairs(), overrides=override)


def test_init_gives_mixed_targets_an_output_each():
    write_table(rows=120, spoil=lambda lines: ["a,b,output,mass.g,tags,trust", *lines[1:]])
    command(
        "init", "--data", "t.csv", "--target", "output", "--target", "mass.g", "--weight", "trust", "--interval", 0.8
    )
    command("train", "config.yaml", "--out", "run", "--threads", 1, "--set", "data.folds=2", "--set", "train.epochs=20")
    found = trainctl.load("run").predict([{"a": 1, "b": 1, "tags": "y"}]).to_arrow().to_pylist()[0]
    assert found["output_layer_prediction"] == "up"
    assert 1000 < found["mass_g_lower"] < found["mass_g_prediction"] < found["mass_g_upper"] < 1250
