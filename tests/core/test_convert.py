from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Count, Fraction, GradReq, Natural, Positive
from trainctl.core.settings.convert import convert, to_plain
from trainctl.core.settings.paths import FilePath
from trainctl.core.settings.scalars import Scalar
from trainctl.training.optimizers import SGD, Adam, Optimizer
from trainctl.training.schedules import Cosine

Padding = Natural | tuple[Natural, Natural] | Literal["same"]

FILE = Path("/data/a.csv").absolute()


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        (Scalar("1e-3"), float, 0.001),
        (Scalar("1E-3", quoted=True), float, 0.001),
        (Scalar("010"), int, 10),
        (Scalar("1_000"), int, 1000),
        (Scalar("1e3"), int, 1000),
        (Scalar("2"), float, 2.0),
        (Scalar("no"), str, "no"),
        (Scalar("1.10"), str, "1.10"),
        (Scalar("12:30"), str, "12:30"),
        (Scalar("null"), str, "null"),
        (Scalar("No"), bool, False),
        (Scalar("null"), str | None, None),
        (Scalar("null", quoted=True), str | None, "null"),
        (Scalar("None"), Count | None, None),
        (Scalar("null"), GradReq | None, "null"),
        (Scalar("null", quoted=True), GradReq | None, "null"),
        (None, GradReq | None, "null"),
        (Scalar("3"), int | str, 3),
        (Scalar("3", quoted=True), int | str, "3"),
        (Scalar("0.1"), Fraction | FilePath, 0.1),
        (Scalar("a.csv", folder=str(FILE.parent)), Fraction | FilePath, str(FILE)),
        (FILE, FilePath, str(FILE)),
        (Scalar("Auto"), Count | Literal["auto"], "auto"),
        ("same", Padding, "same"),
        ([1, 2], Padding, (1, 2)),
        (np.int64(3), Padding, 3),
        (np.float32(0.5), Fraction, 0.5),
        ("fc1", tuple[str, ...] | None, ("fc1",)),
        (Scalar(""), tuple[str, ...], ()),
        ([Scalar("null"), Scalar("0")], tuple[str, ...], ("null", "0")),
        ({0: 2}, dict[str, float], {"0": 2.0}),
        ("adam", Optimizer, Adam()),
        (SGD(momentum=0.5), Optimizer, SGD(momentum=0.5)),
    ],
)
def test_the_annotation_types_the_value(value, annotation, expected):
    converted = convert(value, annotation)
    assert converted == expected
    assert type(converted) is type(expected)


@pytest.mark.parametrize(
    ("value", "annotation", "message"),
    [
        (Scalar(""), GradReq | None, "has no value. Write write, add or null"),
        (Scalar(""), str | None, "in quotes"),
        (Scalar("none"), GradReq | None, "Did you mean 'null'"),
        (Scalar("1.5"), Fraction | FilePath, "must be below 1"),
        (Scalar("0,5"), float, "decimal point"),
        (Scalar("1e999"), float, "finite"),
        (float("nan"), Positive, "finite"),
        (10**400, float, "finite"),
        (True, Count, "a whole number"),
        (2.5, Count, "a whole number"),
        (0, Count, "at least 1"),
        ([1, 2, 3], Padding, "a whole number, a list of 2 or same, not a list of 3"),
        ("a\0b", FilePath, "must be a path"),
        (SGD(momentum=2.0), Optimizer, "momentum: must be below 1"),
        (Cosine(), Optimizer, "must be a mapping"),
        ({"type": "adam", "momentum": 0.9}, Optimizer, "belongs to sgd or nag"),
        ({"typ": "adam"}, Optimizer, "Did you mean 'type'"),
        ({"adam": {}}, Optimizer, "Write {type: adam"),
    ],
)
def test_a_bad_value_says_what_is_wanted(value, annotation, message):
    with pytest.raises(ConfigError, match=message):
        convert(value, annotation)


def test_an_error_from_a_rule_across_keys_gets_the_whole_key():
    value = {"type": "sgd", "lr_scheduler": {"type": "cosine", "warmup_updates": 5, "total_updates": 2}}
    with pytest.raises(ConfigError, match=r"^optimizer\.lr_scheduler\.total_updates: must be at least") as caught:
        convert(value, Optimizer, ("optimizer",))
    assert caught.value.key == ("optimizer", "lr_scheduler", "total_updates")


def test_to_plain_is_the_inverse():
    optimizer = Adam(clip_gradient=1.0, lr_scheduler=Cosine(warmup_updates=3))
    assert convert(to_plain(optimizer), Optimizer) == optimizer
