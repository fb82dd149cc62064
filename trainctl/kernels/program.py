"""A lane's steps: kernel calls with their arguments fixed beforehand, barriers, loops and calls back to Python."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from trainctl.core.examples import Array
from trainctl.kernels.loader import Kernel, load
from trainctl.kernels.memory import Buffer, Cell, address_of

Pointer: TypeAlias = Buffer | Array | Cell | None
Argument: TypeAlias = Pointer | Kernel | int | float
Label: TypeAlias = tuple[str, str]  # (layer or part, phase), for profiles


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    arguments: tuple[Argument, ...]
    label: Label


@dataclass(frozen=True)
class Barrier:
    """Every lane's steps before it finish before any lane's steps after it begin."""

    label: Label = ("threads", "waiting")


@dataclass(frozen=True)
class HostCall:
    """Python, run once on the calling thread while all lanes wait. The first lane's function is the one used."""

    function: Callable[[], None]
    label: Label = ("kvstore", "exchange")


@dataclass(frozen=True)
class RepeatIf:
    """Back to the program's start while the cell is not zero. It must be so on all lanes or on none."""

    condition: Cell


Step: TypeAlias = Call | Barrier | HostCall | RepeatIf


class Steps:
    """One lane's program as it is written. All lanes have the same barriers, host calls and loops."""

    def __init__(self, label: Label = ("", "")) -> None:
        self.items: list[Step] = []
        self.label = label

    def call(self, kernel: Kernel | str, *arguments: Argument) -> None:
        self.items.append(Call(Kernel(kernel) if isinstance(kernel, str) else kernel, arguments, self.label))

    def call_if(self, needed: bool, kernel: str, *arguments: Argument) -> None:
        if needed:
            self.call(kernel, *arguments)
        else:
            self.compile_ahead(kernel)

    @staticmethod
    def compile_ahead(*kernels: Kernel | str) -> None:
        """A kernel that only some sizes need is compiled for all, so that changing a size compiles nothing."""
        for kernel in kernels:
            load(Kernel(kernel) if isinstance(kernel, str) else kernel)

    def add(self, *steps: Step) -> None:
        self.items += steps


def _word(argument: Argument, parameter: str) -> int:
    """A fixed argument's 64 bits."""
    if isinstance(argument, Buffer | np.ndarray):
        if argument.dtype.name != parameter:
            raise TypeError(f"a pointer to {argument.dtype} was given for {parameter}")
        if isinstance(argument, Buffer):
            return address_of(argument.block.memory) + argument.offset
        if not argument.flags.c_contiguous:
            raise TypeError("an array with gaps was given")
        return address_of(argument)
    if isinstance(argument, Kernel):
        return load(argument).address
    if parameter == "float":
        return int(np.float64(argument).view(np.int64))  # type: ignore[arg-type]
    if argument is None and parameter != "int":
        return 0
    if parameter != "int" or not isinstance(argument, int | np.integer):
        raise TypeError(f"{argument!r} was given for {parameter}")
    return int(argument)


def link_arguments(call: Call, words: Array) -> None:
    """Fills `words` with a pointer to each argument, and after those the fixed arguments themselves."""
    parameters, count = load(call.kernel).parameters, len(call.arguments)
    try:
        if count != len(parameters):
            raise TypeError(f"it takes {len(parameters)} arguments, not {count}")
        fixed_start = address_of(words) + 8 * count
        pointers, fixed = [], []
        for index, (argument, parameter) in enumerate(zip(call.arguments, parameters, strict=True)):
            if isinstance(argument, Cell):
                if (argument.array.dtype == np.float64) != (parameter == "float"):
                    raise TypeError(f"a cell of {argument.array.dtype} was given for {parameter}")
                pointers.append(address_of(argument.array))
                fixed.append(0)
            else:
                pointers.append(fixed_start + 8 * index)
                fixed.append(_word(argument, parameter))
        words[: 2 * count] = pointers + fixed
    except TypeError as problem:
        raise TypeError(f"Kernel {call.kernel.name}: {problem}") from None
