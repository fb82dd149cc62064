"""Checks an --out path before any work is done."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from trainctl.config import load_config
from trainctl.core.errors import UsageError
from trainctl.core.wording import either
from trainctl.runs.sources import lands_on, source_paths
from trainctl.store.folder import CONFIG, OWN_FILES, RunFolder, find_run
from trainctl.store.ownership import is_result_file


def check_destination(
    path: Path,
    suffixes: Sequence[str],
    run: Path | None,
    overwrite: bool,
    inputs: Sequence[Path | None] = (),
    kept: Collection[str] = (),
) -> str:
    """Returns the suffix, in lower case.

    What the command or the run reads is never replaced; any other file only if trainctl wrote it, or with `overwrite`.
    """
    suffix = path.suffix.lower()
    if suffix not in suffixes:
        raise UsageError(f"--out {path}: the name must end in {either(suffixes)}.")
    if path.is_dir():
        raise UsageError(f"--out {path} is a folder. Name a file.")
    if not path.parent.is_dir():
        raise UsageError(f"--out {path}: the folder {path.parent} does not exist.")
    for source in filter(None, [*inputs, *sources_of(run)]):
        if lands_on(path, source):
            raise UsageError(f"--out {path} would overwrite or add to the input {source}. Choose another name.")
    target = Path(os.path.realpath(path))
    if target.name in OWN_FILES and RunFolder(target.parent).holds_run():
        raise UsageError(f"--out {path} is one of the run's own files. Choose another name.")
    if path.is_file() and not overwrite and not is_result_file(path, kept):
        raise UsageError(
            f"{path} exists, and is not a result that trainctl wrote. Choose another --out, or add --overwrite."
        )
    return suffix


def sources_of(run: Path | None) -> list[Path]:
    named = [run] if run and run.is_file() else []
    with suppress(UsageError):  # a model needs no config, and a missing run is reported when it is loaded
        return [*named, *source_paths(load_config((named[0].parent if named else find_run(run).path) / CONFIG))]
    return named
