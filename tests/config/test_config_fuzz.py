"""A damaged config gives a Config that survives a dump, or a ConfigError with a place.

TRAINCTL_FUZZ_CASES makes a long run.
"""

import os
import random
import re
from pathlib import Path

import pytest

from trainctl.config import dump_config, load_config
from trainctl.config.json_schema import config_schema
from trainctl.core.errors import ConfigError
from trainctl.core.extras import shipped_folder

CASES = int(os.environ.get("TRAINCTL_FUZZ_CASES", "400"))
TEMPLATES = [path.read_text(encoding="utf-8") for path in sorted(shipped_folder("configs").glob("*.yaml"))]
SCHEMA_WORDS = sorted(set(re.findall(r"'([a-z0-9_-]+)'", repr(config_schema()))))
VALUES = [
    *[
        "0",
        "1",
        "-1",
        "2",
        "0.5",
        "1e-3",
        "1e400",
        ".nan",
        "99999999999999999999",
        "null",
        "~",
        "none",
        "no",
        "true",
        "auto",
        "same",
        "*",
        "[",
        "fc1",
        "fc1.*",
        "data",
        "²",
        "é",
    ],
    *["", '""', "[]", "{}", "[1, 2]", "[[1]]", "[null]", "{a: 1}", "{type: []}", '"\\0"', '"\\ud800"', '"a\\n\\tb"'],
]
PIECES = [*"[]{}:,-#&*!|>'\"%@`?\t\n\r\0\x85\u2028\ufeff\xa0", "&a ", "*a", "<<: ", "---\n", "!!", "extends: ", "\n  "]


def word(rng):
    return rng.choice(SCHEMA_WORDS if rng.random() < 0.5 else VALUES)


def changed_words(rng, text):
    for _ in range(rng.randint(1, 2)):
        start, stop = rng.choice([found.span() for found in re.finditer(r"(?<=: )[\w.*-]+", text)])
        addition = f"{text[start:stop]}, {rng.choice(SCHEMA_WORDS)}: {word(rng)}"
        text = text[:start] + (word(rng) if rng.random() < 0.6 else addition) + text[stop:]
    return text.encode(), []


def changed_syntax(rng, text):
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(PIECES) + text[at + rng.choice([0, 0, 1, 9]) :]
    return text.encode(), []


def changed_bytes(rng, text):
    content = bytearray(text.encode(rng.choice(["utf-8", "utf-16"])))
    for _ in range(rng.randint(1, 3)):
        content[rng.randrange(len(content))] = rng.randrange(256)
    return bytes(content[: rng.choice([None, rng.randrange(len(content))])]), []


def overridden(rng, text):
    sections = [
        "data",
        "data",
        "train",
        "optimizer",
        "loss",
        "network",
        "network.0",
        "network.1",
        "params.0",
        "metrics",
    ]
    keys = (
        ".".join([rng.choice(sections), *rng.choices([*SCHEMA_WORDS, "0"], k=rng.choice([0, 1, 1, 1, 2]))])
        for _ in range(rng.randint(1, 2))
    )
    if rng.random() < 0.3:  # a real key, so that the value is what decides
        return text.encode(), [f"{rng.choice(['train.epochs', 'data.limit', 'seed'])}={rng.choice(['3', word(rng)])}"]
    return text.encode(), [f"{key}={word(rng)}" for key in keys]


@pytest.mark.parametrize("damage", [changed_words, changed_syntax, changed_bytes, overridden])
def test_a_config_or_a_clear_error(damage):
    accepted = 0
    for seed in range(CASES):
        rng = random.Random(seed)
        content, overrides = damage(rng, rng.choice(TEMPLATES))
        Path("config.yaml").write_bytes(content)
        try:
            config = load_config("config.yaml", overrides).config
        except ConfigError as error:
            assert str(error).startswith(("config.yaml", "--set")), (seed, error)
            continue
        accepted += 1
        Path("dump.yaml").write_text(dump_config(config), encoding="utf-8")
        assert load_config("dump.yaml").config == config, seed
    assert 0 < accepted < CASES
