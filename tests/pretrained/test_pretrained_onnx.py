"""A pretrained model's ONNX file, with the tokenizer that is written beside it."""

import json
from pathlib import Path

from exported_models import assert_as_predicted, exported
from tiny_models import byte_tokenizer, labelled_lines, publish, train, trunk
from trained_runs import write_csv

import trainctl

UNTRAINED = ["train.epochs=0"]


def test_pairs_are_joined_and_cut():
    publish("bert"), write_csv("t.csv", [{"a": "so", "b": "great", "y": "l"}, {"a": "film", "b": "so", "y": "r"}])
    train({"source": "table", "train": "t.csv", "target": "y", "text_pair": ["a", "b"]}, overrides=UNTRAINED)
    sizes = [(first, second) for first in range(12) for second in range(12)]
    columns = {"a": ["so " * first for first, _ in sizes], "b": ["great " * second for _, second in sizes]}
    assert_as_predicted(exported(second="b")(columns), trainctl.load("run").predict(columns))


def test_the_tokenizers_settings_hold():
    publish("gpt2", architectures=["GPT2ForSequenceClassification"], pad_token_id=byte_tokenizer().token_to_id("d"))
    (tokenizer := byte_tokenizer()).add_special_tokens(["<end>"])
    tokenizer.save("model/tokenizer.json")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "truncation_side": "left", "split_special_tokens": True}
    Path("model/tokenizer_config.json").write_text(json.dumps(settings))
    train(labelled_lines() | {"max_length": 12}, trunk(head=True), overrides=UNTRAINED)
    texts = ["", "odd", "dd", "a<end>b", "the start of this text is cut"]
    assert_as_predicted(exported()({"text": texts}), trainctl.load("run").predict(texts))
