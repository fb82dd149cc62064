import numpy as np
import pytest
import trained_runs
from trained_runs import run_command

import trainctl
from trainctl.inference.sampling import Sampling, next_token_reader, sample, sample_ids
from trainctl.store.model_file import load_model

MODELS = [trained_runs.language_model, trained_runs.convolving_language_model, trained_runs.gpt]


def ids_of(model, text):
    return list(map(model.preprocessing.token_names().index, text))


@pytest.mark.parametrize("run", MODELS)
def test_the_likeliest_text_continues_the_pattern(run):
    for greedy in (("--temperature", 0), ("--top-k", 1), ("--top-p", 0.01)):
        text = run_command("generate", run(), "--prompt", "abd\nabca", "--length", 17, *greedy).stdout
        assert text == "abd\n" + "abcabd\n" * 3 + "\n"


ROTARY = {"type": "attention", "heads": 3, "kv_heads": 1, "causal": True, "rotary": 100}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("middle", "fitting"),
    [
        ([{"type": "position", "max_length": 290}, {"type": "transformer", "heads": 2, "causal": True}], 290),
        ([ROTARY, {"type": "gru", "hidden_size": 12}, ROTARY], 280),
        ([ROTARY | {"window": 101, "qk_norm": 0.01, "head_size": 6}, ROTARY | {"relative_buckets": 32}], 280),
    ],
)
def test_the_cache_equals_reading_the_latest_tokens_that_fit(tmp_path, middle, fitting, threads):
    config = trained_runs.language_config(tmp_path, *middle)
    config["data"]["sequence_length"] = 280
    rest = {"loss": "softmax_cross_entropy", "optimizer": "sgd", "train": {"epochs": 0}}
    run = trainctl.train(config | rest | {"params": [{"match": "*", "init": {"type": "normal", "sigma": 0.4}}]}).run
    model = load_model(run)
    text = "".join(np.random.default_rng(0).choice(list("abcd"), 293))
    read, ids = next_token_reader(model, len(text), threads=threads), ids_of(model, text)
    ends = [1, 2, 270, 275, *range(276, 294)]  # the third piece is read in two
    for start, end in zip([0, *ends], ends, strict=False):
        wanted = model.module().forward(np.array([ids[:end][-fitting:]]))[0, -1]
        np.testing.assert_allclose(read(ids[start:end]), wanted, atol=1e-4)


def test_an_end_token_stops_the_text_and_is_not_given():
    model = load_model(trained_runs.gpt())
    prompt, rest, (end,) = (ids_of(model, text) for text in ("abca", "bd", "\n"))
    assert list(sample_ids(model, prompt, 50, Sampling(temperature=0, ends=[end]))) == rest


def test_a_huge_length_takes_no_memory_beforehand():
    for run in MODELS:
        assert next(sample_ids(load_model(run()), [1], 10**15, Sampling())) < 6


def test_carried_state_equals_reading_the_whole_text():
    run, text = trained_runs.language_model(), "abcabd\n" * 40 + "dcba"
    model = load_model(run)
    read, ids = next_token_reader(model, len(text)), ids_of(model, text)
    scores = [read(ids[:-3]), *(read([number]) for number in ids[-3:])]
    np.testing.assert_allclose(scores, trainctl.load(run).predict(text).outputs[0, -4:], atol=1e-4)


def test_a_seed_repeats_the_text():
    def text(*options):
        return run_command("generate", trained_runs.language_model(), "--temperature", 5, *options).stdout

    assert text("--seed", 1) == text("--seed", 1) != text("--seed", 2)
    assert len(text()) == 201


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [1, 2, 4]),
        ({"temperature": 0.5}, [1, 4, 16]),
        ({"top_k": 2}, [0, 2, 4]),
        ({"temperature": 1e-320, "top_k": 9}, [0, 0, 1]),
        ({"top_p": 0.57}, [0, 0, 1]),
        ({"top_p": 0.58}, [0, 2, 4]),
        ({"top_p": 1}, [1, 2, 4]),
        ({"top_p": 0.6, "top_k": 2}, [0, 0, 1]),
    ],
)
def test_samples_follow_the_scores_and_are_never_banned(settings, shares):
    random, sampling = np.random.default_rng(0), Sampling(banned=[0], **settings)
    counts = np.bincount([sample(np.log([99, 1, 2, 4]), sampling, random) for _ in range(3000)], minlength=4)
    np.testing.assert_allclose(counts / 3000, np.r_[0, shares] / sum(shares), atol=0.03)


def test_unknown_prompt_tokens_are_named_and_cannot_drive_the_terminal():
    result = run_command("generate", trained_runs.language_model(), "--prompt", "aZ\x1b", "--length", 1)
    assert "'Z'" in result.stderr
    assert result.stdout.startswith("aZ\\x1b")


def test_a_prompt_keeps_its_accents_under_an_ascii_locale():
    prompt = "é".encode().decode("ascii", "surrogateescape")
    assert run_command("generate", trained_runs.language_model(), "--prompt", prompt, "--length", 0).stdout == "é\n"


def test_other_models_are_refused():
    assert "`source: text`" in run_command("generate", trained_runs.classifier(), status=2).stderr
