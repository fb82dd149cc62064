"""Writing files all or nothing: under an error, a signal, a kill, a power cut or a full disk.

A file is written under a hidden name and renamed. Several are renamed under a journal, by which they can be put back.
"""

import errno
import itertools
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from trainctl.core.errors import TrainctlError
from trainctl.core.locks import hidden_file, remove_if_abandoned
from trainctl.core.permissions import (
    create,
    forget_handed_down,
    hand_down_permissions,
    permissions_for,
    real_place,
)
from trainctl.core.signals import unwinding_before_the_end
from trainctl.core.system import once_closed

ADVICE = {
    errno.ENOSPC: "the disk is full. Free some space",
    errno.EDQUOT: "the disk quota is used up. Free some space",
    errno.EFBIG: "the file is larger than the disk or `ulimit -f` allows",
    errno.EACCES: "permission denied. Choose a folder that you may write to, or close the file in other programs",
    errno.EROFS: "the file system is read-only. Choose a folder that you may write to",
    errno.ENOENT: "its folder does not exist",
}
_NAME_CHARACTERS = 50  # of a file's, in its partial file's, which must fit the file system too
_PARTIAL = re.compile(r"\.(.+?)\.\d+(\.trainctl)?\.partial", re.DOTALL)  # earlier versions' lack the mark
_JOURNAL = re.compile(r"\.\d+\.trainctl\.journal")
_STALE_SECONDS = 24 * 3600  # some file systems' locks hold on one machine only
Writer = Callable[[Path], AbstractContextManager[BinaryIO]]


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
        name, permissions = target.name[:_NAME_CHARACTERS], permissions_for(target)
        clear_up(target.parent, lambda other: sync and other == name)  # many may write a cache's file at once
        with hidden_file(target.parent, f".{name}.", ".trainctl.partial", permissions) as file:
            yield file
            _close(file, sync)
            if make_way:
                make_way(target)
            once_closed(lambda: Path(file.name).replace(target))
        forget_handed_down(target)
        if sync:
            _sync_folder(target.parent)


def replace_file(path: Path, content: bytes, write: Writer = write_atomically) -> None:
    with write(path) as file:
        file.write(content)


class FileChange:
    """Files to write and to remove. None is touched until all are written.

    The old files then go, those to `remove` first, and the new ones come in the order that they were written.
    """

    def __init__(self, journal: BinaryIO) -> None:
        self._file, self._journal = journal, _Journal(Path(journal.name))
        self._removed: dict[Path, None] = {}
        self._written: dict[Path, None] = {}

    def remove(self, path: Path) -> None:
        """A link is not followed, here or by a later `write`."""
        self._removed[real_place(path)] = None

    @contextmanager
    def write(self, path: Path) -> Iterator[BinaryIO]:
        """Like `write_atomically`. It also makes the file's folder."""
        with writing(path):
            target = real_place(path) if real_place(path) in self._removed else path.resolve()
            for folder in _absent(target.parent):
                self._note("folder", folder)
                folder.mkdir()
            self._note("written", target)
            with create(self._journal.beside(target, "new"), permissions_for(target)) as file:
                yield file
                _close(file, sync=True)
        self._written[target] = None

    def staged(self, path: Path) -> Path:
        """Where a file that has been written waits."""
        return self._journal.beside(real_place(path) if real_place(path) in self._written else path.resolve(), "new")

    def _commit(self) -> None:
        journal, old = self._journal, list(filter(os.path.lexists, self._removed | self._written))
        for path in old:
            if path.is_dir() and not path.is_symlink():
                raise TrainctlError(f"Cannot write {path}: it is a folder.")
            self._note("old", path)
        for path in self._written:
            self._note("new", path, _identity(journal.beside(path, "new")))
        os.fsync(self._file.fileno())
        for path in old:
            _move(path, journal.beside(path, "old"))
        for path in self._written:
            _move(journal.beside(path, "new"), path)
        for folder in {path.parent for path in (*old, *self._written)}:
            _sync_folder(folder)
        self._note("done", journal.path)
        with suppress(OSError):  # the change is made
            os.fsync(self._file.fileno())

    def _note(self, step: str, path: Path, identity: list[int] | None = None) -> None:
        """Before the step is taken. Paths are relative, since the folder may be moved after a kill."""
        folder = self._journal.path.parent
        name = path.relative_to(folder) if path.is_relative_to(folder) else path
        line = json.dumps([step, str(name), identity]).encode() + b"\n"
        while line:  # unbuffered, so that nothing is left to write after a failure
            line = line[os.write(self._file.fileno(), line) :]


