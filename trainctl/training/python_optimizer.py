"""The base class of update rules that users write in NumPy."""

from typing import Any, NamedTuple

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.core.settings.suggestions import suggest
from trainctl.core.wording import quoted
from trainctl.training import optimizers

COMMON_KEYS = optimizers.Optimizer.__struct_fields__


class Step(NamedTuple):
    lr: float  # scheduled, and times the parameter's lr_mult
    wd: float  # times its wd_mult
    t: int  # its own count of updates, from 1
    rows: Array | None  # of a lazy update: the ids of the rows that the rule is given, in ascending order


class Optimizer:
    """A subclass defines `update`, and `create_state` if it remembers anything.

    The `settings` are the keys that every optimizer has, and the subclass's own attributes. Those give the defaults.
    """

    learning_rate: float = 0.01
    wd: float = 0.0
    rescale_grad: float = 1.0
    clip_global_norm: float | None = None
    clip_gradient: float | None = None
    lr_scheduler: Any = None
    lazy_update: bool = True

    def __init__(self, **settings: Any) -> None:
        kind = type(self)
        own = [key for key in dir(kind) if not key.startswith("_") and not callable(getattr(kind, key))]
        known = list(dict.fromkeys([*COMMON_KEYS, *own]))
        for key, value in settings.items():
            if key not in known:
                advice = suggest(key, known) or f"It has {', '.join(known)}."
                raise UsageError(f"{kind.__name__} has no setting {quoted(key)}. {advice}")
            setattr(self, key, value)
        optimizers.create_optimizer("sgd", **{key: getattr(self, key) for key in COMMON_KEYS})  # checks them

    def create_state(self, name: str, weight: Array) -> Any:
        """What the rule remembers of this parameter: arrays and numbers, alone or in dicts, tuples and lists.

        It is called before the parameter's first update, and when a saved state is loaded.
        """
        return None

    def update(self, name: str, weight: Array, grad: Array, state: Any, step: Step) -> None:
        """Changes `weight` and `state` in place. `grad` is the mean gradient, rescaled and clipped, without decay."""
        raise NotImplementedError
