"""The errors that users are meant to read. Each says what went wrong, where, and how to fix it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

OUTPUT = "output"  # the name of a network's only output


class TrainctlError(Exception):
    """The run or check failed. The command line prints the message alone and exits with `exit_code`."""

    exit_code = 1

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickling would call __init__ with the message, which suits few subclasses."""
        return _rebuilt, (type(self), *self.args), vars(self)


def _rebuilt(kind: type[TrainctlError], *args: object) -> TrainctlError:
    return kind.__new__(kind, *args)


class UsageError(TrainctlError, ValueError):
    """A bad argument, on the command line or in Python."""

    exit_code = 2


class MissingExtraError(UsageError, ImportError):
    """An optional library is not installed."""


class ConfigError(UsageError):
    """A bad setting. `key` is its path, such as ("network", 2, "units"), from which its file and line are found."""

    def __init__(self, message: str, key: tuple[str | int, ...] = ()) -> None:
        super().__init__(message)
        self.key = key


class DataError(UsageError):
    """A data file or array that cannot be used."""


class ExampleError(DataError):
    """One example does not fit the network. Whoever knows where it came from can say so, with `naming_examples`."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(f"Example {index + 1} (counting from 1) {problem}")
        self.index, self.problem = int(index), problem


@contextlib.contextmanager
def naming_examples(name_of: Callable[[int], str]) -> Iterator[None]:
    try:
        yield
    except ExampleError as error:
        raise DataError(f"{name_of(error.index)} {error.problem}") from None


@contextlib.contextmanager
def about_output(name: str, place: int | None = None) -> Iterator[None]:
    """Turns an error about the short form of one output into one about that entry of `outputs`, if it has a `place`."""
    try:
        yield
    except ConfigError as error:
        key = error.key[1:] if error.key[:2] == ("data", "target") else error.key
        if place is not None and key[:1] and key[0] in ("target", "loss", "metrics", "threshold"):
            error.key = ("outputs", place, *key)
        raise
    except DataError as error:
        if name != OUTPUT and not isinstance(error, ExampleError):
            error.add_note(f"This is about the output {name}.")
        raise


class StaleGradientError(UsageError):
    """A trainable parameter was about to be updated with a gradient that no backward pass had refreshed."""


class DivergenceError(TrainctlError):
    """The loss or a gradient is NaN or infinite. The update was not applied."""
