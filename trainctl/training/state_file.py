"""A Trainer's state as a safetensors file."""

import os
from pathlib import Path
from typing import Any

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError, UsageError
from trainctl.core.files import replace_file
from trainctl.training.cluster import Cluster


def write(path: Any, state: dict[str, Array], cluster: Cluster) -> None:
    """No rank returns before the file is whole."""
    from safetensors.numpy import save

    with cluster.guard():
        if cluster.rank == 0:
            replace_file(_checked(path), save(state))


def read(path: Any) -> dict[str, Array]:
    from safetensors import SafetensorError
    from safetensors.numpy import load

    try:
        return load(_checked(path).read_bytes())
    except OSError as problem:
        raise DataError(f"Cannot read {path}: {problem.strerror}.") from problem
    except (SafetensorError, KeyError) as problem:  # the second for a type that NumPy lacks
        raise DataError(
            f"{path} is truncated, or was not written by save_states ({problem}). MXNet's files are pickles, which "
            "trainctl never reads."
        ) from None


def _checked(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A Trainer's states go in a file: give its path, not {type(path).__name__}.")
    return Path(path)
