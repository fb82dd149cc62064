"""What may or may not be installed beside the code: optional libraries, and the folders that ship with it."""

import importlib
from pathlib import Path
from typing import Any, Literal

from trainctl.core.errors import MissingExtraError


def require(module: str, extra: str) -> Any:
    """Import a library that only an extra installs, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as problem:
        raise MissingExtraError(
            f"This needs the {extra} extra ({problem}). "
            f'In a clone of trainctl, run pip install ".[{extra}]"{_without_clone(extra)}'
        ) from problem


def _without_clone(extra: str) -> str:
    """trainctl is not on PyPI, so its name cannot be given to pip."""
    from importlib.metadata import distributions

    listed = (line.partition(";") for found in distributions(name="trainctl") for line in found.requires or ())
    packages = dict.fromkeys(f'"{name.strip()}"' for name, _, marker in listed if f'extra == "{extra}"' in marker)
    return f", or anywhere: pip install {' '.join(packages)}" if packages else ""


def shipped_folder(name: Literal["configs", "datasets"]) -> Path:
    """A wheel carries these inside the package; a checkout has the configs beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
