"""entity_f1, against a plain reading of the tags."""

from pathlib import Path

import numpy as np
import pytest

import trainctl
from trainctl.runs.evaluate import evaluate_run
from trainctl.training.entities import entity_counts

TAGS = ["B-LOC", "B-PER", "E-PER", "I-LOC", "I-PER", "O", "S-PER"]


def plain_spans(sentences):
    found = []
    for number, tags in enumerate(sentences):
        for at, (before, tag) in enumerate(zip(["O", *tags], tags, strict=False)):
            if tag[0] in "IE" and before[0] in "BI" and before[2:] == tag[2:]:
                found[-1] = (*found[-1][:3], at)
            elif tag != "O":
                found.append((number, tag[2:], at, at))
    return set(found)


@pytest.mark.parametrize("seed", range(3))
def test_counts_are_those_of_a_plain_reading(seed):
    random = np.random.default_rng(seed)
    sentences, truth = np.sort(random.integers(0, 60, 300)), random.integers(0, len(TAGS), 300)
    guess = np.where(random.random(300) < 0.7, truth, random.integers(0, len(TAGS), 300))
    true, guessed = (plain_spans([[TAGS[t] for t in own[sentences == n]] for n in range(60)]) for own in (truth, guess))
    assert entity_counts(TAGS, truth, guess, sentences, None).tolist() == [len(true & guessed), len(guessed), len(true)]


def test_a_tagger_reports_it_unasked_and_resumes_with_it():
    random = np.random.default_rng(0)
    sentences = [
        random.choice(["B-PER", "I-PER", "B-LOC", "O", "O"], random.integers(1, 7)).tolist() for _ in range(40)
    ]
    words = [[tag if random.random() < 0.8 else "it" for tag in tags] for tags in sentences]
    lines = ("".join(f"{w} {t}\n" for w, t in zip(*pair, strict=True)) for pair in zip(words, sentences, strict=True))
    Path("d.conll").write_text("\n".join(lines))
    config = {
        "data": {"source": "conll", "train": "d.conll", "test": "d.conll"},
        "network": [{"type": "embedding", "output_dim": 5}, {"type": "dense", "units": "auto"}],
        "loss": "softmax_cross_entropy",
        "optimizer": {"type": "adam", "learning_rate": 0.1},
        "train": {"epochs": 3, "batch_size": 8, "threads": 1},
    }
    result = trainctl.train(config, "run")
    found = trainctl.load("run").predict(words)
    true, guessed = (
        plain_spans(sentences),
        plain_spans(t[:n] for t, n in zip(found.predictions, found.lengths, strict=True)),
    )
    expected = 2 * len(true & guessed) / (len(true) + len(guessed))
    assert 0.5 < expected < 1 and result.baseline["test_entity_f1"] == 0
    assert (
        result.test["test_entity_f1"]
        == evaluate_run("run", data="d.conll").metrics["entity_f1"]
        == pytest.approx(expected)
    )
    trainctl.train(config, "stopped", "train.max_updates=12")
    resumed = trainctl.train(out="stopped", resume=True, overrides="train.max_updates=null")
    assert resumed.record["train_entity_f1"] == result.record["train_entity_f1"]
