"""What may or may not be installed beside the code: optional libraries, and the folders that ship with it."""

import importlib
from pathlib import Path
from typing import Any, Literal

from trainctl.core.errors import UsageError


def require(module: str, extra: str) -> Any:
    """Import a library that only an extra installs, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as problem:
        raise UsageError(
            f"This needs {module.partition('.')[0]}, which cannot be imported ({problem}). "
            f'Install the {extra} extra: in a clone of trainctl, run pip install ".[{extra}]"'
        ) from problem


def shipped_folder(name: Literal["configs", "datasets"]) -> Path:
    """A wheel carries these inside the package; a checkout has them beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
