import numpy as np
import pytest
import trained_runs
from trained_runs import run_command

import trainctl
from trainctl.inference.generate import carries_state, next_token_reader, sample
from trainctl.runs.model_file import load_model

MODELS = [trained_runs.language_model, trained_runs.convolving_language_model]


@pytest.mark.parametrize("run", MODELS)
def test_the_likeliest_text_continues_the_pattern(run):
    for greedy in (("--temperature", 0), ("--top-k", 1)):
        text = run_command("generate", run(), "--prompt", "abd\nabca", "--length", 17, *greedy).stdout
        assert text == "abd\n" + "abcabd\n" * 3 + "\n"


def test_state_is_carried_where_the_network_allows():
    assert [carries_state(load_model(run()).network) for run in MODELS] == [True, False]


def test_carried_state_equals_reading_the_whole_text():
    run, text = trained_runs.language_model(), "abcabd\n" * 40 + "dcba"
    model = load_model(run)
    read, ids = next_token_reader(model), model.preprocessing.encode_text(text).tolist()
    scores = [read(ids[:-3]), *(read([number]) for number in ids[-3:])]
    np.testing.assert_allclose(scores, trainctl.load(run).predict(text).outputs[0, -4:], atol=1e-4)


def test_a_seed_repeats_the_text():
    def text(*options):
        return run_command("generate", trained_runs.language_model(), "--temperature", 5, *options).stdout

    assert text("--seed", 1) == text("--seed", 1) != text("--seed", 2)
    assert len(text()) == 201


@pytest.mark.parametrize(
    ("temperature", "top_k", "shares"),
    [(1, None, [1, 2, 4]), (0.5, None, [1, 4, 16]), (1, 2, [0, 2, 4]), (1e-320, 9, [0, 0, 1])],
)
def test_samples_follow_the_scores_and_are_never_the_unknown_token(temperature, top_k, shares):
    random = np.random.default_rng(0)
    counts = np.bincount([sample(np.log([99, 1, 2, 4]), temperature, top_k, random) for _ in range(3000)], minlength=4)
    np.testing.assert_allclose(counts / 3000, np.r_[0, shares] / sum(shares), atol=0.03)


def test_unknown_prompt_tokens_are_named_and_cannot_drive_the_terminal():
    result = run_command("generate", trained_runs.language_model(), "--prompt", "aZ\x1b", "--length", 1)
    assert "'Z'" in result.stderr
    assert result.stdout.startswith("aZ\\x1b")


def test_a_prompt_keeps_its_accents_under_an_ascii_locale():
    prompt = "é".encode().decode("ascii", "surrogateescape")
    assert run_command("generate", trained_runs.language_model(), "--prompt", prompt, "--length", 0).stdout == "é\n"


def test_other_models_are_refused():
    assert "source `text`" in run_command("generate", trained_runs.classifier(), status=2).stderr
