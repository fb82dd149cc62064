"""What the user made private stays private when trainctl replaces it."""

import errno
import os
import stat
import struct
from pathlib import Path

import pytest
from trained_runs import classifier, fruit, run_command, write_csv

import trainctl
from trainctl.core.files import replace_file, write_atomically

ACCESS_LIST = "system.posix_acl_access"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def old_file(permissions):
    (path := Path("file")).write_bytes(b"old")
    path.chmod(permissions)
    return path


@pytest.mark.parametrize(
    "words",
    [["predict", "--data", "new.csv", "--out", f"out.{suffix}"] for suffix in ("csv", "jsonl", "npz")]
    + [["explain", "--out", "out.html"], ["report", "--out", "out.html"], ["export", "--out", "out.onnx"]],
    ids=" ".join,
)
def test_a_result_keeps_its_permissions(words):
    write_csv("new.csv", fruit(3))
    run_command(*words, classifier())
    assert mode(words[-1]) == 0o644
    os.chmod(words[-1], 0o600)
    run_command(*words, classifier())
    assert mode(words[-1]) == 0o600


@pytest.mark.parametrize("resume", [False, True])
def test_a_run_that_is_resumed_or_overwritten_stays_private(resume):
    def files():
        return [path for path in Path("run").rglob("*") if path.is_file() and path.name != "resumes.jsonl"]

    config = classifier() / "config.yaml"
    trainctl.train(config, "run", ["train.epochs=1"])
    for path in files():
        path.chmod(0o600)
    trainctl.train(None if resume else config, "run", ["train.epochs=4"], resume=resume, overwrite=not resume)
    assert {path.name: mode(path) for path in files()} == {path.name: 0o600 for path in files()}


@pytest.mark.parametrize("permissions", [0o600, 0o640, 0o664, 0o400])
def test_a_file_is_never_more_readable_while_it_is_written(permissions, monkeypatch):
    def fchmod(descriptor, wanted):
        before.append(mode(descriptor))
        real(descriptor, wanted)

    path, real, before = old_file(permissions), os.fchmod, []
    monkeypatch.setattr(os, "fchmod", fchmod)
    with write_atomically(path) as file:
        assert (before, mode(file.fileno())) == ([0o600], permissions)
    assert mode(path) == permissions


def in_another_group(path):
    for group in {*os.getgroups(), *([12345] if os.geteuid() == 0 else [])} - {path.stat().st_gid}:
        os.chown(path, -1, group)
        return group
    pytest.skip("needs a second group")


def test_a_file_keeps_its_group():
    group = in_another_group(path := old_file(0o640))
    replace_file(path, b"new")
    assert (path.stat().st_gid, mode(path)) == (group, 0o640)


@pytest.mark.parametrize(("before", "after"), [(0o640, 0o600), (0o664, 0o644), (0o604, 0o600)])
def test_a_group_that_cannot_be_kept_lets_nobody_new_in(before, after, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "not permitted")

    in_another_group(path := old_file(before))
    monkeypatch.setattr(os, "fchown", refuse)
    replace_file(path, b"new")
    assert mode(path) == after


def let_one_user_read(path, name=ACCESS_LIST):
    """As `setfacl -m u:12345:r` on a private file."""
    entries = [(0x01, 6, -1), (0x02, 4, 12345), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    try:
        os.setxattr(path, name, struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries))
    except (AttributeError, OSError):
        pytest.skip("needs access control lists")
    return os.getxattr(path, name)


def test_a_file_keeps_its_access_list():
    entries = let_one_user_read(path := old_file(0o600))
    replace_file(path, b"new")
    assert os.getxattr(path, ACCESS_LIST) == entries


def test_a_file_does_not_gain_its_folders_access_list():
    path = old_file(0o640)
    let_one_user_read(".", "system.posix_acl_default")
    replace_file(path, b"new")
    assert ACCESS_LIST not in os.listxattr(path) and mode(path) == 0o640
