"""Named data sets: their settings and files, as datasets/manifest.toml lists them."""

import functools
from typing import Any

import msgspec

from trainctl.core.checksums import Published
from trainctl.core.extras import shipped_folder
from trainctl.data.settings import IdxFiles


class NamedSet(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    credit: str
    licence: str
    mirrors: list[str]  # none if the files ship with trainctl
    splits: dict[str, str | IdxFiles]
    files: dict[str, Published]
    settings: dict[str, Any] = {}
    class_names: list[str] | None = None


@functools.cache
def manifest() -> dict[str, NamedSet]:
    return msgspec.toml.decode((shipped_folder("datasets") / "manifest.toml").read_bytes(), type=dict[str, NamedSet])
