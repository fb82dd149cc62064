"""Text through a published model's own tokenizer."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml
from tiny_models import END, WORD_PIECES, byte_tokenizer, config_for, labelled_lines, publish, train, trunk
from trained_runs import read_csv, run_command, write_csv

import trainctl
from trainctl.config import load_config
from trainctl.core.errors import UsageError
from trainctl.data import limits
from trainctl.inference.generate import generate
from trainctl.runs.setup import prepare
from trainctl.store.model_file import load_model

DENSE = {"type": "dense", "units": "auto"}


def loaded(data, *layers):
    return prepare(load_config(config_for(data, *layers)))[0]


def ids_of(column):
    return [column.padded(np.array([index]))[0].tolist() for index in range(len(column))]


def pieces_of(column):
    return [" ".join(WORD_PIECES[number] for number in ids) for ids in ids_of(column)]


@pytest.mark.parametrize(
    ("family", "more", "longest"), [("bert", {}, 12), ("xlm-roberta", {}, 10), ("bert", {"max_length": 8}, 8)]
)
def test_texts_get_special_tokens_and_are_cut_at_the_longest_input(family, more, longest):
    publish(family)
    texts = ["The FILM was awful.", "", "zebra plays", "so " * 30]
    write_csv("data.csv", [{"text": text, "label": "ab"[at % 2]} for at, text in enumerate(texts)])
    dataset = loaded({"source": "table", "train": "data.csv", "target": "label", "text_columns": "text"} | more)
    assert pieces_of(dataset.splits["train"].inputs["data"]) == [
        "[CLS] the film was aw ##ful . [SEP]",
        "[CLS] [SEP]",
        "[CLS] [UNK] play ##s [SEP]",
        f"[CLS] {'so ' * (longest - 2)}[SEP]",
    ]
    assert f"Cut 1 of the train file's 4 texts to {longest} tokens" in dataset.notes


def test_keys_that_cannot_hold_are_refused():
    publish("bert")
    with pytest.raises(UsageError, match=r"data.lowercase.*own tokenizer"):
        loaded(labelled_lines() | {"lowercase": True})
    with pytest.raises(UsageError, match=r"data.max_length.*2 special tokens"):
        loaded(labelled_lines() | {"max_length": 2})
    publish("gpt2", "writer")
    with pytest.raises(UsageError, match="at most 40"):
        loaded({"source": "text", "train": "lines.txt", "sequence_length": 41}, trunk("writer", head=True))


def test_a_classifier_learns_and_is_explained_by_piece(caplog):
    publish("bert")
    train(labelled_lines(), overrides=["train.epochs=12"])
    found = trainctl.load("run").predict(["very great", "so awful", "the \ud83d " * 20])
    assert found.predictions[:2].tolist() == ["good", "bad"]
    assert "cut 1 sequence to the model's longest input, 12 tokens" in caplog.text
    Path("new.txt").write_text("playing so awful\n")
    run_command("explain", "run", "--data", "new.txt", "--out", "why.npz", "--steps", 200)
    assert np.load("why.npz")["attributions"].shape == (1, 7)
    shown = run_command("explain", "run", "--data", "new.txt").stdout
    assert "'ful'" in shown or "' aw'" in shown
    assert json.loads(run_command("eval", "run", "--data", "lines.txt", "--json").stdout)["accuracy"] == 1
    run_command("report", "run")


def test_one_text_from_python_gets_what_the_readers_give(caplog, monkeypatch):
    publish("bert")
    train(labelled_lines() | {"max_length": 8}, overrides=["train.epochs=0"])
    model, general, asked = trainctl.load("run"), trainctl.load("run"), []
    general._plain, run = lambda data: None, model._runner.run
    monkeypatch.setattr(model._runner, "run", lambda examples: asked.append(1) or run(examples))
    for text in ("so very great", " the film was\n", "awful \ud800 so", "", "film", "so " * 9, "so very great"):
        expected, warnings = general.predict([text]).probabilities, caplog.messages
        caplog.clear()
        assert np.array_equal(model.predict([text]).probabilities, expected) and caplog.messages == warnings
        assert np.array_equal(model.predict(text).probabilities, expected)
        caplog.clear()
    assert len(asked) <= 6  # a length that is new, or a text that is cut
    with pytest.raises(UsageError, match="names a file"):
        model.predict("lines.txt")


def test_predict_gives_a_layers_output():
    publish("bert")
    train(labelled_lines(6))
    Path("lines.txt").write_text("very great\nso awful\n")
    found = {}
    for layer in ("trunk", "trunk.layers.1.norm2", "global_avg_pool1"):
        run_command("predict", "run", "--data", "lines.txt", "--layer", layer, "--out", "found.npz")
        found[layer] = dict(np.load("found.npz"))
    np.testing.assert_equal(found["trunk"], found["trunk.layers.1.norm2"])
    means = found["trunk"]["outputs"].sum(axis=1) / found["trunk"]["lengths"][:, None]
    np.testing.assert_allclose(found["global_avg_pool1"]["outputs"], means, atol=1e-6)
    run_command("predict", "run", "--data", "lines.txt", "--layer", "global_avg_pool1", "--out", "found.csv")
    np.testing.assert_allclose([list(map(float, row.values())) for row in read_csv("found.csv")], means, atol=1e-5)
    assert "'trunk'" in run_command("predict", "run", "--data", "lines.txt", "--layer", "trunc", status=2).stderr


def test_a_published_heads_classes_keep_their_order():
    publish("bert", id2label={"0": "good", "1": "neutral", "2": "bad"})
    assert loaded(labelled_lines(), trunk(head=True)).preprocessing.classes == ["good", "neutral", "bad"]
    with pytest.raises(UsageError, match="or remove `head`"):
        loaded(labelled_lines() | {"label_map": {"good": "fine"}}, trunk(head=True))


def test_a_words_tag_is_on_its_first_piece_and_is_predicted_by_word(caplog):
    publish("bert")
    Path("tags.conll").write_text("playing V\n\u200b X\nawful A\n\nthe D\nfilms N\n\n" * 12)
    data = {"source": "conll", "train": "tags.conll"}
    examples = loaded(data, trunk(), DENSE).splits["train"]
    assert pieces_of(examples.inputs["data"])[:2] == ["[CLS] play ##ing _ aw ##ful [SEP]", "[CLS] the film ##s [SEP]"]
    assert ids_of(examples.labels)[:2] == [[-1, 3, -1, 4, 0, -1, -1], [-1, 1, 2, -1, -1]]
    assert "ignored" not in caplog.text
    train(data, trunk(), DENSE, overrides=["train.epochs=15"])
    Path("new.txt").write_text("the films\nplaying _ awful\n")
    rows = map(json.loads, run_command("predict", "run", "--data", "new.txt", "--format", "jsonl").stdout.splitlines())
    found = [(row["tokens"], row["prediction"]) for row in rows]
    assert found == [(["the", "films"], ["D", "N"]), (["playing", "_", "awful"], ["V", "X", "A"])]
    assert trainctl.load("run").predict([["the", "films"]]).predictions.tolist() == [["D", "N"]]
    run_command("explain", "run", "--data", "new.txt")


def test_running_text_has_no_special_tokens_and_no_seams(monkeypatch):
    publish("gpt2")
    monkeypatch.setattr(limits, "BLOCK_BYTES", 16)
    text = "to the top\n\n\n  tête-à-tête two\n" * 9
    Path("text.txt").write_text(text, encoding="utf-8")
    examples = loaded({"source": "text", "train": "text.txt"}, trunk(head=True)).splits["train"]
    wanted, pieces = byte_tokenizer().encode(text, add_special_tokens=False).ids, ids_of(examples.inputs["data"])
    assert len(pieces[0]) == 40
    assert np.concatenate(pieces).tolist() == wanted[:-1]
    assert np.concatenate(ids_of(examples.labels)).tolist() == wanted[1:]


def test_generate_writes_whole_characters_and_stops_at_the_end_token():
    publish("llama")
    Path("text.txt").write_text("tô 茶<end>" * 40, encoding="utf-8")
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<end>"])
    assert tokenizer.token_to_id("<end>") == END
    tokenizer.save("model/tokenizer.json")
    train(
        {"source": "text", "train": "text.txt", "sequence_length": 9}, trunk(head=True), overrides=["train.epochs=25"]
    )
    assert run_command("generate", "run", "--prompt", "t", "--temperature", 0).stdout == "tô 茶\n"
    model = load_model("run")
    assert "".join(generate(model, "tô ", 2, temperature=0)) == "tô \ufffd"


def test_init_gives_each_text_column_the_one_model():
    publish("bert")
    words = np.random.default_rng(0).choice(WORD_PIECES[4:10], (60, 3, 8))
    rows = [
        {"title": " ".join(a), "body": " ".join(b), "reply": " ".join(c), "size": at % 7 / 2, "kind": "ab"[at % 2]}
        for at, (a, b, c) in enumerate(words)
    ]
    run_command("init", "--data", write_csv("data.csv", rows), "--target", "kind", "--pretrained", "model")
    layers = yaml.safe_load(Path("config.yaml").read_text())["network"]
    assert [layer.get("share") for layer in layers if "model" in layer] == [None, "trunk", "trunk"]
    run_command("train", "config.yaml", "--out", "run", "--set", "train.epochs=1")
    run_command("export", "run", "--format", "transformers", "--layer", "trunk", "--out", "tuned")
    assert Path("tuned/tokenizer.json").read_text() == Path("model/tokenizer.json").read_text()


@pytest.mark.parametrize(
    ("family", "name", "text"),
    [
        ("llama", "a.txt", "once upon a time there was\nno label at all\n"),
        ("bert", "a.conll", "the D\nfilm N\n\n" * 20),
    ],
)
def test_init_starts_a_language_model_and_a_tagger(family, name, text):
    publish(family, **{"max_position_embeddings": 8} if family == "llama" else {})
    Path(name).write_text(text + "".join(f"word{n} and so on\n" for n in range(60)) * (family == "llama"))
    run_command("init", "--data", name, "--pretrained", "model")
    assert ("lora" in Path("config.yaml").read_text()) == (family == "llama")
    assert trainctl.train("config.yaml", "run").updates > 0


def test_init_refuses_a_model_that_does_not_suit():
    publish("vit")
    labelled_lines()
    assert "a model for text" in run_command("init", "--data", "lines.txt", "--pretrained", "model", status=2).stderr
    assert "--data" in run_command("init", "--pretrained", status=2).stderr


def test_the_manuals_page_works_as_written():
    publish("bert")
    page = (Path(__file__).parents[2] / "docs/pretrained.md").read_text("utf-8")
    page = next(part for part in page.split("\n## ") if part.startswith("Fine-tune a text classifier"))
    words = np.random.default_rng(0).choice(WORD_PIECES[4:10], (40, 8))
    rows = [{"body": " ".join(text), "team": ["billing", "delivery"][at % 2]} for at, text in enumerate(words)]
    write_csv("tickets.csv", rows), write_csv("new.csv", rows[:3])
    for command in re.findall(r"^trainctl .*", page, re.MULTILINE):
        run_command(*shlex.split(command.replace("--pretrained", "--pretrained model"), comments=True)[1:])
    assert len(read_csv("teams.csv")) == 3
    assert Path("tuned/model.safetensors").exists()
