"""The pages on the Python API: their examples run, and what they say of names and defaults is so."""

import inspect
import re
from pathlib import Path

import yaml
from plain_optimizers import DEFAULTS

import trainctl
from trainctl.core.settings.convert import convert, to_plain
from trainctl.inference.model import Model
from trainctl.nn.losses import Loss
from trainctl.training.optimizers import Optimizer
from trainctl.training.schedules import Schedule

DOCS = Path(__file__).parents[2] / "docs"
OWNERS = {"module": trainctl.Module, "parameter": trainctl.Parameter, "trainer": trainctl.Trainer}
OWNERS |= {"store": trainctl.KVStore, "model": Model}
INTERNAL = {"self", "observer", "cluster", "_axes"}


def page(name):
    return (DOCS / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_the_examples_run():
    script = "\n".join(blocks("python-api.md", "python"))
    assert "assert" in script
    exec(compile(script, "python-api.md", "exec"), {})


def arguments_of(function):
    arguments = inspect.signature(function).parameters.values()
    return [(argument.name, argument.kind, argument.default) for argument in arguments if argument.name not in INTERNAL]


def test_every_public_name_is_shown_with_its_true_signature():
    text, shown = page("python-api.md"), set()
    for owner, name, arguments in re.findall(r"`(?:(\w+)\.)?(\w+)\(([^`]*)\)`", text):
        if owner or name in trainctl.__all__:
            function = getattr(OWNERS[owner] if owner else trainctl, name)
            assert arguments_of(eval(f"lambda {arguments}: None")) == arguments_of(function), name
            shown.add(name)
    assert all(name in shown or (name.endswith("Error") and name in text) for name in trainctl.__all__)


def test_the_optimizers_page_has_every_type_key_and_default():
    text = page("optimizers.md")
    for family in (Optimizer, Schedule, Loss):
        for name, kind in family.by_tag().items():
            assert f"| `{name}` |" in text
            assert all(f"`{key}`" in text for key in kind.__struct_fields__), name
    assert DEFAULTS.keys() == Optimizer.by_tag().keys()
    for name, defaults in DEFAULTS.items():
        assert to_plain(trainctl.create_optimizer(name)).items() >= defaults.items()
        rate, others = re.search(rf"^\| `{name}` \| (\S+) \| ([^|]*) \|", text, re.MULTILINE).groups()
        stated = {"learning_rate": rate} | dict(re.findall(r"`(\w+)` (?:\S )?(\d[\d.e-]*)", others))
        stated = {key: float(value) for key, value in stated.items()}
        assert (DEFAULTS["adam"] | stated if others == "as `adam`" else stated) == defaults
    example, *_ = map(yaml.safe_load, blocks("optimizers.md", "yaml"))
    assert convert(example["loss"], Loss).label_smoothing == 0.1
    assert convert(example["optimizer"], Optimizer).lr_scheduler.warmup_updates == 100
