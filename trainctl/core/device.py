"""The names of devices, and the one that new modules are made on."""

import contextlib
import contextvars
import re
from collections.abc import Iterator

from trainctl.core.errors import UsageError

CPU = "cpu"
DEVICE_PATTERN = r"^(auto|cpu|cuda(:[0-9]{1,4})?)$"

_in_use: contextvars.ContextVar[str | None] = contextvars.ContextVar("device", default=None)


def chosen_device(name: object = "auto") -> str:
    """`cpu` or `cuda:N`. Inside `using_device` it is that one. Otherwise `auto` is the CPU, until GPUs are proven."""
    if not isinstance(name, str) or not re.fullmatch(DEVICE_PATTERN, name):
        raise UsageError(f"The device must be auto, cpu, cuda or cuda:N; not {name!r}.")
    return _in_use.get() or (f"cuda:{int(name.partition(':')[2] or 0)}" if name.startswith("cuda") else CPU)


@contextlib.contextmanager
def using_device(name: str) -> Iterator[None]:
    """For the modules that this thread makes inside the block, unless they are given contexts. The outermost wins."""
    token = _in_use.set(chosen_device(name))
    try:
        yield
    finally:
        _in_use.reset(token)
