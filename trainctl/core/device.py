"""The names of devices, and the one that new modules are made on."""

import contextlib
import contextvars
import re
from collections.abc import Iterator

from trainctl.core.errors import UsageError

AUTO, CPU = "auto", "cpu"
DEVICE_PATTERN = r"^(auto|cpu|cuda(:[0-9]{1,4})?)$"

_in_use: contextvars.ContextVar[str] = contextvars.ContextVar("device", default=AUTO)


def requested_device(name: object = AUTO) -> str:
    """Inside `using_device` it is that one, unless that is `auto`."""
    if not isinstance(name, str) or not re.fullmatch(DEVICE_PATTERN, name):
        raise UsageError(f"The device must be auto, cpu, cuda or cuda:N; not {name!r}.")
    return name if _in_use.get() == AUTO else _in_use.get()


def chosen_device(name: object = AUTO) -> str:
    """`cpu` or `cuda:N`. With no job to judge by, `auto` is the CPU."""
    kind, _, index = requested_device(name).partition(":")
    return f"cuda:{int(index or 0)}" if kind == "cuda" else CPU


@contextlib.contextmanager
def using_device(name: str) -> Iterator[None]:
    """For the modules that this thread makes inside the block, unless they are given contexts. The outermost wins."""
    token = _in_use.set(requested_device(name))
    try:
        yield
    finally:
        _in_use.reset(token)
