"""Proof, from a file's content, that trainctl wrote it. Nothing else is replaced or deleted."""

import csv
import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trainctl.config.dumping import is_dumped_config
from trainctl.core.errors import TrainctlError
from trainctl.core.files import set_aside, write_atomically
from trainctl.core.machine import user_folder
from trainctl.data.files import FRAME_KEY

PNG_MARK = "trainctl"  # a PNG's Software
TOKENIZER_MARK = "<trainctl padding>"  # the padding token of a tokenizer beside an ONNX file
EXPORT_LIST = "trainctl-export.json"  # in an exported folder: each file's digest
_START_BYTES = 2**16
_TENSORS = re.compile(rb'.{8}\{"__metadata__":\{"checksum":"crc32:\w{8}","format_version":"\d+","kind":', re.DOTALL)
_PAGE = b'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta http-equiv="Content-Security-Policy"'
_MARKS = {".png": b"Software\0" + PNG_MARK.encode(), ".onnx": b"\x12\x08trainctl"}
_MARKS[".json"] = TOKENIZER_MARK.encode()
_LAST_NAMES = r"(\0probabilit(y|ies))?(\0tokens)?(\0file)?"
_RESULT_NAMES = {  # all of a result's names, in order, with NUL between them
    ".csv": r"(prediction(\0p_[^\0]*)*|prediction_[^\0]*(\0prediction_[^\0]*)+)" + _LAST_NAMES,
    ".jsonl": "prediction" + _LAST_NAMES,
    ".ndjson": "prediction" + _LAST_NAMES,
    ".npz": r"outputs(\0lengths)?|target\0delta(\0attributions[^\0]*)+",
}
_JSON_KEYS = {
    "metrics.jsonl": {"epoch", "updates", "train_seconds"},
    "resumes.jsonl": {"time", "updates", "changes"},
    "result.json": {"run", "status", "updates"},
}


def is_run_file(path: Path) -> bool:
    """Whether a file that has the name of one of a run's also has its content."""
    if path.suffix == ".safetensors":
        return _holds(path, lambda: bool(_TENSORS.match(_start(path))))
    if path.suffix == ".parquet":
        return _holds(path, lambda: FRAME_KEY in _footer(path))
    if path.suffix == ".yaml":
        return _holds(path, lambda: is_dumped_config(path.read_text(encoding="utf-8")))

    def check_json() -> bool:
        text = _start(path) if path.suffix == ".json" else _start(path).partition(b"\n")[0]
        return not path.stat().st_size or json.loads(text).keys() >= _JSON_KEYS[path.name]

    return _holds(path, check_json)


def is_result_file(path: Path, kept: Collection[str] = ()) -> bool:
    """Whether `predict`, `explain`, `report` or `export` wrote it, or it is empty. `kept` are --keep's columns.

    A table or arrays may only look so, and must therefore be replaced through `result_file`.
    """

    def check() -> bool:
        suffix = path.suffix.lower()
        if suffix in _MARKS:
            return _MARKS[suffix] in _start(path)[:256]
        if suffix == ".parquet":
            return bool(_remembered_digest(path))
        if suffix not in _RESULT_NAMES:
            return _start(path).startswith(_PAGE)
        names = [name for name in _names_in(path) if name not in kept and name.lstrip("'") not in kept]
        return bool(re.fullmatch(_RESULT_NAMES[suffix], "\0".join(names)) or _remembered_digest(path))

    return _holds(path, lambda: not path.stat().st_size or check())


@contextmanager
def result_file(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """For tables and arrays, which have no room for a mark. Their digests are remembered in the user's cache."""

    def make_way(old: Path) -> None:
        remembered = _remembered_digest(old)
        if not overwrite and old.is_file() and old.stat().st_size and not remembered:
            set_aside(old)
        with suppress(OSError, TrainctlError):  # the next result then sets this one aside
            if note := _digest_note(path):  # of both files, since a kill may leave either
                note.parent.mkdir(parents=True, exist_ok=True)
                with write_atomically(note, sync=False) as digests:
                    digests.write(f"{_digest(Path(file.name))} {remembered}".encode())

    with write_atomically(path, make_way) as file:
        yield file


def _remembered_digest(path: Path) -> str:
    """Empty unless the file is as `result_file` left it."""
    with suppress(OSError, ValueError):
        digests = note.read_text("ascii").split() if (note := _digest_note(path)) else []
        if digests and (digest := _digest(path)) in digests:
            return digest
    return ""


def _digest_note(path: Path) -> Path | None:
    cache = user_folder("TRAINCTL_CACHE_DIR")
    return cache and cache / "results" / hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()


def export_list(files: Mapping[str, Path]) -> bytes:
    return json.dumps({"sha256": {name: _digest(path) for name, path in files.items()}}, indent=2).encode() + b"\n"


def exported_files(folder: Path, names: Collection[str]) -> list[str]:
    """Those of the names whose files are as `export` left them in the folder, and its list of them."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        digests = json.loads(_start(folder / EXPORT_LIST))["sha256"]
        present = (name for name in names if (folder / name).is_file())
        return [EXPORT_LIST, *(name for name in present if digests.get(name) == _digest(folder / name))]
    return []


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _names_in(path: Path) -> list[str]:
    """Its arrays, its columns, or its first object's keys."""
    if path.suffix.lower() == ".npz":
        import zipfile

        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
        return []
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix.lower() == ".csv":
            return next(csv.reader(file), [])
        return list(json.loads(file.readline(2**24)).keys())


def _holds(path: Path, check: Callable[[], bool]) -> bool:
    with suppress(OSError, ValueError, AttributeError, RecursionError, csv.Error):
        return path.is_file() and check()
    return False


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_START_BYTES)


def _footer(path: Path) -> bytes:
    """A Parquet file ends in its metadata, the length of that, and PAR1."""
    with path.open("rb") as file:
        file.seek(-8, os.SEEK_END)
        file.seek(-8 - int.from_bytes(file.read(4), "little"), os.SEEK_END)
        return file.read()
