"""A user's optimizer and schedule. Settings only name them, since nothing that is stored may be executed."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError, UsageError
from trainctl.core.settings.convert import to_plain
from trainctl.nn.parameter import non_negative
from trainctl.training import python_optimizer
from trainctl.training.optimizers import Optimizer, PythonRule
from trainctl.training.schedules import PythonSchedule

_ARGUMENTS = {"create_state": ("name", "weight"), "update": ("name", "weight", "grad", "state", "step")}


class PythonObjects(NamedTuple):
    optimizer: python_optimizer.Optimizer | None = None
    lr_scheduler: Callable[[int], float] | None = None

    def check_against(self, settings: Optimizer, remedy: str) -> None:
        """Each that the settings name must be here, and no other. `remedy` says how to give them."""
        names = named_objects(settings)
        if missing := [f"the {key} {name}" for key, name in names.items() if getattr(self, key) is None]:
            raise ConfigError(
                f"Training needs {' and '.join(missing)} from Python, since configs and runs do not store code. "
                f"{remedy}",
                ("optimizer",),
            )
        if unused := [key for key, given in self._asdict().items() if given is not None and key not in names]:
            raise UsageError(f"An override replaces the {unused[0]} that was given from Python. Give one of them.")


class WithObjects(NamedTuple):
    settings: Optimizer
    objects: PythonObjects


def named_objects(settings: Optimizer) -> dict[str, str]:
    """The names that the settings have for them, by their keyword in `train`."""
    parts = {"optimizer": settings, "lr_scheduler": settings.lr_scheduler}
    return {key: part.name for key, part in parts.items() if isinstance(part, PythonRule | PythonSchedule)}


def separated(section: Any) -> tuple[Any, PythonObjects]:
    """An optimizer in any form that a user may give: as a config's section, and the objects which that names."""
    rule = function = None
    if isinstance(section, type) and issubclass(section, python_optimizer.Optimizer):
        raise UsageError(f"Give an instance of the optimizer, such as {section.__name__}(learning_rate=0.01).")
    if isinstance(section, python_optimizer.Optimizer):
        _check_methods(rule := section)
        section = {"type": "python", "name": type(rule).__name__}
        section |= {key: getattr(rule, key) for key in python_optimizer.COMMON_KEYS}
    elif isinstance(section, Optimizer):
        section = to_plain(section)
    if isinstance(section, Mapping) and callable(section.get("lr_scheduler")):
        function = section["lr_scheduler"]
        name = getattr(function, "__name__", type(function).__name__)
        if not _takes(function, 1):
            raise UsageError(
                f"The lr_scheduler {name} must take one argument, the update's number, and return the learning rate."
            )
        section = {**section, "lr_scheduler": {"type": "python", "name": name}}
    return section, PythonObjects(rule, function)


def _check_methods(rule: python_optimizer.Optimizer) -> None:
    for name, arguments in _ARGUMENTS.items():
        is_inherited = name == "update" and type(rule).update is python_optimizer.Optimizer.update
        if is_inherited or not _takes(getattr(rule, name), len(arguments)):
            raise UsageError(f"{type(rule).__name__} must define {name}(self, {', '.join(arguments)}).")


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in need not tell its signature
        pass
    return True


class FunctionRates:
    """Asks once for each update, in order. Schedulers may keep state, as MXNet's do, and a run looks ahead."""

    def __init__(self, function: Callable[[int], float]) -> None:
        self._function = function
        self._known: dict[int, float] = {}

    def rates(self, first: int, count: int) -> Array:
        self._known = {update: rate for update, rate in self._known.items() if update >= first - 1}
        return np.array([self._rate(update) for update in range(first, first + count)], np.float64)

    def forget(self) -> None:
        self._known = {}

    def _rate(self, update: int) -> float:
        if update not in self._known:
            rate = self._function(update)
            number = rate[()] if isinstance(rate, np.ndarray) else rate
            self._known[update] = non_negative(f"The rate that lr_scheduler gives for update {update}", number)
        return self._known[update]
