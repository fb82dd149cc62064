"""The optimizer and the schedule that `train` is given from Python. The run's config gets their names, as overrides."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainctl.core.errors import UsageError
from trainctl.core.settings.convert import convert, to_plain
from trainctl.store.folder import RunFolder
from trainctl.training import python_optimizer
from trainctl.training.optimizers import Optimizer
from trainctl.training.python_objects import PythonObjects, named_objects, separated


def taken_from(config: Any, optimizer: Any, lr_scheduler: Any, resume: bool) -> tuple[Any, list[str], PythonObjects]:
    """The config without objects, the overrides that name those of the arguments, and all that training needs."""
    objects, overrides = PythonObjects(), list[str]()
    if isinstance(config, Mapping) and "optimizer" in config:
        section, objects = separated(config["optimizer"])
        config = {**config, "optimizer": section}
    if optimizer is not None:
        section, given = separated(optimizer)
        if given.optimizer is None:
            raise UsageError(
                "optimizer= takes a trainctl.Optimizer. Set any other optimizer in the config, or in overrides."
            )
        keys = _keys_set(optimizer, resume)
        overrides += _overrides(section, ["type", "name", *keys])
        objects = given if "lr_scheduler" in keys else objects._replace(optimizer=optimizer)
    if lr_scheduler is not None:
        section, given = separated({"type": "sgd", "lr_scheduler": lr_scheduler})
        if given.lr_scheduler is None:
            raise UsageError("lr_scheduler= takes a function. Set any other schedule in the config, or in overrides.")
        overrides += _overrides(section, ["lr_scheduler"])
        objects = objects._replace(lr_scheduler=lr_scheduler)
    return config, overrides, objects


def _keys_set(optimizer: python_optimizer.Optimizer, resume: bool) -> list[str]:
    """The keys that win over the config's. A resumed run has been through the class's defaults already."""
    classes = [kind for kind in type(optimizer).__mro__ if kind is not python_optimizer.Optimizer]
    of_class = {key for kind in classes for key in vars(kind)}
    if resume:
        of_class &= {"lr_scheduler"} if callable(optimizer.lr_scheduler) else set()
    return [key for key in python_optimizer.COMMON_KEYS if key in vars(optimizer) or key in of_class]


def _overrides(section: Any, keys: list[str]) -> list[str]:
    plain = to_plain(convert(section, Optimizer, ("optimizer",)))
    return [f"optimizer.{key}={json.dumps(plain.get(key), ensure_ascii=False)}" for key in keys]


def arguments_for(settings: Optimizer) -> str:
    """The arguments that `train` must be given for these settings, as text; or ""."""
    shown = {key: f"{name}(...)" if key == "optimizer" else name for key, name in named_objects(settings).items()}
    return ", ".join(f"{key}={text.replace('<lambda>', 'lambda update: ...')}" for key, text in shown.items())


def resume_command(run: Path, settings: Optimizer) -> str:
    if arguments := arguments_for(settings):
        return f"trainctl.train(out={str(run)!r}, resume=True, {arguments})"
    return RunFolder(run).resume_command
