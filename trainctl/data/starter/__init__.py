"""Looks at a user's data and writes a commented config that trains on it as it stands."""

import os

from trainctl.core.errors import UsageError
from trainctl.core.settings.paths import readable
from trainctl.core.wording import listed
from trainctl.data.files import check_exists, open_bytes
from trainctl.data.pictures import is_picture, list_files
from trainctl.data.starter.arrays import suggest_for_arrays, suggest_for_idx, suggest_for_pictures
from trainctl.data.starter.table import suggest_for_table
from trainctl.data.starter.text import suggest_for_text, text_format

__all__ = ["suggest_config"]


def suggest_config(path: str | os.PathLike[str], target: str | None = None) -> str:
    """YAML that names `path` as it is given. `target` is a table's label column, by default the last."""
    path = os.fspath(path)
    format = _format_of(path, target)
    if format == "table":
        return suggest_for_table(path, target and readable(target)).text()
    if target is not None:
        raise UsageError(f"--target names a column of a table, and {path} is read as {format}.")
    suggest = {"npz": suggest_for_arrays, "idx": suggest_for_idx, "images": suggest_for_pictures}.get(format)
    return (suggest(path) if suggest else suggest_for_text(path, format)).text()


def _format_of(path: str, target: str | None) -> str:
    check_exists(path)
    if os.path.isdir(path):
        return _format_of_folder(path)
    if path.lower().endswith((".npz", ".npy")):
        return "npz"
    with open_bytes(path) as file:
        if file.read(3) == b"\0\0\x08":
            return "idx"
    if target is not None or path.lower().removesuffix(".gz").endswith((".csv", ".tsv", ".jsonl", ".ndjson")):
        return "table"
    return text_format(path)


def _format_of_folder(path: str) -> str:
    files = [os.path.relpath(file, path) for file in list_files(path)]
    if any(file.endswith(".npy") and not os.path.dirname(file) for file in files):
        return "npz"
    if files and not any(map(is_picture, files)):
        raise UsageError(f"{path} holds neither pictures nor .npy arrays. Give one of its files: {listed(files)}.")
    return "images"
