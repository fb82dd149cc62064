"""Pairs of texts: read as one input, or by two towers that share a model."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow
import pytest
import settings_cases as cases
import yaml
from safetensors.numpy import save_file
from tiny_models import config_for, publish, train, trunk, word_tokenizer
from trained_runs import run_command, write_csv

import trainctl
from trainctl.core.errors import ConfigError
from trainctl.data.new_data import chunk_from
from trainctl.store.model_file import load_model

UNTRAINED = ["train.epochs=0"]
PAIRS = {"source": "table", "train": "pairs.csv", "target": "y", "text_pair": ["a", "b"]}
TYPES = "bert.embeddings.token_type_embeddings.weight"


def write_pairs(**more):
    """The label says which side has the word awful, so that a model must tell the sides apart."""
    sides = [(f"{filler} awful", f"{filler} great") for filler in ("the film", "so", "very very so", "playing")] * 4
    rows = [{"a": side[at % 2], "b": side[1 - at % 2], "y": "lr"[at % 2]} for side in sides for at in range(2)]
    write_csv("pairs.csv", rows := [row | more for row in rows])
    return rows


def test_a_pair_is_joined_and_cut_as_its_tokenizer_does():
    publish("bert"), write_pairs()
    train(PAIRS, overrides=UNTRAINED)
    pairs = [("so " * first, "great " * second) for first in range(12) for second in range(12)]
    inputs = chunk_from([{"b": b, "a": a} for a, b in pairs], load_model("run").preprocessing).examples.inputs
    tokenizer = word_tokenizer()
    tokenizer.no_padding(), tokenizer.enable_truncation(12)
    expected = tokenizer.encode_batch(pairs)
    assert inputs["data"].values.tolist() == [number for own in expected for number in own.ids]
    assert inputs["data.segment"].values.tolist() == [number for own in expected for number in own.type_ids]


def test_only_the_second_text_gets_the_second_token_type():
    tensors, rows = publish("bert"), write_pairs()[:3]
    joined = [{"a": f"{row['a']} [SEP] {row['b']}"} for row in rows]
    (tokenizer := word_tokenizer()).add_special_tokens(["[SEP]"])
    tokenizer.save("model/tokenizer.json")

    def outputs(data, new, types):
        save_file(tensors | {TYPES: tensors[TYPES][types]}, "model/model.safetensors")
        train(data, trunk(head=True), out=(out := f"run{len(list(Path().glob('run*')))}"), overrides=UNTRAINED)
        return trainctl.load(out).predict(new).outputs

    one_text = outputs(PAIRS | {"text_pair": None, "text_columns": "a", "ignore": "b"}, joined, [0, 1])
    np.testing.assert_allclose(outputs(PAIRS, rows, [0, 0]), one_text, atol=1e-6)
    assert np.abs(outputs(PAIRS, rows, [0, 1]) - one_text).max() > 1e-3


def test_a_cross_encoder_learns_and_every_command_takes_it(caplog):
    publish("bert")
    rows = write_pairs(note=1.5)
    train(PAIRS, trunk(head=True), overrides=["train.epochs=25"])
    assert "'note' are left out" in caplog.text
    found = trainctl.load("run").predict(rows)
    assert found.predictions.tolist() == [row["y"] for row in rows]
    assert "awful [SEP]" in run_command("explain", "run", "--limit", "1", "--steps", "8").stdout
    run_command("export", "run", "--out", "model.onnx")
    inputs, first = chunk_from(rows, load_model("run").preprocessing).examples.inputs, np.arange(6)
    feed = {name: column.padded(first).astype(np.int64) for name, column in inputs.items()}
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(
        None, feed | {"lengths": inputs["data"].lengths[first]}
    )
    np.testing.assert_allclose(exported, found.outputs[first], atol=1e-4)
    run_command("export", "run", "--format", "transformers", "--out", "tuned")
    train(PAIRS, trunk("tuned", head=True), out="again", overrides=UNTRAINED)
    np.testing.assert_allclose(trainctl.load("again").predict(rows).outputs, found.outputs, atol=1e-6)
    write_csv("pairs.csv", [rows[0] | {"b": "so"}, *rows[1:]])
    assert "changed" in run_command("eval", "run").stderr


def test_a_frames_other_columns_stay_out_of_the_run():
    publish("bert")
    frame = pyarrow.Table.from_pylist(write_pairs(secret="hush"))
    train(PAIRS | {"train": frame, "categorical": "secret"}, overrides=UNTRAINED)
    assert not any(b"secret" in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    run_command("eval", "run")


@pytest.mark.parametrize(
    ("data", "layers", "problem"),
    [
        ({}, [{"type": "embedding", "output_dim": 2}], "needs a pretrained layer"),
        ({"text_pair": ["a", "a"]}, [], "text_pair"),
        ({"text_columns": "b"}, [], "also listed under `text_columns`"),
        ({"max_length": 3}, [], "3 special tokens"),
    ],
)
def test_a_pair_that_cannot_be_read_is_refused(data, layers, problem):
    publish("bert"), write_pairs()
    with pytest.raises(ConfigError, match=problem):
        trainctl.train(config_for(PAIRS | data, *layers), "run")


def texts(count, seed):
    """All different, and long enough to be free text."""
    random, words = np.random.default_rng(seed), ["the", "film", "was", "so", "very", "great", "awful", "playing"]
    return list(dict.fromkeys(" ".join(random.choice(words, 4)) for _ in range(2 * count)))[:count]


def vectors(model, some, *more):
    write_csv("texts.csv", [{"text": text} for text in some])
    run_command("embed", model, "--data", "texts.csv", "--column", "text", "--out", "vectors.npz", *more)
    found = np.load("vectors.npz")["outputs"]
    return found / np.linalg.norm(found, axis=1, keepdims=True)


def init(rows, *more):
    write_csv("pairs.csv", rows)
    run_command("init", "--data", "pairs.csv", *more, "--pretrained", "model")
    return yaml.safe_load(Path("config.yaml").read_text())


def untrained(rows):
    trainctl.train("config.yaml", "run", [*UNTRAINED, "train.threads=1"])
    return trainctl.load("run").predict(rows)


@pytest.mark.parametrize("form", ["number", "classes", "with a column"])
def test_init_starts_a_sentence_model_from_its_cosine(form):
    cases.SENTENCES["dense"]()
    first, second = texts(80, 0), texts(80, 1)
    cosines = (vectors("model", first) * vectors("model", second)).sum(axis=1)
    labels = np.where(cosines > np.median(cosines), "alike", "unlike") if form == "classes" else 5 * cosines + 1
    rows = [{"a": a, "b": b, "y": y} for a, b, y in zip(first, second, labels.tolist(), strict=True)]
    rows = [row | {"size": at % 7 + 0.5} for at, row in enumerate(rows)] if form == "with a column" else rows
    assert "text_pair" not in init(rows, "--target", "y")["data"]
    found = untrained(rows)
    if form == "classes":
        assert np.corrcoef(found.outputs[:, 0], cosines)[0, 1] < -0.999 and (found.predictions == labels).mean() > 0.8
    else:
        np.testing.assert_allclose(found.predictions, labels, atol=0.01 * np.abs(labels).max() + 0.1 * labels.std())


def test_init_joins_texts_whose_cosine_says_nothing():
    cases.SENTENCES["first"]()
    rows = [{"a": a, "b": b, "y": y} for a, b in zip(texts(40, 0), texts(40, 1), strict=True) for y in "lr"]
    config = init([row | {"size": at % 7 + 0.5} for at, row in enumerate(rows)], "--target", "y")
    assert config["data"]["text_pair"] == ["a", "b"] and config["loss"] == "softmax_cross_entropy"
    assert untrained([rows[0] | {"size": 1}]).probabilities.shape == (1, 2)


@pytest.mark.parametrize("names", [["score"], ["Yes", "No"]])
def test_init_keeps_a_cross_encoders_head(names):
    publish("bert", id2label=dict(enumerate(names)))
    rows = [{"a": a, "b": b} for a, b in zip(texts(60, 0), texts(60, 1), strict=True)]
    write_csv("pairs.csv", rows)
    train(PAIRS | {"target": None}, trunk(head=True), out="own", loss="output_sum", overrides=UNTRAINED)
    own = trainctl.load("own").predict(rows).outputs
    labels = ["yes", "no"] * 30 if len(names) > 1 else (3 * own[:, 0] / own.std()).tolist()
    init([row | {"y": y} for row, y in zip(rows, labels, strict=True)], "--target", "y")
    found = untrained(rows)
    if len(names) > 1:
        np.testing.assert_allclose(found.outputs, own, atol=1e-6)
    else:
        assert np.corrcoef(found.predictions, labels)[0, 1] > 0.9999


@pytest.mark.parametrize("model", ["plain", "dense"])
def test_matching_texts_are_learnt_ranked_and_exported(model):
    cases.SENTENCES[model]() if model == "dense" else publish("bert")
    questions, answers = texts(90, 0), (texts(60, 1) * 2)[:90]  # some answers recur
    rows = [{"q": q, "id": at, "a": a} for at, (q, a) in enumerate(zip(questions, answers, strict=True))]
    init(rows, *["--pairs", "q", "a"] * (model == "plain"))
    trainctl.train("config.yaml", "run", ["train.threads=1", "data.max_length=5"])
    result = json.loads(Path("run/result.json").read_text())
    assert 0 <= result["validation_top_1_recall"] < result["validation_top_10_recall"] <= 1

    cut = [" ".join(word_tokenizer().encode(f"{text} ", add_special_tokens=False).tokens[:3]) for text in answers]
    sides = vectors("run", questions), vectors("run", answers)
    cosines, firsts = sides[0] @ sides[1].T, [cut.index(own) for own in dict.fromkeys(cut)]
    ranks = (cosines[:, firsts] > cosines.diagonal()[:, None] + 1e-6).sum(axis=1)
    scores = json.loads(run_command("eval", "run", "--data", "pairs.csv", "--json").stdout)
    assert [scores[f"top_{k}_recall"] for k in (1, 10)] == pytest.approx(
        [(ranks < k).mean() for k in (1, 10)], abs=0.012
    )
    assert 0 < scores["top_10_recall"] < 1

    run_command("export", "run", "--format", "transformers", "--out", "tuned")
    np.testing.assert_allclose(vectors("tuned", questions), sides[0], atol=1e-5)
    np.testing.assert_allclose(np.load("vectors.npz")["outputs"], sides[0], atol=1e-5)
