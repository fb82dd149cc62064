"""Checks an --out path before any work is done."""

import os
from collections.abc import Sequence
from pathlib import Path

from trainctl.core.errors import UsageError
from trainctl.runs.folder import OWN_FILES, RunFolder


def check_destination(path: Path, suffixes: Sequence[str], inputs: Sequence[Path | None] = ()) -> str:
    """Returns the suffix, in lower case. Refuses to replace what the command reads, or a file that a run needs."""
    suffix = path.suffix.lower()
    if suffix not in suffixes:
        choices = " or ".join([", ".join(suffixes[:-1]), suffixes[-1]] if len(suffixes) > 1 else suffixes)
        raise UsageError(f"--out {path}: the name must end in {choices}.")
    if path.is_dir():
        raise UsageError(f"--out {path} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise UsageError(f"--out {path}: the folder {path.parent} does not exist.")
    if not path.exists():
        return suffix
    for source in inputs:
        if (
            source
            and source.exists()
            and (os.path.samefile(path, source) or source.resolve() in path.resolve().parents)
        ):
            raise UsageError(f"--out {path} would overwrite the input {source}. Choose another name.")
    target = path.resolve()
    if target.name in OWN_FILES and RunFolder(target.parent).holds_run():
        raise UsageError(f"--out {path} is one of the run's own files. Choose another name.")
    return suffix
