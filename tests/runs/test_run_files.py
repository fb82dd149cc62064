import errno
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from trainctl.core.errors import DataError, TrainctlError
from trainctl.core.files import append_line, replace_file, write_atomically
from trainctl.store.tensor_file import read_tensors, write_tensors

PATH = Path("file.safetensors")
TENSORS = {
    "transposed": np.arange(12, dtype=np.float32).reshape(3, 4).T,
    "bytes": np.arange(3, dtype=np.uint8),
    "count": np.array(7),
    "empty": np.zeros((0, 2)),
    "flags": np.array([True, False]),
}


def refuse_for_lack_of_space(descriptor):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("write", [replace_file, append_line])
def test_a_full_disk_leaves_the_old_file_and_nothing_else(monkeypatch, write):
    path = Path("notes")
    path.write_bytes(b"old\n")
    monkeypatch.setattr(os, "fsync", refuse_for_lack_of_space)
    with pytest.raises(TrainctlError, match="Cannot write notes: the disk is full"):
        write(path, b"new\n")
    assert path.read_bytes() == b"old\n"
    assert os.listdir() == ["notes"]


def test_a_failure_to_read_is_not_blamed_on_the_output():
    with pytest.raises(FileNotFoundError), write_atomically("out.csv"):
        Path("in.csv").read_bytes()
    assert not os.listdir()


def test_a_link_is_followed_and_a_pipe_is_not_replaced():
    Path("link").symlink_to("target")
    replace_file(Path("link"), b"through")
    assert Path("link").is_symlink() and Path("target").read_bytes() == b"through"
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        replace_file(Path("pipe"), b"through")
        assert reader.read() == b"through"


def test_the_library_reads_our_files_and_we_read_its_copy_of_them():
    write_tensors(PATH, "model", TENSORS, {"note": "é"})
    for found in (load_file(PATH), read_tensors(PATH, "model").tensors):
        np.testing.assert_equal(found, TENSORS)
    from safetensors import safe_open

    with safe_open(PATH, "numpy") as file:
        save_file(load_file(PATH), "copy.safetensors", file.metadata())
    assert read_tensors(Path("copy.safetensors"), "model").metadata["note"] == "é"


def test_writing_copies_no_whole_tensor():
    table = np.ones((2000, 2000), np.float32).T
    tracemalloc.start()
    write_tensors(PATH, "model", {"table": table}, {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 4


def test_every_changed_byte_and_every_cut_is_noticed():
    write_tensors(PATH, "model", TENSORS, {"note": "x"})
    sound = PATH.read_bytes()
    for place in range(len(sound)):
        for damaged in (sound[:place], sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :]):
            PATH.write_bytes(damaged)
            with pytest.raises(DataError):
                read_tensors(PATH, "model")


def test_a_newer_format_is_refused_by_name():
    write_tensors(PATH, "model", TENSORS, {"format_version": "99"})
    with pytest.raises(DataError, match=r"format version 99, but this trainctl reads up to version 3"):
        read_tensors(PATH, "model")


def test_another_programs_file_is_tensors_but_no_model():
    save_file({"w": np.ones(2, np.float16)}, PATH)
    assert read_tensors(PATH).tensors["w"].tolist() == [1, 1]
    with pytest.raises(DataError, match="init_from"):
        read_tensors(PATH, "model")
