"""Overriding the compiler's choices, to compare them or to find a fault. None changes a result beyond rounding."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, cast

from trainctl.core.errors import UsageError

Sharing = Literal["examples", "operations"]


class Switches(NamedTuple):
    rewrites_off: frozenset[str] = frozenset()  # their names, or "all"
    sharing: Sharing | None = None
    poison: bool = False  # a buffer is filled with NaN as soon as its lifetime is over
    emulate_bfloat16: bool = False  # slowly, on any CPU


_overridden: contextvars.ContextVar[Switches | None] = contextvars.ContextVar("switches", default=None)


def overridden() -> Switches | None:
    """By `switched`. The environment is read only when something is compiled."""
    return _overridden.get()


def current() -> Switches:
    if switches := overridden():
        return switches
    off, sharing = os.environ.get("TRAINCTL_REWRITES_OFF", ""), os.environ.get("TRAINCTL_SHARING") or None
    if sharing not in (None, "examples", "operations"):
        raise UsageError(f"TRAINCTL_SHARING is {sharing!r}; use examples or operations, or unset it.")
    flags = (os.environ.get(f"TRAINCTL_{name}", "0") not in ("", "0") for name in ("POISON", "EMULATE_BFLOAT16"))
    return Switches(frozenset(off.replace(",", " ").split()), cast(Sharing | None, sharing), *flags)


@contextlib.contextmanager
def switched(**changes: Any) -> Iterator[None]:
    """For what this thread compiles inside the block."""
    token = _overridden.set(current()._replace(**changes))
    try:
        yield
    finally:
        _overridden.reset(token)
