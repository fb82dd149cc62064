"""Writing files so that a crash or a full disk never leaves half of one."""

import errno
import glob
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trainctl.core.errors import TrainctlError
from trainctl.core.permissions import PRIVATE, Permissions, grant, permissions_of
from trainctl.core.system import once_closed

ADVICE = {
    errno.ENOSPC: "the disk is full. Free some space",
    errno.EDQUOT: "the disk quota is used up. Free some space",
    errno.EFBIG: "the file is larger than the disk or `ulimit -f` allows",
    errno.EACCES: "permission denied. Choose a folder that you may write to, or close the file in other programs",
    errno.EROFS: "the file system is read-only. Choose a folder that you may write to",
    errno.ENOENT: "its folder does not exist",
}
_handed_down: dict[Path, Permissions] = {}  # by the path of a file that is yet to be written


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write `path` into an error for the user."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as problem:
        if problem.filename is not None and not _concerns(os.fsdecode(problem.filename), path):
            raise
        reason = ADVICE.get(problem.errno or 0, problem.strerror or str(problem))
        raise TrainctlError(f"Cannot write {path}: {reason}.") from problem


@contextmanager
def write_atomically(
    path: str | os.PathLike[str], make_way: Callable[[Path], None] | None = None, *, sync: bool = True
) -> Iterator[BinaryIO]:
    """A binary file that takes the place and the permissions of `path`, only if the block ends without an error.

    `make_way` is called just before that, with the path behind any links. A cache with checksums needs no `sync`.
    """
    path = Path(path)
    with writing(path):
        if path.exists() and not path.is_file():  # a pipe or a device must not be renamed over
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()
        # Not named after the process: threads share its id, and so can processes in containers.
        partial = target.with_name(f".{target.name}.{int.from_bytes(os.urandom(4))}.partial")
        permissions = _permissions_for(target)
        mode = PRIVATE if permissions else 0o666
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                if permissions:
                    grant(file.fileno(), permissions)
                yield file
                if sync and not file.closed:
                    file.flush()
                    os.fsync(file.fileno())
            if make_way:
                make_way(target)
            once_closed(lambda: partial.replace(target))
        except BaseException:
            with suppress(OSError):
                partial.unlink()
            raise
        _handed_down.pop(target, None)
        if sync:
            _sync_folder(target.parent)


def replace_file(path: Path, content: bytes) -> None:
    with write_atomically(path) as file:
        file.write(content)


def remove_partial_files(path: Path) -> None:
    """Those that killed writers of `path` left. The caller must hold a lock that keeps other writers out."""
    with writing(path):
        for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
            partial.unlink()


def hand_down_permissions(old: Path, new: Path | None = None) -> None:
    """Give `old`'s permissions to the next file that is written at `new`, or in its place after it has gone."""
    if permissions := _permissions_for(old):
        _handed_down[_place(new or old)] = permissions


def set_aside(path: Path) -> None:
    """Make way for a new file, where the old one may be somebody's work."""
    if os.path.lexists(path):
        names = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
        hand_down_permissions(path)
        with writing(path):
            kept = next(name for name in names if not os.path.lexists(name))
            once_closed(lambda: path.rename(kept))
        logging.getLogger("trainctl").warning(
            "%s may have been written or edited by someone else, so it is kept as %s.", path, kept.name
        )


def append_line(path: Path, line: bytes) -> None:
    """Add a whole line or none. Appending keeps `tail -f` working, and its cost does not grow with the file."""
    with writing(path), path.open("ab", buffering=0) as file:
        size, rest = file.tell(), memoryview(line)
        try:
            while rest:
                rest = rest[file.write(rest) :]
            os.fsync(file.fileno())
        except OSError:
            with suppress(OSError):
                file.truncate(size)
            raise


def _permissions_for(path: Path) -> Permissions | None:
    return permissions_of(path) or _handed_down.get(_place(path))


def _place(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _concerns(name: str, path: Path) -> bool:
    """Whether a failed call was about `path`, and not about some file that the caller was reading meanwhile."""
    folder = Path(os.path.realpath(name))
    target = Path(os.path.realpath(path))
    return folder == target or folder in target.parents or target in folder.parents or name.endswith(".partial")


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some file systems cannot, and the file itself is whole either way
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
