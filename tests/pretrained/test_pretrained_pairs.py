"""Pairs of texts: read as one input, or by two towers that share a model."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import save_file
from tiny_models import config_for, publish, train, trunk, word_tokenizer
from trained_runs import run_command, write_csv

import trainctl
from trainctl.core.errors import ConfigError
from trainctl.data.new_data import examples_from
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
    inputs = examples_from([{"b": b, "a": a} for a, b in pairs], load_model("run").preprocessing).inputs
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
    inputs, first = examples_from(rows, load_model("run").preprocessing).inputs, np.arange(6)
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
