"""Word pairs, prefixes, suffixes and shapes, as further inputs."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from data_helpers import load, predicted, stored, table, values, write
from trained_runs import run_command

import trainctl
from trainctl.core.errors import ConfigError
from trainctl.data.needs import DataNeeds


def reading(*names):
    return DataNeeds(names, names)


def test_each_word_has_one_of_each_feature():
    needs = reading("data", "data.pair", "data.prefix2", "data.suffix3", "data.shape")
    dataset = load("lines", write("a.txt", "x Not GOOD\ny McCoy 42\n"), needs, min_count=1, lowercase=True)
    tokens = {name: np.array(found.vocabulary) for name, found in stored(dataset).encoders.items()}
    assert {name: tokens[name][values(dataset, name=name)].ravel().tolist() for name in tokens} == {
        "data": ["not", "good", "mccoy", "42"],
        "data.pair": [" not", "not good", " mccoy", "mccoy 42"],
        "data.prefix2": ["no", "go", "mc", "42"],
        "data.suffix3": ["not", "ood", "coy", "42"],
        "data.shape": ["ul", "u", "ulul", "d"],
    }
    assert tokens["data.suffix3"][predicted(dataset, write("new.txt", "food ab\n"), "data.suffix3")[0]].tolist() == [
        "ood",
        "<unk>",
    ]


def test_a_tables_text_has_them_and_its_other_columns_do_not():
    content = "body,shop,label\nso good,a,x\nso bad,b,y\n"
    dataset = table(content, reading("body.pair", "shop"), text_columns="body", id_columns="shop")
    assert stored(dataset).token_names("body.pair") == ["<unk>", " so"]
    with pytest.raises(ConfigError, match="'shop' is not a text input"):
        table(content, reading("body", "shop.pair"), text_columns="body", id_columns="shop")


def test_the_starter_tagger_reads_words_that_it_never_saw():
    random = np.random.default_rng(0)
    endings = {"ing": "VERB", "ly": "ADV", "tion": "NOUN"}

    def sentences(count):
        chosen = random.choice(list(endings), (count, 4))
        return "\n".join(
            "".join(f"{''.join(random.choice(list('bcdfghkm'), 6))}{end}\t{endings[end]}\n" for end in row)
            for row in chosen
        )

    Path("train.conll").write_text(sentences(150))
    run_command("init", "--data", "train.conll")
    run_command("train", "config.yaml", "--out", "run", "--set", "train.epochs=8")
    model = trainctl.load("run")
    found = model.predict(["zorbly zorbing zorbtion"])
    assert found.predictions.tolist() == [["ADV", "VERB", "NOUN"]]

    run_command("explain", "run", "--limit", 3, "--out", "why.npz")
    assert sorted(np.load("why.npz")) == ["attributions", "delta", "target"]  # summed into their words
    assert "data.suffix" not in run_command("explain", "run", "--limit", 1).stdout
    run_command("export", "run", "--out", "tagger.onnx")
    inputs = [each.name for each in onnxruntime.InferenceSession("tagger.onnx").get_inputs()]
    assert "data.suffix3" in inputs
    assert [name for name in inputs if "lengths" in name] == ["lengths"]
