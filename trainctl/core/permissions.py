"""Who may read and write a file, carried over to the file that takes its place."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

PRIVATE = 0o600
_ACCESS_LIST = "system.posix_acl_access"


class Permissions(NamedTuple):
    mode: int
    owner: int
    group: int
    access_list: bytes | None  # as `setfacl` makes on Linux


_handed_down: dict[Path, Permissions] = {}  # by the path of a file that is yet to be written


def permissions_of(path: Path) -> Permissions | None:
    """None if there is no such file."""
    try:
        status, access_list = path.stat(), None
    except OSError:
        return None
    if sys.platform == "linux":
        with suppress(OSError):
            access_list = os.getxattr(path, _ACCESS_LIST)
    return Permissions(status.st_mode & 0o777, status.st_uid, status.st_gid, access_list)


def grant(descriptor: int, permissions: Permissions) -> None:
    """Open up a PRIVATE file, at no step to anyone whom `permissions` keep out. On Windows its folder decides."""
    if sys.platform != "win32":
        mode, owner, group, access_list = permissions
        for ids in ((-1, group), (owner, -1)):
            with suppress(OSError):  # only root may give a file away, or choose any group
                os.fchown(descriptor, *ids)
        if os.fstat(descriptor).st_gid != group:  # its group and the rest get only what both had
            common = 0 if access_list else mode & (mode >> 3) & 0o7
            mode, access_list = mode & 0o700 | common << 3 | common, None
        with suppress(OSError):  # on a file system without permissions, it stays as it was made
            if sys.platform == "linux":
                with suppress(OSError):
                    os.removexattr(descriptor, _ACCESS_LIST)  # the folder's default
                if access_list:
                    os.setxattr(descriptor, _ACCESS_LIST, access_list)
            os.fchmod(descriptor, mode)


def hand_down_permissions(old: Path, new: Path | None = None) -> None:
    """Give `old`'s permissions to the next file that is written at `new`, or in its place after it has gone."""
    if permissions := permissions_for(old):
        _handed_down[real_place(new or old)] = permissions


def forget_handed_down(path: Path) -> None:
    _handed_down.pop(path, None)


def permissions_for(path: Path) -> Permissions | None:
    """Those that a file written there should get."""
    return permissions_of(path) or _handed_down.get(real_place(path))


def create(path: Path, permissions: Permissions | None) -> BinaryIO:
    """A new file that is never open to anyone whom the `permissions` keep out."""

    def opener(name: str, flags: int) -> int:
        descriptor = os.open(name, flags, PRIVATE if permissions else 0o666)
        if permissions:
            grant(descriptor, permissions)
        return descriptor

    return open(path, "x+b", opener=opener)


def real_place(path: Path) -> Path:
    """Follows links in the folders, but not one at the path itself."""
    return path.parent.resolve() / path.name
