"""Settings that name a file or a folder."""

import os
from typing import Annotated

import msgspec

FilePath = Annotated[str, msgspec.Meta(extra={"path": True})]
# A path if it is written as one, or if there is such a folder; otherwise a name, which stays as it is.
FolderOrName = Annotated[str, msgspec.Meta(extra={"path": True, "or_name": True})]


def resolve_path(path: str, folder: str = "") -> str:
    """The absolute form of a path written in `folder`, which by default is the working directory."""
    return os.path.abspath(os.path.join(folder, os.path.expanduser(system_path(path))))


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
