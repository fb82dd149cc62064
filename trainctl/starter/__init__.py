"""Looks at a user's data and writes a commented config that trains on it as it stands."""

import os
from collections.abc import Sequence

from trainctl.core.errors import UsageError
from trainctl.core.settings.paths import readable
from trainctl.core.wording import listed
from trainctl.data.files import binary_kind, check_exists, open_bytes
from trainctl.data.formats.folders import is_picture, list_files
from trainctl.starter.arrays import draft_for_arrays, draft_for_idx
from trainctl.starter.draft import Draft
from trainctl.starter.pictures import draft_for_pictures
from trainctl.starter.text import draft_for_text, text_format


def suggest_config(
    path: str | os.PathLike[str],
    targets: Sequence[str] = (),
    pretrained: str | None = None,
    forecast: int | None = None,
) -> str:
    """YAML that names `path` as it is given. What was found, and what is in doubt, is logged.

    `pretrained` is a published model to start from, or "" for one that suits the data. `forecast` is a horizon.
    """
    draft = _draft_for(os.fspath(path), list(map(readable, targets)), forecast)
    if pretrained is None:
        if draft.data["source"] in ("images", "lines", "conll") or "text_columns" in draft.data:
            draft.advice = "A pretrained model will probably do better: see `trainctl init --pretrained`."
        return draft.text()
    from trainctl.starter.pretrained import fine_tuning

    return fine_tuning(draft, pretrained).text()


def _draft_for(path: str, targets: list[str], horizon: int | None) -> Draft:
    format = _format_of(path, bool(targets or horizon))
    if format == "table":
        from trainctl.starter.table import draft_for_table

        return draft_for_table(path, targets, horizon)
    if targets or horizon:
        purpose = "--target names a column of" if targets else "--forecast is for"
        raise UsageError(f"{purpose} a table, but {path} is read as {format}.")
    draft = {"npz": draft_for_arrays, "idx": draft_for_idx, "images": draft_for_pictures}.get(format)
    return draft(path) if draft else draft_for_text(path, format)


def _format_of(path: str, has_target: bool) -> str:
    check_exists(path)
    if os.path.isdir(path):
        files = [os.path.relpath(file, path) for file in list_files(path)]
        if any(file.endswith(".npy") and not os.path.dirname(file) for file in files):
            return "npz"
        if files and not any(map(is_picture, files)):
            raise UsageError(f"{path} contains neither images nor .npy arrays. Give one of its files: {listed(files)}.")
        return "images"
    with open_bytes(path) as file:
        start = file.read(256)
    if start.startswith(b"\0\0\x08"):
        return "idx"
    if path.lower().endswith((".npz", ".npy")) or (start.startswith(b"PK") and b".npy" in start):
        return "npz"
    return "table" if has_target or binary_kind(path) else text_format(path)
