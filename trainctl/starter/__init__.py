"""Looks at a user's data and writes a commented config that trains on it as it stands."""

import os
from collections.abc import Sequence
from typing import Any

from trainctl.config.loading import load_data_overrides
from trainctl.core.errors import UsageError
from trainctl.core.settings.convert import to_plain
from trainctl.core.settings.paths import readable
from trainctl.core.wording import listed
from trainctl.data.files import binary_kind, check_exists, open_bytes
from trainctl.data.sources.folders import is_image, list_files
from trainctl.starter.arrays import draft_for_arrays, draft_for_idx
from trainctl.starter.draft import Draft
from trainctl.starter.images import draft_for_images
from trainctl.starter.text import draft_for_text, text_format

_SETTABLE = (
    *("encoding", "comment", "delimiter", "columns", "sheet", "missing_values", "decimal"),
    *("day_first", "first_year", "time_zone", "label_map", "group"),
)


def suggest_config(
    path: str | os.PathLike[str],
    targets: Sequence[str] = (),
    pretrained: str | None = None,
    forecast: int | None = None,
    overrides: Sequence[str] = (),
) -> str:
    """YAML that names `path` as it is given. What was found, and what is in doubt, is logged.

    `pretrained` is a published model to start from, or "" for one that suits the data. `forecast` is a horizon.
    `overrides`, as for --set, settle what the data leaves ambiguous.
    """
    try:
        return _config_for(_draft_for(os.fspath(path), list(map(readable, targets)), forecast, overrides), pretrained)
    except UsageError as error:
        if named := [key for key in _SETTABLE if f"`{key}" in str(error) or f"{key}: {{" in str(error)]:
            error.add_note(f"For init, that is --set data.{named[0]}=VALUE.")
        raise


def _config_for(draft: Draft, pretrained: str | None) -> str:
    if pretrained is None:
        if draft.data["source"] in ("images", "lines", "conll") or "text_columns" in draft.data:
            draft.advice = "A pretrained model will probably do better: see `trainctl init --pretrained`."
        return draft.text()
    from trainctl.starter.pretrained import fine_tuning

    return fine_tuning(draft, pretrained).text()


def _draft_for(path: str, targets: list[str], horizon: int | None, overrides: Sequence[str]) -> Draft:
    given: dict[str, Any] = {}
    if overrides:
        settings, keys = load_data_overrides("table", overrides, _SETTABLE)
        given = {key: to_plain(getattr(settings, key)) for key in keys}
    format = _format_of(path, bool(targets or horizon or "group" in given), given)
    draft = Draft("", {"source": format, "train": path} | given)
    if format == "table":
        from trainctl.starter.table import draft_for_table

        return draft_for_table(draft, targets, horizon)
    if targets or horizon:
        purpose = "--target names a column of" if targets else "--forecast is for"
        raise UsageError(f"{purpose} a table, but {path} is read as {format}.")
    return {"npz": draft_for_arrays, "idx": draft_for_idx, "images": draft_for_images}.get(format, draft_for_text)(
        draft
    )


def _format_of(path: str, has_target: bool, given: dict[str, Any]) -> str:
    check_exists(path)
    if os.path.isdir(path):
        files = [os.path.relpath(file, path) for file in list_files(path)]
        if any(file.endswith(".npy") and not os.path.dirname(file) for file in files):
            return "npz"
        if any(file.endswith((".parquet", ".pq")) for file in files):
            return "table"
        if files and not any(map(is_image, files)):
            raise UsageError(
                f"{path} contains no images, .npy arrays or Parquet files. Give one of its files: {listed(files)}."
            )
        return "images"
    with open_bytes(path) as file:
        start = file.read(256)
    if start.startswith(b"\0\0\x08"):
        return "idx"
    if path.lower().endswith((".npz", ".npy")) or (start.startswith(b"PK") and b".npy" in start):
        return "npz"
    return (
        "table"
        if has_target or binary_kind(path)
        else text_format(Draft("", {"source": "table", "train": path} | given))
    )
