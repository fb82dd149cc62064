"""The names of devices, and the one that new modules are made on."""

import contextlib
import contextvars
import re
from collections.abc import Iterator

from trainctl.core.errors import UsageError

CPU = "cpu"
DEVICE_PATTERN = r"^(auto|cpu|cuda(:\d{1,4})?)$"

_default = contextvars.ContextVar("device", default=CPU)


def chosen_device(name: object = "auto") -> str:
    """`cpu` or `cuda:N`. `auto` is the CPU, except inside `using_device`."""
    if not isinstance(name, str) or not re.fullmatch(DEVICE_PATTERN, name):
        raise UsageError(f"The device must be auto, cpu, cuda or cuda:N; not {name!r}.")
    if name.startswith("cuda"):
        return f"cuda:{int(name.partition(':')[2] or 0)}"
    return _default.get() if name == "auto" else CPU


@contextlib.contextmanager
def using_device(name: str) -> Iterator[None]:
    """For the modules and parameters that this thread makes inside the block, unless they are given contexts."""
    token = _default.set(chosen_device(name))
    try:
        yield
    finally:
        _default.reset(token)
