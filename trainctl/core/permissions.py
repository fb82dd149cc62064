"""Who may read and write a file, carried over to the file that takes its place."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

PRIVATE = 0o600
_ACCESS_LIST = "system.posix_acl_access"


class Permissions(NamedTuple):
    mode: int
    owner: int
    group: int
    access_list: bytes | None  # as `setfacl` makes on Linux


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
