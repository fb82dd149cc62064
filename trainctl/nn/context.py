"""Contexts: the replicas inside one process. They share the weights, and each has gradients of its own."""

import numbers
from collections.abc import Sequence
from typing import Annotated

import msgspec

from trainctl.core.device import CPU, chosen_device
from trainctl.core.errors import UsageError

MAX_CONTEXTS = 1024
Workers = Annotated[int, msgspec.Meta(ge=1, le=MAX_CONTEXTS)]  # contexts or threads


class Context(msgspec.Struct, frozen=True):
    index: int
    device: str = CPU

    def __repr__(self) -> str:
        if self.device == CPU:
            return f"cpu({self.index})"
        return f"gpu({self.device.partition(':')[2]})" + f"[{self.index}]" * bool(self.index)


Contexts = int | Context | Sequence[Context]


def cpu(index: int = 0) -> Context:
    """A replica's name. It does not pin anything to a core."""
    return Context(_number(index))


def gpu(index: int = 0) -> Context:
    """A replica on the NVIDIA GPU of that number."""
    return Context(0, f"cuda:{_number(index)}")


def _number(index: object) -> int:
    if not isinstance(index, numbers.Integral) or int(index) < 0:
        raise UsageError(f"A context's number must be 0 or more, not {index!r}.")
    return int(index)


def context_list(contexts: Contexts) -> list[Context]:
    """A number n stands for n replicas on the default device: as a rule, cpu(0) to cpu(n − 1)."""
    if isinstance(contexts, Context):
        return [contexts]
    if isinstance(contexts, numbers.Integral) and 1 <= int(contexts) <= MAX_CONTEXTS:
        return [Context(index, chosen_device()) for index in range(int(contexts))]
    listed = list(contexts) if isinstance(contexts, Sequence) else []
    if listed and all(isinstance(item, Context) for item in listed) and len(set(listed)) == len(listed):
        if len({context.device for context in listed}) > 1:
            raise UsageError(f"contexts must all be on one device, and {listed} are not.")
        return listed
    raise UsageError(
        f"contexts must be a number from 1 to {MAX_CONTEXTS}, or different contexts such as [cpu(0), cpu(1)]; "
        f"not {contexts!r}."
    )
