"""What docs/coming-from.md says of optimizers, held against PyTorch and against ours."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from trainctl import Parameter, Trainer, create_optimizer
from trainctl.core.settings.convert import to_plain

PAGE = (Path(__file__).parents[2] / "docs" / "coming-from.md").read_text(encoding="utf-8")
CLASSES = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "adagrad": "Adagrad", "rmsprop": "RMSprop"}
CLASSES |= {"adadelta": "Adadelta"}
THEIR_KEYS = {"learning_rate": "lr", "wd": "weight_decay", "epsilon": "eps"}


def test_the_example_runs():
    (script,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert "assert" in script
    exec(script, {})


def their_optimizer(name, weight, **settings):
    return getattr(torch.optim, CLASSES[name])([weight], **settings)


def test_the_table_of_defaults_has_every_one_that_differs():
    differing = set()
    for name in CLASSES:
        theirs = their_optimizer(name, torch.zeros(1)).defaults
        theirs |= dict(zip(("beta1", "beta2"), theirs.get("betas", ()), strict=False))
        for key, ours in to_plain(create_optimizer(name)).items():
            their_key = "alpha" if (name, key) == ("rmsprop", "rho") else THEIR_KEYS.get(key, key)
            if theirs.get(their_key, ours) != ours:
                differing.add((name, key, ours, theirs[their_key], their_key))
    rows = re.findall(r"^\| `(\w+)` \| `(\w+)` \| (\S+) \| (\S+) \| `(\w+)` \|$", PAGE, re.MULTILINE)
    assert {(name, key, float(ours), float(theirs), word) for name, key, ours, theirs, word in rows} == differing


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("decay", [0, 0.5])
def test_weight_decay_is_wd_except_where_the_page_says(name, decay):
    ours, weight = Parameter("w", 3, init="ones"), torch.ones(3)
    epsilon = {} if name == "sgd" else {"epsilon": 1e-2 if name == "adadelta" else 1e-12}  # elsewhere its place differs
    settings = {"learning_rate": 0.1, "wd": decay} | epsilon
    trainer = Trainer([ours], name, settings | ({"rho": 0.99} if name == "rmsprop" else {}))
    theirs = their_optimizer(name, weight, **{THEIR_KEYS[key]: value for key, value in settings.items()})
    for gradient in np.float32([[1, -2, 3], [2, 1, -1], [-1, 1, 2]]):
        ours.backward(gradient)
        trainer.step(1)
        weight.grad = torch.from_numpy(gradient)
        theirs.step()
    exceptions = re.findall(r"`(\w+)`", re.search(r"^\| `wd` in ([^|]*)", PAGE, re.MULTILINE)[1])
    assert np.allclose(ours.data, weight, atol=1e-5) == (not decay or name not in exceptions)


def test_the_page_names_mxnets_rate_and_keys_as_they_are_here():
    x = Parameter("x", 1)
    trainer = Trainer([x], "sgd", {"learning_rate": 1, "lr_scheduler": {"type": "constant", "warmup_updates": 4}})
    x.backward(1)
    trainer.step(1)
    assert (trainer.learning_rate, trainer.current_rate) == (1, 0.25)
    assert "| `trainer.learning_rate` | `trainer.current_rate`" in PAGE
    assert "`rmsprop`'s `gamma1`, `adagrad`'s `eps` | `rho`, `epsilon`" in PAGE
    for name, theirs, ours in [("rmsprop", "gamma1", "rho"), ("adagrad", "eps", "epsilon")]:
        with pytest.raises(ValueError, match=f"Did you mean '{ours}'"):
            create_optimizer(name, **{theirs: 0.5})
