"""A tagger's entities, with their places in raw text."""

import json
from pathlib import Path

import pytest
from trained_runs import run_command

import trainctl
from trainctl.data.words import words_of

TAGGED = [
    "Ada/B-PER saw/O New/B-LOC York/I-LOC ./O",
    "(/O Zoë/B-PER 's/O Oslo/B-LOC )/O Oslo/B-LOC ,/O Ada/B-PER",
    "saw/O",
]
TEXTS = ["  Ada saw New   York.", "(Zoë's Oslo) Oslo, Ada", "saw"]
ENTITIES = [
    [("PER", "Ada", 2, 5), ("LOC", "New   York", 10, 20)],
    [("PER", "Zoë", 1, 4), ("LOC", "Oslo", 7, 11), ("LOC", "Oslo", 13, 17), ("PER", "Ada", 19, 22)],
    [],
]


def plain(entities):
    return [[(own["type"], own["text"], own["start"], own["end"]) for own in sentence] for sentence in entities]


def predicted(file):
    lines = run_command("predict", "run", "--data", file, "--format", "jsonl").stdout.splitlines()
    return [json.loads(line) for line in lines]


def test_entities_have_their_places_in_the_text():
    sentences = (sentence.replace(" ", "\n").replace("/", "\t") for sentence in TAGGED * 4)
    Path("tagged.conll").write_text("\n\n".join(sentences), "utf-8")
    config = {
        "data": {"source": "conll", "train": "tagged.conll"},
        "network": [{"type": "embedding", "output_dim": 8}, {"type": "dense", "units": "auto"}],
        "loss": "softmax_cross_entropy",
        "optimizer": {"type": "adam", "learning_rate": 0.1},
        "train": {"epochs": 20, "batch_size": 6, "threads": 1},
    }
    trainctl.train(config, "run")
    Path("raw.txt").write_text("\n".join(TEXTS * 700), "utf-8")  # past a block of sentences
    rows = predicted("raw.txt")
    assert [row["text"] for row in rows] == TEXTS * 700
    assert plain(row["entities"] for row in rows) == ENTITIES * 700
    assert rows[0]["entities"][1]["probability"] == min(rows[0]["probability"][2:4])
    assert plain(trainctl.load("run").predict(TEXTS).entities) == ENTITIES
    first = predicted("tagged.conll")[0]
    assert first["text"] == "Ada saw New York ."
    assert plain([first["entities"]]) == [[("PER", "Ada", 0, 3), ("LOC", "New York", 8, 16)]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('"Wait..." said Dr. J. Smith-Jones!!', '" Wait ... " said Dr. J. Smith-Jones !!'),
        ("(the U.S.), at 3:30, for $1,200.50.", "( the U.S. ) , at 3:30 , for $ 1,200.50 ."),
        ("@ada_l: #Oslo—see https://a.no/b--c?d=1.", "@ada_l : #Oslo — see https://a.no/b--c?d=1 ."),
        ("O'Hare's gates don't open :-)", "O'Hare 's gates don't open :-)"),
    ],
)
def test_punctuation_leaves_a_word_only_at_its_ends(text, words):
    assert words_of(text) == words.split() == words_of(words)