@contextmanager
def change_together(folder: Path) -> Iterator[FileChange]:
    """A change to the files in a folder, made only if the block ends without an error.

    A kill while they are being renamed is undone by the next `clear_up`, which readers must call too.
    """
    with unwinding_before_the_end(), writing(folder), ExitStack() as stack:
        stack.enter_context(made_if_used(folder))
        clear_up(folder)
        file = stack.enter_context(hidden_file(folder.resolve(), ".", ".trainctl.journal", None))
        stack.callback(_Journal(Path(file.name)).settle, file)
        yield (change := FileChange(file))
        change._commit()


@contextmanager
def made_if_used(folder: Path) -> Iterator[None]:
    """Makes it and those above it. They go again if the block leaves them empty."""
    with ExitStack() as stack:
        for absent in _absent(folder):
            stack.callback(remove_if_empty, absent)
            absent.mkdir(exist_ok=True)
        yield


class _Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def beside(self, path: Path, kind: str) -> Path:
        return path.with_name(f".{path.name}.{self.path.name.split('.')[1]}.{kind}")

    def settle(self, file: BinaryIO) -> None:
        """Ends a change that was made, and undoes any other. If this is cut short, it can be done again."""
        steps: list[Any] = []
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        with open(file.fileno(), "rb", closefd=False) as lines, suppress(ValueError):  # the last may be cut off
            steps.extend(map(json.loads, lines))
        is_done = bool(steps) and steps[-1][0] == "done"
        for step, name, identity in reversed(steps):
            path = self.path.parent / name
            if step == "new" and not is_done and _identity(path) == identity:  # so nobody has edited it since
                _remove(path)
            elif step == "old" and os.path.lexists(old := self.beside(path, "old")):
                if is_done:
                    _remove(old)
                else:
                    set_aside(path)
                    _move(old, path)
            elif step == "written":
                _remove(self.beside(path, "new"))
            elif step == "folder":
                remove_if_empty(path)
        os.ftruncate(file.fileno(), 0)


def clear_up(folder: Path, is_ours: Callable[[str], object] = lambda name: False) -> None:
    """Undoes what killed writers left in a folder. A partial file goes if its name `is_ours` to write, or it is old."""
    with suppress(OSError):
        names = [name for name in os.listdir(folder) if name.endswith((".partial", ".journal"))]
        for path in map(folder.joinpath, names):
            with suppress(OSError, TrainctlError, ValueError, TypeError, LookupError):  # gone, or not what it seems
                status, partial = path.lstat(), _PARTIAL.fullmatch(path.name)
                is_stale = time.time() - status.st_mtime > _STALE_SECONDS
                if partial and (is_ours(partial[1]) or (partial[2] and is_stale)):
                    remove_if_abandoned(path, lambda _: None)
                elif _JOURNAL.fullmatch(path.name) and (sys.platform == "win32" or status.st_uid == os.geteuid()):
                    remove_if_abandoned(path, _Journal(path).settle)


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


def _close(file: BinaryIO, sync: bool) -> None:
    if sync and not file.closed:
        file.flush()
        os.fsync(file.fileno())
    file.close()


def _move(source: Path, target: Path) -> None:
    once_closed(lambda: source.replace(target))


def _remove(path: Path) -> None:
    once_closed(lambda: path.unlink(missing_ok=True))


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _absent(folder: Path) -> list[Path]:
    """It and those above it that do not exist, from the top."""
    return [path for path in (*reversed(folder.parents), folder) if not path.exists()]


def _identity(path: Path) -> list[int] | None:
    with suppress(OSError):
        status = path.lstat()
        return [status.st_ino, status.st_size, status.st_mtime_ns]
    return None


def _concerns(name: str, path: Path) -> bool:
    """Whether a failed call was about `path`, and not about some file that the caller was reading meanwhile."""
    folder = Path(os.path.realpath(name))
    target = Path(os.path.realpath(path))
    is_hidden = name.endswith((".partial", ".new", ".old"))
    return folder == target or folder in target.parents or target in folder.parents or is_hidden


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some file systems cannot, and the file itself is whole either way
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
