"""Settings that name a file or a folder."""

import ntpath
import os
from typing import Annotated, Any, TypeVar, cast

import msgspec

from trainctl.core.settings.annotations import fields_of, forms_of

Value = TypeVar("Value")

FilePath = Annotated[str, msgspec.Meta(extra={"path": True})]
# A path if it is written as one, or if there is such a folder; otherwise a name, which stays as it is.
FolderOrName = Annotated[str, msgspec.Meta(extra={"path": True, "or_name": True})]


def resolve_path(path: str, folder: str = "") -> str:
    """The absolute form of a path written in `folder`, which by default is the working directory."""
    return os.path.abspath(os.path.join(folder, os.path.expanduser(system_path(path))))


def without_folders(settings: Value) -> Value:
    """Settings, or a tuple of them, in which each path is only its last part. For files that others will see."""
    if isinstance(settings, tuple):
        return cast(Value, tuple(map(without_folders, settings)))
    if not isinstance(settings, msgspec.Struct):
        return settings
    changes: dict[str, Any] = {}
    for field in fields_of(type(settings)).values():
        value = getattr(settings, field.name)
        if not isinstance(value, str):
            changes[field.name] = without_folders(value)
        elif os.path.isabs(value) and any(form.limits.get("path") for form in forms_of(field.type)):
            changes[field.name] = ntpath.basename(value)  # at either slash: the run may come from another system
    return msgspec.structs.replace(settings, **changes)


def system_path(path: str) -> str:
    """A locale such as C cannot spell every character. Files are then found by their UTF-8 names."""
    try:
        os.fsencode(path)
    except UnicodeError:
        return os.fsdecode(readable(path).encode(errors="replace"))
    return path


def readable(text: str) -> str:
    """A path or an argument as text. Python spells the bytes that the locale lacks as lone surrogates."""
    try:
        return text.encode(errors="surrogateescape").decode(errors="replace")
    except UnicodeError:
        return text.encode(errors="replace").decode()
