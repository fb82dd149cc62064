"""Safetensors files with a format version and a checksum: the container of models and checkpoints."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.bfloat16 import SAFETENSORS_NAME, is_bfloat16, map_bfloat16
from trainctl.core.errors import DataError, TrainctlError
from trainctl.core.files import Writer, write_atomically
from trainctl.core.machine import require_memory
from trainctl.store.migrate import FORMAT_VERSION, check_version

EXPORT_KIND = "transformers"
HEADER_LIMIT = 100_000_000  # the safetensors library reads no longer header
SLAB_BYTES = 1 << 20
DTYPE_LETTERS = {"f": "F", "i": "I", "u": "U"}


class DamagedFileError(DataError):
    """A model or checkpoint that is not what was written."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} is damaged: {reason.rstrip('.')}.")


class TensorFile(msgspec.Struct, frozen=True):
    tensors: dict[str, Array]
    metadata: dict[str, str]


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, Array], metadata: Mapping[str, str], write: Writer = write_atomically
) -> None:
    """The library would copy every view whole and order the metadata at random. This streams, to repeatable bytes."""
    metadata = {"format_version": str(FORMAT_VERSION), "kind": kind, **metadata}
    tensors = _in_file_order(tensors)
    blank = _header(tensors, metadata, _checksum_text(0))
    if len(blank) > HEADER_LIMIT:
        raise TrainctlError(
            f"Cannot write {path}: its vocabularies and class names take {len(blank) // 10**6} MB, but a safetensors "
            f"file has room for {HEADER_LIMIT // 10**6} MB. Lower data.max_vocabulary."
        )
    checksum = _layout_checksum(tensors, metadata)
    with write(path) as file:
        file.write(blank)
        for slab in _slabs(tensors):
            checksum = zlib.crc32(slab, checksum)
            file.write(slab)
        file.seek(0)
        file.write(_header(tensors, metadata, _checksum_text(checksum)))


def read_metadata(path: Path) -> dict[str, str]:
    """Unverified. Empty for a file that `read_tensors` would refuse."""
    from safetensors import SafetensorError, safe_open

    with suppress(SafetensorError, OSError, ValueError), safe_open(path, framework="numpy") as file:
        return file.metadata() or {}
    return {}


def read_tensors(path: Path, kind: str | None = None) -> TensorFile:
    """Read and verify a file of that kind. Without a kind, any program's safetensors file will do."""
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise DataError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
    require_memory(path.stat().st_size, f"Reading {path}", "Use a machine or a job with more memory.")
    try:
        path.open("rb").close()  # the library reports every failure to open as a missing file
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            ours = kind is not None or {"format_version", "checksum", "kind"} <= metadata.keys()
            if ours:
                _check_format(path, kind, metadata)
            types = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118 (not a dict)
            tensors = map_bfloat16(path) if SAFETENSORS_NAME in types.values() else {}
            for name, dtype in types.items():
                if name in tensors:
                    continue
                if dtype != "BOOL" and not (dtype[0] in "FIU" and dtype[1:] in ("8", "16", "32", "64")):
                    if ours:
                        raise DamagedFileError(path, f"{name} has the type {dtype}")
                    raise DataError(
                        f"{path}: {name} has the type {dtype}, which NumPy does not support. Save it as float32."
                    )
                tensors[name] = file.get_tensor(name)
    except DataError:
        raise
    except OSError as problem:
        raise DataError(f"Cannot read {path}: {problem.strerror or problem}.") from problem
    except (SafetensorError, ValueError, OverflowError) as problem:
        if path.suffix != ".safetensors":
            raise DataError(f"{path} is neither a run's folder nor a safetensors file ({problem}).") from problem
        raise DamagedFileError(path, f"it is truncated, or not a safetensors file ({problem})") from problem
    if ours:
        _verify(path, tensors, metadata)
    return TensorFile(tensors, metadata)


def _check_format(path: Path, kind: str | None, metadata: dict[str, str]) -> None:
    version = metadata.get("format_version")
    if version is None and kind == "model" and "checksum" not in metadata:
        raise DataError(
            f"{path} contains tensors but is not a trainctl model. To train from its tensors, name it in init_from."
        )
    if version is None or not (version.isascii() and version.isdigit() and len(version) < 10 and int(version) > 0):
        raise DamagedFileError(path, "it has no valid format version")
    check_version(path, int(version))
    if kind == "model" and metadata.get("kind") == "checkpoint":
        raise DataError(f"{path} is a checkpoint, not a model. Name the run's folder, or its model.safetensors.")
    if kind == "model" and metadata.get("kind") == EXPORT_KIND:
        raise DataError(f"{path} is an export for `transformers`. Name the run that it came from.")
    if kind is not None and metadata.get("kind") != kind:
        raise DamagedFileError(path, f"it is not a {kind}")


def _verify(path: Path, tensors: dict[str, Array], metadata: dict[str, str]) -> None:
    stored = metadata.pop("checksum", None)
    tensors = _in_file_order(tensors)
    checksum = _layout_checksum(tensors, metadata)
    for slab in _slabs(tensors):
        checksum = zlib.crc32(slab, checksum)
    if stored != _checksum_text(checksum):
        raise DamagedFileError(path, "its checksum does not match its contents")


def _in_file_order(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """The widest types come first, so that every tensor is aligned."""
    arrays = {name: np.asarray(tensor) for name, tensor in tensors.items()}
    return {name: arrays[name] for name in sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))}


def _dtype_name(tensor: Array) -> str:
    if is_bfloat16(tensor):
        return SAFETENSORS_NAME
    return "BOOL" if tensor.dtype == bool else f"{DTYPE_LETTERS[tensor.dtype.kind]}{8 * tensor.itemsize}"


def _checksum_text(checksum: int) -> str:
    return f"crc32:{checksum:08x}"


def _layout_checksum(tensors: dict[str, Array], metadata: Mapping[str, str]) -> int:
    layout = [[name, _dtype_name(tensor), tensor.shape] for name, tensor in tensors.items()]
    return zlib.crc32(json.dumps([metadata, layout], sort_keys=True, separators=(",", ":")).encode())


def _header(tensors: dict[str, Array], metadata: Mapping[str, str], checksum: str) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"checksum": checksum, **metadata}}
    offset = 0
    for name, tensor in tensors.items():
        span = [offset, offset + tensor.nbytes]
        entries[name] = {"dtype": _dtype_name(tensor), "shape": tensor.shape, "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _slabs(tensors: dict[str, Array]) -> Iterator[memoryview]:
    """Every tensor's row-major bytes, a few rows at a time."""
    for tensor in tensors.values():
        if tensor.size:
            rows = np.atleast_1d(tensor)
            step = max(1, SLAB_BYTES * len(rows) // rows.nbytes)
            for start in range(0, len(rows), step):
                yield np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8).data
